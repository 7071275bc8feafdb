package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__pkg__",
    "//coordinator:__pkg__",
    "//worker:__pkg__",
])

cc_library(
    name = "credentials",
    srcs = ["credentials.cc"],
    hdrs = ["credentials.h"],
    deps = [
        "//base:command_line",
        "//base:file",
    ],
)

cc_library(
    name = "dial",
    hdrs = ["dial.h"],
    deps = [
        ":credentials",
        "@deps//:grpc",
    ],
)

cc_library(
    name = "health",
    srcs = ["health.cc"],
    hdrs = ["health.h"],
    deps = [
        "//base:command_line",
        "//base:status_macros",
        "@deps//:grpc",
    ],
)
