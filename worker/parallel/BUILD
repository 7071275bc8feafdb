package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "executor",
    srcs = ["executor.cc"],
    hdrs = ["executor.h"],
    deps = [
        "//worker/data:batches",
        "//worker/model:unit",
    ],
)
