package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "render",
    srcs = [
        "plot.cc",
        "progress.cc",
        "views.cc",
    ],
    hdrs = [
        "plot.h",
        "progress.h",
        "views.h",
    ],
    deps = [
        "//coordinator/core",
        "//proto:operator",
        "//proto:record",
        "@deps//:json",
    ],
)
