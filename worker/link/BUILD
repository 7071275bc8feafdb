package(default_visibility = [
    "//bench:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "channel",
    srcs = ["channel.cc"],
    hdrs = ["channel.h"],
    deps = [
        "//base:net",
        "//proto:control",
        "//proto:coordinator",
        "//rpc:credentials",
        "//rpc:dial",
    ],
)

cc_library(
    name = "conversation",
    srcs = ["conversation.cc"],
    hdrs = ["conversation.h"],
    deps = [
        "//base:log",
        "//proto:control",
    ],
)

cc_library(
    name = "coordinator_link",
    srcs = ["coordinator_link.cc"],
    hdrs = ["coordinator_link.h"],
    deps = [
        ":channel",
        ":conversation",
        "//base:exit_code",
        "//base:log",
        "//base:net",
        "//base:status_macros",
        "//job:job_file",
        "//worker/collectives:group",
    ],
)
