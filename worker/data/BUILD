package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "batches",
    srcs = ["batches.cc"],
    hdrs = ["batches.h"],
    deps = [
        "//job:corpus",
        "//job:sample_order",
        "//worker:memory_plan",
        "//worker/model:unit",
    ],
)
