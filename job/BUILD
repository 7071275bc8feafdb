package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__pkg__",
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

BASE = [
    "//base:exit_code",
    "//base:file",
    "//base:status_macros",
    "//proto:job",
]

cc_library(
    name = "job_file",
    srcs = [
        "job_file.cc",
        "job_rules.cc",
        "job_rules.h",
        "yaml_reader.cc",
    ],
    hdrs = [
        "job_file.h",
        "yaml_reader.h",
    ],
    deps = BASE + [
        ":layout",
        "@deps//:yaml",
    ],
)

cc_library(
    name = "layout",
    hdrs = [
        "layout.h",
        "random.h",
    ],
    deps = ["//proto:job"],
)

cc_library(
    name = "json",
    srcs = ["json.cc"],
    hdrs = ["json.h"],
    deps = BASE + ["@deps//:json"],
)

cc_library(
    name = "model_config",
    srcs = [
        "config_reader.h",
        "llama_config.cc",
        "model_config.cc",
    ],
    hdrs = ["model_config.h"],
    deps = BASE + [":json"],
)

cc_library(
    name = "parameters",
    srcs = ["parameters.cc"],
    hdrs = ["parameters.h"],
    deps = [":layout"],
)

cc_library(
    name = "weights",
    srcs = [
        "model_weights.cc",
        "safetensors.cc",
        "tensor_store.cc",
    ],
    hdrs = [
        "model_weights.h",
        "safetensors.h",
        "tensor_store.h",
    ],
    deps = BASE + [
        ":json",
        ":parameters",
    ],
)

cc_library(
    name = "corpus",
    srcs = [
        "corpus.cc",
        "token_files.cc",
    ],
    hdrs = [
        "corpus.h",
        "token_files.h",
    ],
    deps = BASE + [
        ":fingerprint",
        ":layout",
    ],
)

cc_library(
    name = "resolve",
    srcs = [
        "job_paths.cc",
        "resolve.cc",
    ],
    hdrs = [
        "job_paths.h",
        "resolve.h",
    ],
    deps = BASE + [
        ":corpus",
        ":job_file",
        ":model_config",
        ":parameters",
        ":weights",
    ],
)

cc_library(
    name = "checkpoint",
    srcs = ["checkpoint.cc"],
    hdrs = ["checkpoint.h"],
    deps = BASE + [
        ":checkpoint_names",
        ":weights",
        "//proto:record",
    ],
)

cc_library(
    name = "checkpoint_names",
    hdrs = ["checkpoint_names.h"],
    deps = BASE,
)

cc_library(
    name = "fingerprint",
    srcs = ["fingerprint.cc"],
    hdrs = ["fingerprint.h"],
    deps = BASE,
)

cc_library(
    name = "job_changes",
    srcs = ["job_changes.cc"],
    hdrs = ["job_changes.h"],
    deps = BASE + [
        ":fingerprint",
        ":job_file",
        "//proto:control",
    ],
)

cc_library(
    name = "sample_order",
    srcs = ["sample_order.cc"],
    hdrs = ["sample_order.h"],
    deps = [":layout"],
)

cc_test(
    name = "job_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":checkpoint",
        ":job_changes",
        ":resolve",
        ":sample_order",
        "//base:testing",
    ],
)
