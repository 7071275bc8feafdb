package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "group",
    hdrs = ["group.h"],
    deps = [
        "//job:layout",
        "//kernels:device",
    ],
)

cc_library(
    name = "gloo",
    srcs = ["gloo_group.cc"],
    hdrs = ["gloo_group.h"],
    deps = [
        ":group",
        "//base:error",
        "//base:mutex",
        "//kernels/cpu",
        "@deps//:gloo",
    ],
)

cc_library(
    name = "nccl_interface",
    hdrs = ["nccl_group.h"],
    deps = [
        ":group",
        "//kernels/cuda:interface",
    ],
)

cc_library(
    name = "nccl",
    srcs = ["nccl_group.cc"],
    deps = [
        ":nccl_interface",
        "//base:error",
        "//base:exit_code",
        "//base:log",
        "//base:mutex",
        "//base:status_macros",
        "@cuda//:headers",
    ],
    alwayslink = True,
)

cc_library(
    name = "staged",
    srcs = ["staged_group.cc"],
    hdrs = ["staged_group.h"],
    deps = [
        ":group",
        "//base:status_macros",
    ],
)
