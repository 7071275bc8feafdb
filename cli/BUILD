package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "operator_client",
    srcs = ["operator_client.cc"],
    hdrs = ["operator_client.h"],
    deps = [
        "//base:command_line",
        "//base:error",
        "//base:json",
        "//base:net",
        "//base:retry",
        "//base:status_macros",
        "//coordinator/core",
        "//coordinator/record",
        "//coordinator/record:endpoints",
        "//job:external",
        "//proto:coordinator",
        "//proto:operator",
        "//rpc:credentials",
        "//rpc:dial",
        "//storage:file",
    ],
)

cc_library(
    name = "main",
    srcs = ["main.cc"],
    deps = [
        "//base:command_line",
        "//base:error",
        "//base:exit_code",
        "//base:release",
        "//base:status_macros",
        "//cli/verbs",
    ],
)
