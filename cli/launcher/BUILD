package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "children",
    srcs = [
        "children.cc",
        "pulse_watch.cc",
    ],
    hdrs = [
        "children.h",
        "pulse_watch.h",
    ],
    deps = [
        "//base:error",
        "//base:exit_code",
        "//base:pulse",
        "//base:signals",
        "//storage:file",
    ],
)

cc_library(
    name = "supervision",
    srcs = [
        "hang_detector.cc",
        "restart_policy.cc",
    ],
    hdrs = [
        "hang_detector.h",
        "restart_pace.h",
        "restart_policy.h",
    ],
    deps = [
        ":children",
        "//base:exit_code",
        "//job:job_file",
        "//proto:job",
    ],
)

cc_test(
    name = "supervision_test",
    size = "small",
    srcs = [
        "hang_detector_test.cc",
        "pulse_watch_test.cc",
        "restart_pace_test.cc",
        "restart_policy_test.cc",
    ],
    deps = [
        ":supervision",
        "@deps//:gtest_main",
    ],
)

cc_library(
    name = "supervisor",
    srcs = ["supervisor.cc"],
    hdrs = ["supervisor.h"],
    deps = [
        ":children",
        ":supervision",
        "//base:exit_code",
        "//base:json",
        "//base:signals",
        "//base:status_macros",
        "//cli/render",
        "//coordinator/record",
        "//coordinator/record:endpoints",
        "//job:job_file",
        "//job:layout",
        "//rpc:credentials",
    ],
)

cc_library(
    name = "host_supervisor",
    srcs = ["host_supervisor.cc"],
    hdrs = ["host_supervisor.h"],
    deps = [
        ":children",
        ":supervision",
        "//base:exit_code",
        "//base:log",
        "//base:signals",
        "//base:status_macros",
        "//rpc:health",
    ],
)

cc_library(
    name = "tokenize",
    srcs = [
        "hub_model.cc",
        "new_folders.h",
        "tokenize.cc",
    ],
    hdrs = [
        "hub_model.h",
        "tokenize.h",
    ],
    deps = [
        ":children",
        ":python",
        "//base:error",
        "//base:exit_code",
        "//base:json",
        "//base:log",
        "//base:random",
        "//base:status_macros",
        "//data:corpus",
        "//job:blend_weights",
        "//job:resolve",
        "//storage:file",
        "//tokenizer:tokenizer_files",
    ],
)

cc_library(
    name = "python",
    srcs = ["python.cc"],
    hdrs = ["python.h"],
    deps = [
        ":children",
        "//base:error",
        "//base:status_macros",
    ],
)
