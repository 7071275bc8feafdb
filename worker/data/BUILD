package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "sample_order",
    srcs = ["sample_order.cc"],
    hdrs = ["sample_order.h"],
    deps = ["//job:layout"],
)

cc_library(
    name = "batches",
    srcs = ["batches.cc"],
    hdrs = ["batches.h"],
    deps = [
        ":sample_order",
        "//job:corpus",
        "//worker:memory_plan",
        "//worker/model:unit",
    ],
)

cc_test(
    name = "sample_order_test",
    size = "small",
    srcs = ["sample_order_test.cc"],
    deps = [
        ":sample_order",
        "//base:testing",
    ],
)
