package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "local_ranks",
    testonly = True,
    hdrs = ["local_ranks.h"],
    deps = [
        "//base:signals",
        "//base:testing",
        "//worker/collectives:gloo",
    ],
)

cc_test(
    name = "gloo_group_test",
    size = "small",
    srcs = ["gloo_group_test.cc"],
    deps = [
        ":local_ranks",
        "//kernels/cpu",
    ],
)

cc_test(
    name = "ranks_test",
    size = "small",
    srcs = ["ranks_test.cc"],
    deps = [
        ":local_ranks",
        "//coordinator/core",
        "//job:resolve",
        "//kernels/cpu",
        "//worker:trainer",
    ],
)
