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
        "//base:text",
        "//coordinator/core",
        "//proto:operator",
        "//proto:record",
        "@deps//:json",
    ],
)

cc_test(
    name = "render_test",
    size = "small",
    srcs = [
        "plot_test.cc",
        "progress_test.cc",
        "views_test.cc",
    ],
    deps = [
        ":render",
        "@deps//:gtest_main",
    ],
)
