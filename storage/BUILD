package(default_visibility = [
    "//bench:__subpackages__",
    "//checkpoint:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator/record:__subpackages__",
    "//coordinator/server:__subpackages__",
    "//data:__subpackages__",
    "//job:__subpackages__",
    "//models:__subpackages__",
    "//rpc:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "file",
    srcs = [
        "crc32c.cc",
        "crc32c.h",
        "file.cc",
        "mapped_file.cc",
    ],
    hdrs = [
        "file.h",
        "mapped_file.h",
    ],
    deps = [
        "//base:error",
        "//base:status_macros",
    ],
)

cc_library(
    name = "fingerprint",
    srcs = ["fingerprint.cc"],
    hdrs = ["fingerprint.h"],
    deps = [
        ":file",
        "//base:error",
        "//base:status_macros",
        "//proto:job",
    ],
)

cc_test(
    name = "storage_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":file",
        "//base:testing",
    ],
)
