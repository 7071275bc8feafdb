package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator/server:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "record",
    srcs = [
        "database.cc",
        "explain.cc",
        "record.cc",
        "run_lock.cc",
        "tally.cc",
        "write_watch.cc",
    ],
    hdrs = [
        "database.h",
        "explain.h",
        "record.h",
        "run_folder.h",
        "run_lock.h",
        "tally.h",
        "write_watch.h",
    ],
    deps = [
        "//base:error",
        "//base:log",
        "//base:status_macros",
        "//coordinator/core",
        "//data:sampler",
        "//job:batch_order",
        "//job:job_spec",
        "//job:job_version",
        "//job:layout",
        "//proto:job",
        "//proto:operator",
        "//storage:file",
        "@deps//:sqlite",
    ],
)

cc_test(
    name = "database_test",
    size = "small",
    srcs = ["database_test.cc"],
    deps = [
        ":record",
        "//base:error",
        "//base:testing",
    ],
)

cc_library(
    name = "endpoints",
    srcs = ["endpoints.cc"],
    hdrs = ["endpoints.h"],
    deps = [
        ":record",
        "//base:json",
        "//storage:file",
    ],
)
