# One suite for every back end. A test instantiates OpTest with the devices to try.
cc_library(
    name = "op_suite",
    testonly = True,
    srcs = [
        "attention_suite.cc",
        "frozen_suite.cc",
        "gemma_suite.cc",
        "head_norm_suite.cc",
        "layer_suite.cc",
        "llama_suite.cc",
        "low_rank_suite.cc",
        "op_fixture.cc",
        "optimizer_suite.cc",
        "vocabulary_suite.cc",
    ],
    hdrs = ["op_fixture.h"],
    visibility = [
        "//kernels:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base:testing",
        "//kernels:device",
    ],
    alwayslink = True,
)
