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
        "//base:exit_code",
        "//base:status_macros",
        "//kernels/cpu",
        "@deps//:gloo",
    ],
)
