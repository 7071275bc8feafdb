package(default_visibility = [
    "//adapter:__subpackages__",
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "export",
    srcs = ["export.cc"],
    hdrs = ["export.h"],
    deps = [
        ":adapter_weights",
        ":manifest",
        ":trained_weights",
        "//base:error",
        "//base:json",
        "//base:log",
        "//base:status_macros",
        "//models:family",
        "//models:parameter_table",
        "//proto:record",
        "//storage",
        "//storage:file",
        "//tokenizer:companions",
    ],
)

cc_library(
    name = "manifest",
    srcs = ["manifest.cc"],
    hdrs = ["manifest.h"],
    deps = [
        ":block_checksums",
        ":names",
        ":tensor_store",
        "//base:error",
        "//base:status_macros",
        "//job:job_version",
        "//job:layout",
        "//proto:record",
        "//storage",
    ],
)

cc_library(
    name = "model_weights",
    srcs = ["model_weights.cc"],
    hdrs = ["model_weights.h"],
    deps = [
        ":adapter_weights",
        ":tensor_names",
        ":tensor_store",
        "//base:error",
        "//base:json",
        "//base:status_macros",
        "//models:family",
        "//models:parameter_table",
        "//proto:job",
        "//storage:file",
        "//storage:fingerprint",
    ],
)

cc_library(
    name = "adapter_weights",
    srcs = ["adapter_weights.cc"],
    hdrs = ["adapter_weights.h"],
    deps = [
        ":tensor_names",
        ":tensor_store",
        "//base:error",
        "//base:status_macros",
        "//models:parameter_table",
        "//proto:job",
        "//storage:file",
        "//storage:fingerprint",
    ],
)

cc_library(
    name = "trained_weights",
    srcs = ["trained_weights.cc"],
    hdrs = ["trained_weights.h"],
    deps = [
        ":manifest",
        ":model_weights",
        ":tensor_store",
        "//base:error",
        "//base:status_macros",
        "//models:architecture",
        "//models:family",
        "//models:random_weights",
        "//proto:job",
        "//storage:fingerprint",
    ],
)

cc_library(
    name = "tensor_names",
    hdrs = ["tensor_names.h"],
    deps = ["@deps//:abseil"],
)

cc_library(
    name = "names",
    hdrs = ["names.h"],
    deps = ["@deps//:abseil"],
)

cc_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        "//base:error",
        "//base:json",
        "//base:status_macros",
        "//storage",
    ],
)

cc_library(
    name = "tensor_store",
    srcs = ["tensor_store.cc"],
    hdrs = ["tensor_store.h"],
    deps = [
        ":safetensors",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "//models:parameter",
        "//storage",
    ],
)

cc_test(
    name = "checkpoint_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":block_checksums",
        ":manifest",
        ":safetensors",
        ":tensor_store",
        "//base:testing",
        "//storage:crash_scenario",
        "//storage:faulty_file_system",
        "//storage:file",
    ],
)

cc_library(
    name = "checkpoint_storage",
    srcs = ["checkpoint_storage.cc"],
    hdrs = ["checkpoint_storage.h"],
    deps = [
        "//job:job_file",
        "//proto:job",
        "//storage",
        "//storage:address",
        "//storage:file",
        "//storage:s3_storage",
        "//storage:timed_storage",
    ],
)

cc_library(
    name = "hold",
    srcs = ["hold.cc"],
    hdrs = ["hold.h"],
    deps = [
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "//storage",
    ],
)

cc_library(
    name = "mark",
    srcs = ["mark.cc"],
    hdrs = ["mark.h"],
    deps = [
        "//base:error",
        "//base:retry",
        "//base:status_macros",
        "//storage",
        "//storage:address",
    ],
)

cc_library(
    name = "listing",
    srcs = ["listing.cc"],
    hdrs = ["listing.h"],
    deps = [
        ":names",
        "//base:error",
        "//base:log",
        "//base:status_macros",
        "//storage",
    ],
)

cc_library(
    name = "block_checksums",
    srcs = ["block_checksums.cc"],
    hdrs = ["block_checksums.h"],
    deps = [
        "//base:error",
        "//base:status_macros",
        "//storage",
    ],
)

cc_library(
    name = "copy",
    srcs = ["copy.cc"],
    hdrs = ["copy.h"],
    deps = [
        ":manifest",
        "//base:status_macros",
    ],
)
