package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator/record:__subpackages__",
    "//coordinator/server:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "corpus",
    srcs = [
        "corpus.cc",
        "lookalikes.cc",
        "lookalikes.h",
        "megatron_index.cc",
        "token_files.cc",
    ],
    hdrs = [
        "corpus.h",
        "file_bytes.h",
        "megatron_index.h",
        "token_files.h",
    ],
    deps = [
        ":preparation",
        "//base:error",
        "//base:status_macros",
        "//base:text",
        "//job:layout",
        "//proto:job",
        "//storage:file",
        "//storage:fingerprint",
    ],
)

cc_library(
    name = "preparation",
    srcs = ["preparation.cc"],
    hdrs = ["preparation.h"],
    deps = [
        "//base:error",
        "//base:json",
        "//base:status_macros",
        "//proto:job",
        "//storage:file",
    ],
)

cc_library(
    name = "sampler",
    srcs = [
        "blend.cc",
        "packing.cc",
        "row_source.cc",
        "rows.cc",
        "sampler.cc",
    ],
    hdrs = [
        "blend.h",
        "held_out.h",
        "packing.h",
        "row_source.h",
        "rows.h",
        "sampler.h",
        "source.h",
        "stream_source.h",
    ],
    deps = [
        ":corpus",
        ":sample_order",
        "//job:blend_weights",
        "//job:job_version",
    ],
)

cc_library(
    name = "sample_order",
    srcs = ["sample_order.cc"],
    hdrs = ["sample_order.h"],
    deps = ["//base:random"],
)

cc_test(
    name = "data_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":corpus",
        ":sample_order",
        ":sampler",
        "//base:testing",
    ],
)
