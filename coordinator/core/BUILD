package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
])

# The core does no I/O and knows no model. Of its dependencies outside base/ and proto/ it uses
# only plain functions: the name of a checkpoint's folder, a job's keys, batches, ranks, version and
# digest, and the releases that work together.
cc_library(
    name = "core",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "memory_record.h",
            "run_fixture.h",
        ],
    ),
    deps = [
        "//base:error",
        "//base:random",
        "//base:release",
        "//base:status_macros",
        "//base:text",
        "//checkpoint:names",
        "//job:amendments",
        "//job:batch_order",
        "//job:blend_weights",
        "//job:external",
        "//job:file_digest",
        "//job:job_spec",
        "//job:job_version",
        "//job:layout",
        "//job:protocol",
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
    srcs = glob(["*_test.cc"]) + ["run_fixture.h"],
    data = ["testdata/scaler_traces.jsonl"],
    deps = [
        ":core",
        ":memory_record",
        "//base:testing",
        "//job:job_file",
        "//job:protocol",
        "@deps//:json",
    ],
)
