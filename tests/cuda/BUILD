# The CUDA back end's own sources, run without a GPU. All here is testonly, which keeps it out of
# the shipped programs.
package(default_testonly = True)

cc_library(
    name = "doubles",
    srcs = [
        "counting.cc",
        "cublas_double.cc",
        "cudnn_descriptor.h",
        "cudnn_double.cc",
        "cudnn_execution.cc",
        "cudnn_graph.cc",
        "cudnn_graph.h",
        "fibers.cc",
        "nccl_double.cc",
        "runtime_double.cc",
    ],
    hdrs = [
        "counting.h",
        "fibers.h",
        "harness.h",
        "runtime_double.h",
    ],
    copts = ["-O2"],
    linkopts = [
        "-Wl,--wrap=dlopen",
        "-Wl,--export-dynamic-symbol=cudnn*",
    ],
    deps = [
        "@cuda//:cublas",
        "@cuda//:cudnn",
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

cc_library(
    name = "fast_path_suite",
    srcs = ["fast_path_suite.cc"],
    hdrs = ["fast_path_suite.h"],
    deps = [
        "//kernels:errors",
        "//kernels/cuda:host",
        "//kernels/cuda:probe",
        "//kernels/testing:op_suite",
    ],
    alwayslink = True,
)

cc_test(
    name = "ops_test",
    srcs = ["ops_test.cc"],
    shard_count = 2,
    deps = [
        ":backend",
        ":fast_path_suite",
    ],
)

# cuDNN wants every function of the driver to exist. These all fail, with CUDA_ERROR_STUB_LIBRARY.
genrule(
    name = "failing_driver",
    srcs = ["@cuda//:driver_header"],
    outs = ["failing_driver.c"],
    cmd = "grep -oE '\\<cu[A-Z]\\w*' $< | sort -u | " +
          "sed 's/.*/__attribute__((weak)) int &(void) { return 34; }/' > $@",
)

cc_binary(
    name = "libcuda.so.1",
    srcs = [
        "driver_stub.cc",
        ":failing_driver",
    ],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
)

cc_test(
    name = "cudnn_plans_test",
    srcs = ["cudnn_plans_test.cc"],
    data = [":libcuda.so.1"],
    shard_count = 2,
    tags = ["no-asan"],  # Nearly all the code that it runs is NVIDIA's.
    deps = [
        "//base:testing",
        "//kernels/cuda:host",
        "//kernels/cuda:kernels",
    ],
)

cc_binary(
    name = "step-cost",
    srcs = ["step_cost.cc"],
    deps = [
        ":backend",
        "//base:command_line",
        "//base:error",
        "//base:exit_code",
        "//base:log",
        "//bench:observed_rank",
        "//job:resolve",
        "//worker:inventory",
        "@deps//:json",
    ],
)

cc_test(
    name = "groups_test",
    size = "small",
    srcs = ["groups_test.cc"],
    deps = [
        ":backend",
        "//base:signals",
        "//base:testing",
        "//storage:file",
        "//worker/collectives:gloo",
        "//worker/collectives:nccl",
        "//worker/collectives:staged",
    ],
)

# This runs the op suite on the real libraries. It is a binary and not a test, since without a GPU
# it checks nothing.
cc_binary(
    name = "gpu-ops-test",
    srcs = ["gpu_ops_test.cc"],
    deps = [
        ":fast_path_suite",
        "//base:error",
        "//kernels:errors",
        "//kernels/cuda:kernels",
        "//tests:local_ranks",
        "//worker/collectives:nccl",
    ],
)
