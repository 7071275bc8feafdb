package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "launcher",
    srcs = [
        "children.cc",
        "supervisor.cc",
        "tokenize.cc",
    ],
    hdrs = [
        "children.h",
        "supervisor.h",
        "tokenize.h",
    ],
    deps = [
        "//base:command_line",
        "//base:error",
        "//base:exit_code",
        "//base:json",
        "//base:random",
        "//base:signals",
        "//base:status_macros",
        "//cli/render",
        "//coordinator/record",
        "//data:corpus",
        "//job:job_file",
        "//job:layout",
        "//job:resolve",
        "//prepare",
        "//rpc:credentials",
        "//storage:file",
    ],
)
