load("@cuda//:toolkit.bzl", "CUDA_ROOT")

package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//cli:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "memory_plan",
    srcs = ["memory_plan.cc"],
    hdrs = ["memory_plan.h"],
    deps = [
        "//base:exit_code",
        "//base:status_macros",
        "//kernels:device",
    ],
)

cc_library(
    name = "model_state",
    srcs = ["model_state.cc"],
    hdrs = ["model_state.h"],
    deps = [
        ":memory_plan",
        "//job:parameters",
    ],
)

cc_library(
    name = "trainer",
    srcs = ["trainer.cc"],
    hdrs = ["trainer.h"],
    deps = [
        ":model_state",
        "//job:job_file",
        "//worker/checkpoint",
        "//worker/data:batches",
        "//worker/optimizer",
        "//worker/parallel:audit",
        "//worker/parallel:executor",
    ],
)

cc_library(
    name = "inventory",
    srcs = ["inventory.cc"],
    hdrs = ["inventory.h"],
    deps = [
        ":trainer",
        "//kernels/cpu:workspace",
        "//kernels/cuda:interface",
    ],
)

cc_library(
    name = "channel",
    srcs = ["channel.cc"],
    hdrs = ["channel.h"],
    deps = [
        "//proto:coordinator",
        "//rpc:dial",
    ],
)

cc_library(
    name = "conversation",
    srcs = ["conversation.cc"],
    hdrs = ["conversation.h"],
    deps = ["//proto:control"],
)

cc_library(
    name = "coordinator_link",
    srcs = ["coordinator_link.cc"],
    hdrs = ["coordinator_link.h"],
    deps = [
        ":channel",
        ":conversation",
        "//base:exit_code",
        "//base:status_macros",
        "//job:job_file",
        "//worker/collectives:group",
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
        ":backend",
        ":coordinator_link",
        ":trainer",
        "//base:signals",
        "//rpc:health",
    ],
)

cc_library(
    name = "consensus",
    srcs = ["consensus.cc"],
    hdrs = ["consensus.h"],
    deps = [
        ":inventory",
        "//job:job_file",
        "//job:resolve",
        "//proto:consensus",
        "//proto:control",
        "//worker/collectives:group",
    ],
)

cc_library(
    name = "fast_paths",
    srcs = ["fast_paths.cc"],
    hdrs = ["fast_paths.h"],
    deps = [
        ":consensus",
        ":trainer",
        "//base:command_line",
        "//kernels/cuda:probe",
    ],
)

cc_library(
    name = "backend",
    srcs = ["backend.cc"],
    hdrs = ["backend.h"],
    deps = [
        ":consensus",
        ":fast_paths",
        ":model_state",
        "//job:job_file",
        "//kernels/cpu",
        "//proto:control",
        "//worker/collectives:gloo",
        "//worker/collectives:nccl_interface",
        "//worker/collectives:staged",
    ],
)

cc_library(
    name = "without_cuda",
    srcs = ["without_cuda.cc"],
    deps = ["//worker/collectives:nccl_interface"],
    alwayslink = True,
)

# The CUDA back end if there is a toolkit, and otherwise the refusal to open a GPU.
cc_library(
    name = "gpus",
    deps = [
        "//kernels/cuda:host",
        "//kernels/cuda:kernels",
        "//worker/collectives:nccl",
    ] if CUDA_ROOT else [":without_cuda"],
)
