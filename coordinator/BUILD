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
        "catalog.cc",
        "course.cc",
        "decide.cc",
        "roster.cc",
        "run.cc",
        "run_members.cc",
        "run_operators.cc",
        "run_steps.cc",
        "scaler.cc",
    ],
    hdrs = [
        "catalog.h",
        "course.h",
        "decide.h",
        "effects.h",
        "names.h",
        "roster.h",
        "run.h",
        "scaler.h",
    ],
    deps = [
        "//base:exit_code",
        "//base:status_macros",
        "//job:checkpoint_names",
        "//job:job_file",
        "//job:layout",
        "//job:parameters",
        "//proto:operator",
    ],
)

cc_library(
    name = "record",
    srcs = [
        "database.cc",
        "explain.cc",
        "record.cc",
    ],
    hdrs = [
        "database.h",
        "explain.h",
        "record.h",
        "run_folder.h",
    ],
    deps = [
        ":run",
        "//job:sample_order",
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
    srcs = [
        "operator_service.h",
        "streams.cc",
    ],
    hdrs = ["streams.h"],
    deps = [
        ":run",
        "//base:command_line",
        "//proto:coordinator",
        "//rpc:credentials",
    ],
)

cc_library(
    name = "main",
    srcs = [
        "checkpoint_store.cc",
        "checkpoint_store.h",
        "daemon.cc",
        "daemon.h",
        "main.cc",
        "resume.cc",
        "resume.h",
    ],
    deps = [
        ":metrics",
        ":record",
        ":run",
        ":streams",
        "//base:command_line",
        "//base:file",
        "//base:signals",
        "//job:checkpoint",
        "//job:job_changes",
        "//job:resolve",
        "//rpc:health",
        "@deps//:json",
    ],
)

cc_library(
    name = "memory_record",
    testonly = True,
    hdrs = ["memory_record.h"],
    deps = [":run"],
)

cc_test(
    name = "coordinator_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    data = ["testdata/scaler_traces.jsonl"],
    deps = [
        ":memory_record",
        ":record",
        ":run",
        "//base:testing",
        "@deps//:json",
    ],
)
