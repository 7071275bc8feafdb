package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//cli:__pkg__",
    "//tests:__subpackages__",
])

# The logic: no sockets, files or clock.
cc_library(
    name = "run",
    srcs = [
        "decide.cc",
        "roster.cc",
        "run.cc",
        "scaler.cc",
    ],
    hdrs = [
        "decide.h",
        "effects.h",
        "roster.h",
        "run.h",
        "scaler.h",
    ],
    deps = [
        "//job:checkpoint",
        "//job:job_file",
        "//job:layout",
        "//proto:record",
    ],
)

cc_library(
    name = "record",
    srcs = [
        "database.cc",
        "record.cc",
    ],
    hdrs = [
        "database.h",
        "record.h",
        "run_folder.h",
    ],
    deps = [
        "//base:exit_code",
        "//base:status_macros",
        "//proto:record",
        "@deps//:sqlite",
    ],
)

cc_library(
    name = "metrics",
    srcs = ["metrics.cc"],
    hdrs = ["metrics.h"],
    deps = [
        ":run",
        "//base:command_line",
        "@deps//:prometheus",
    ],
)

cc_library(
    name = "streams",
    srcs = ["streams.cc"],
    hdrs = ["streams.h"],
    deps = [
        ":run",
        "//base:command_line",
        "//proto:coordinator",
    ],
)

cc_library(
    name = "main",
    srcs = [
        "daemon.cc",
        "daemon.h",
        "main.cc",
    ],
    deps = [
        ":metrics",
        ":record",
        ":run",
        ":streams",
        "//base:command_line",
        "//base:file",
        "//base:signals",
        "//job:resolve",
        "@deps//:json",
    ],
)

cc_test(
    name = "coordinator_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    data = ["testdata/scaler_traces.jsonl"],
    deps = [
        ":record",
        ":run",
        "//base:testing",
        "@deps//:json",
    ],
)
