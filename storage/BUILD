package(default_visibility = [
    "//adapter:__subpackages__",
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
    "//tokenizer:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "storage",
    srcs = [
        "crc32c.cc",
        "storage.cc",
    ],
    hdrs = [
        "crc32c.h",
        "storage.h",
    ],
    deps = [
        "//base:error",
        "//base:status_macros",
    ],
)

cc_library(
    name = "file_storage",
    srcs = [
        "file_error.cc",
        "file_storage.cc",
        "permissions.cc",
        "permissions.h",
    ],
    hdrs = [
        "file_error.h",
        "file_storage.h",
        "file_system.h",
    ],
    deps = [
        ":storage",
        "//base:error",
        "//base:status_macros",
    ],
)

cc_library(
    name = "file",
    srcs = [
        "file.cc",
        "local_storage.cc",
        "mapped_file.cc",
    ],
    hdrs = [
        "file.h",
        "local_storage.h",
        "mapped_file.h",
    ],
    deps = [
        ":file_storage",
        ":storage",
        "//base:error",
        "//base:status_macros",
    ],
)

cc_library(
    name = "faulty_file_system",
    testonly = True,
    srcs = ["faulty_file_system.cc"],
    hdrs = ["faulty_file_system.h"],
    deps = [
        ":file_storage",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
    ],
)

cc_library(
    name = "crash_scenario",
    testonly = True,
    srcs = ["crash_scenario.cc"],
    hdrs = ["crash_scenario.h"],
    deps = [
        ":faulty_file_system",
        ":storage",
        "//base:testing",
    ],
)

cc_library(
    name = "fingerprint",
    srcs = ["fingerprint.cc"],
    hdrs = ["fingerprint.h"],
    deps = [
        ":file",
        ":file_storage",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "//proto:job",
    ],
)

cc_test(
    name = "storage_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    tags = ["tsan"],
    deps = [
        ":crash_scenario",
        ":faulty_file_system",
        ":file",
        ":timed_storage",
        "//base:testing",
    ],
)

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    deps = [
        "//base:text",
        "@deps//:abseil",
    ],
)

cc_library(
    name = "s3_storage",
    srcs = ["s3_storage.cc"],
    hdrs = ["s3_storage.h"],
    deps = [
        ":address",
        ":storage",
        "//base:error",
        "//base:mutex",
        "//base:status_macros",
        "@deps//:s3",
    ],
)

cc_library(
    name = "timed_storage",
    srcs = ["timed_storage.cc"],
    hdrs = ["timed_storage.h"],
    deps = [
        ":storage",
        "//base:error",
        "//base:status_macros",
    ],
)
