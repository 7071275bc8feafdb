package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator/record:__subpackages__",
    "//coordinator/server:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "corpus",
    srcs = [
        "corpus.cc",
        "token_files.cc",
    ],
    hdrs = [
        "corpus.h",
        "token_files.h",
    ],
    deps = [
        "//base:error",
        "//base:status_macros",
        "//job:layout",
        "//proto:job",
        "//storage:file",
        "//storage:fingerprint",
    ],
)

cc_library(
    name = "sample_order",
    srcs = ["sample_order.cc"],
    hdrs = ["sample_order.h"],
    deps = ["//base:random"],
)

cc_test(
    name = "data_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":corpus",
        ":sample_order",
        "//base:testing",
    ],
)
