package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "core",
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
        "//base:error",
        "//base:exit_code",
        "//base:status_macros",
        "//checkpoint:names",
        "//job:job_file",
        "//job:layout",
        "//models:parameter_table",
        "//proto:control",
        "//proto:job",
        "//proto:operator",
        "//proto:record",
    ],
)

cc_library(
    name = "memory_record",
    testonly = True,
    hdrs = ["memory_record.h"],
    deps = [
        ":core",
        "//job:job_file",
    ],
)

cc_test(
    name = "core_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    data = ["testdata/scaler_traces.jsonl"],
    deps = [
        ":core",
        ":memory_record",
        "//base:testing",
        "//job:job_file",
        "@deps//:json",
    ],
)
