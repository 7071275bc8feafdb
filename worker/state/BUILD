package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "downloader",
    srcs = ["downloader.cc"],
    hdrs = ["downloader.h"],
    deps = [
        ":memory_plan",
        "//base:status_macros",
    ],
)

cc_library(
    name = "initial_weights",
    srcs = ["initial_weights.cc"],
    hdrs = ["initial_weights.h"],
    deps = [
        ":state_loader",
        "//base:status_macros",
        "//checkpoint:adapter_weights",
        "//checkpoint:model_weights",
        "//kernels/cpu",
        "//kernels/cpu:workspace",
        "//models:random_weights",
        "//proto:job",
    ],
)

cc_library(
    name = "kept_state",
    srcs = ["kept_state.cc"],
    hdrs = ["kept_state.h"],
    deps = [
        ":model_state",
        ":shard_file",
        "//base:status_macros",
    ],
)

cc_library(
    name = "memory_plan",
    srcs = ["memory_plan.cc"],
    hdrs = ["memory_plan.h"],
    deps = [
        "//base:error",
        "//kernels:device",
        "//kernels:errors",
    ],
)

cc_library(
    name = "model_state",
    srcs = ["model_state.cc"],
    hdrs = ["model_state.h"],
    deps = [
        ":memory_plan",
        "//checkpoint:manifest",
        "//kernels:device",
        "//models:parameter_table",
    ],
)

cc_library(
    name = "shard_file",
    srcs = ["shard_file.cc"],
    hdrs = ["shard_file.h"],
    deps = [
        ":model_state",
        "//base:retry",
        "//base:status_macros",
        "//base:text",
        "//checkpoint:manifest",
        "//proto:control",
        "//storage",
    ],
)

cc_library(
    name = "shard_writer",
    srcs = ["shard_writer.cc"],
    hdrs = ["shard_writer.h"],
    deps = [
        ":downloader",
        ":model_state",
        ":shard_file",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "//checkpoint:mark",
        "//proto:control",
        "//storage",
    ],
)

cc_library(
    name = "state_loader",
    srcs = ["state_loader.cc"],
    hdrs = ["state_loader.h"],
    deps = [
        ":model_state",
        "//base:error",
        "//base:status_macros",
        "//checkpoint:manifest",
        "//storage",
    ],
)

cc_test(
    name = "shard_writer_test",
    size = "small",
    srcs = ["shard_writer_test.cc"],
    tags = ["tsan"],
    deps = [
        ":shard_writer",
        ":state_loader",
        "//base:testing",
        "//checkpoint:manifest",
        "//models:family",
        "//storage:faulty_file_system",
    ],
)

cc_test(
    name = "model_state_test",
    size = "small",
    srcs = ["model_state_test.cc"],
    deps = [
        ":model_state",
        "//base:testing",
        "//models:family",
    ],
)
