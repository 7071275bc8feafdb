cc_binary(
    name = "optimizer-passes",
    srcs = ["optimizer_passes.cc"],
    deps = [
        "//base:command_line",
        "//base:status_macros",
        "//kernels/cpu",
        "//kernels/cuda:host",
        "//kernels/cuda:kernels",
    ],
)
