load("//tools/bazel:nvcc.bzl", "nvcc_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

# A program links `:host`, and with it either `:kernels`, which nvcc builds, or
# //tests/cuda:backend, which builds the same sources for the host.
cc_library(
    name = "interface",
    srcs = ["fused_layout.cc"],
    hdrs = [
        "device.h",
        "fused_layout.h",
        "workspace.h",
    ],
    deps = ["//kernels:device"],
)

cc_library(
    name = "probe",
    srcs = [
        "probe_attention.cc",
        "probe_bench.cc",
        "probe_bench.h",
        "probe_gelu.cc",
    ],
    hdrs = ["probe.h"],
    deps = [
        ":interface",
        "//base:status_macros",
        "//kernels:errors",
    ],
)

cc_library(
    name = "kernel_headers",
    hdrs = glob(["*.cuh"]) + [
        "kernels.h",
        "product.h",
        "queue.h",
        "workspace.h",
    ],
    deps = [
        "//kernels:device",
        "@cuda//:headers",
    ],
)

filegroup(
    name = "kernel_sources",
    srcs = glob(["*.cu"]),
)

nvcc_library(
    name = "kernels",
    srcs = [":kernel_sources"],
    headers = ":kernel_headers",
)

cc_library(
    name = "sdpa",
    srcs = ["sdpa.cc"],
    hdrs = ["sdpa.h"],
    copts = ["-O1"],
    deps = [
        ":interface",
        "//base:status_macros",
        "//kernels:errors",
        "@cuda//:cudnn",
    ],
)

cc_library(
    name = "host",
    srcs = [
        "chunked_attention.cc",
        "device.cc",
        "fused_attention.cc",
        "gemm.cc",
        "gemm.h",
        "ops.cc",
        "ops.h",
        "wait_log.cc",
        "wait_log.h",
    ],
    hdrs = ["fused_attention.h"],
    deps = [
        ":interface",
        ":kernel_headers",
        ":sdpa",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "//kernels:errors",
    ],
    alwayslink = True,
)
