package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "channel",
    hdrs = ["channel.h"],
    deps = ["//proto:control"],
)

cc_library(
    name = "grpc_channel",
    srcs = ["grpc_channel.cc"],
    hdrs = ["grpc_channel.h"],
    deps = [
        ":channel",
        "//base:error",
        "//base:mutex",
        "//base:net",
        "//proto:coordinator",
        "//rpc:credentials",
        "//rpc:dial",
    ],
)

cc_library(
    name = "conversation",
    srcs = ["conversation.cc"],
    hdrs = ["conversation.h"],
    deps = ["//proto:control"],
)

cc_library(
    name = "deadlines",
    srcs = ["deadlines.cc"],
    hdrs = ["deadlines.h"],
    deps = ["//proto:job"],
)

cc_test(
    name = "deadlines_test",
    size = "small",
    srcs = ["deadlines_test.cc"],
    deps = [
        ":deadlines",
        "//base:testing",
    ],
)

cc_library(
    name = "read_meter",
    hdrs = ["read_meter.h"],
)

cc_library(
    name = "watched_groups",
    srcs = ["watched_groups.cc"],
    hdrs = ["watched_groups.h"],
    deps = [
        "//base:mutex",
        "//worker/collectives:group",
    ],
)

cc_library(
    name = "coordinator_link",
    srcs = ["coordinator_link.cc"],
    hdrs = ["coordinator_link.h"],
    deps = [
        ":beacon",
        ":channel",
        ":conversation",
        ":deadlines",
        ":read_meter",
        ":watched_groups",
        "//base:error",
        "//base:log",
        "//base:mutex",
        "//base:retry",
        "//base:signals",
        "//base:status_macros",
        "//base:text",
        "//job:job_version",
        "//job:protocol",
        "//worker/collectives:group",
    ],
)

cc_library(
    name = "fake_coordinator",
    testonly = True,
    hdrs = ["fake_coordinator.h"],
    deps = [
        ":channel",
        "//base:error",
        "//base:mutex",
    ],
)

cc_test(
    name = "coordinator_link_test",
    size = "small",
    srcs = ["coordinator_link_test.cc"],
    tags = ["tsan"],
    deps = [
        ":coordinator_link",
        ":fake_coordinator",
        ":read_meter",
        "//base:testing",
        "//job:protocol",
    ],
)

cc_library(
    name = "beacon",
    srcs = ["beacon.cc"],
    hdrs = ["beacon.h"],
    deps = [
        "//base:error",
        "//base:net",
        "//proto:control",
        "//storage:file",
    ],
)
