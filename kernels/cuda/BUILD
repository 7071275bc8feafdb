load("//tools/bazel:nvcc.bzl", "nvcc_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

# A program has `:host`, and then `:kernels` or the test harness's build of the same sources.
cc_library(
    name = "interface",
    hdrs = [
        "device.h",
        "workspace.h",
    ],
    deps = ["//kernels:device"],
)

cc_library(
    name = "kernel_headers",
    hdrs = glob(["*.cuh"]) + [
        "kernels.h",
        "queue.h",
    ],
    deps = [
        ":interface",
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
    name = "host",
    srcs = glob(["*.cc"]) + [
        "gemm.h",
        "ops.h",
    ],
    deps = [
        ":interface",
        ":kernel_headers",
        "//base:exit_code",
        "//base:status_macros",
    ],
    alwayslink = True,
)
