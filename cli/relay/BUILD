package(default_visibility = ["//cli:__subpackages__"])

cc_library(
    name = "relay",
    srcs = ["relay.cc"],
    hdrs = ["relay.h"],
    deps = [
        "//base:error",
        "//base:log",
        "//base:mutex",
        "//base:status_macros",
        "//base:text",
        "//proto:relay",
        "//worker/link:channel",
        "//worker/link:coordinator_link",
    ],
)

cc_library(
    name = "hosted_coordinator",
    srcs = ["hosted_coordinator.cc"],
    hdrs = ["hosted_coordinator.h"],
    deps = [
        "//base:error",
        "//base:log",
        "//base:net",
        "//base:status_macros",
        "//cli/launcher:children",
        "//cli/launcher:supervision",
        "//coordinator/record",
        "//coordinator/record:endpoints",
        "//job:job_spec",
        "//proto:relay",
        "//rpc:credentials",
        "//rpc:new_credentials",
        "//storage:file",
    ],
)
