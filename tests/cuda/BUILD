# The CUDA back end's own sources, run without a GPU. All here is testonly, which keeps it out of
# the shipped programs.
package(default_testonly = True)

cc_library(
    name = "doubles",
    srcs = [
        "cublas_double.cc",
        "fibers.cc",
        "nccl_double.cc",
        "runtime_double.cc",
    ],
    hdrs = [
        "fibers.h",
        "harness.h",
        "runtime_double.h",
    ],
    copts = ["-O2"],
    deps = [
        "@cuda//:cublas",
        "@deps//:abseil",
    ],
    alwayslink = True,
)

cc_library(
    name = "backend",
    srcs = ["//kernels/cuda:kernel_sources"],
    copts = [
        "-xc++",
        "-O1",
        "-includetests/cuda/harness.h",
        "-Wno-unknown-pragmas",
    ],
    deps = [
        ":doubles",
        "//kernels/cuda:host",
        "//kernels/cuda:kernel_headers",
    ],
    alwayslink = True,
)

cc_binary(
    name = "lockstep-worker",
    deps = [
        ":backend",
        "//worker:main",
        "//worker/collectives:nccl",
    ],
)

cc_test(
    name = "runtime_double_test",
    size = "small",
    srcs = ["runtime_double_test.cc"],
    deps = [
        ":doubles",
        "//base:testing",
    ],
)

cc_test(
    name = "ops_test",
    srcs = ["ops_test.cc"],
    deps = [
        ":backend",
        "//kernels/testing:op_suite",
    ],
)

cc_test(
    name = "groups_test",
    size = "small",
    srcs = ["groups_test.cc"],
    deps = [
        ":backend",
        "//base:file",
        "//base:signals",
        "//base:testing",
        "//worker/collectives:gloo",
        "//worker/collectives:nccl",
        "//worker/collectives:staged",
    ],
)

# On the real libraries. A binary and not a test, since without a GPU it checks nothing.
cc_binary(
    name = "gpu-ops-test",
    srcs = ["gpu_ops_test.cc"],
    deps = [
        "//kernels/cuda:host",
        "//kernels/cuda:kernels",
        "//kernels/testing:op_suite",
        "//tests:local_ranks",
        "//worker/collectives:nccl",
    ],
)
