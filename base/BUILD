package(default_visibility = ["//visibility:public"])

cc_library(
    name = "status_macros",
    hdrs = ["status_macros.h"],
    deps = ["@deps//:abseil"],
)

cc_library(
    name = "exit_code",
    hdrs = ["exit_code.h"],
    deps = ["@deps//:abseil"],
)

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
        ":exit_code",
        ":status_macros",
        "@deps//:abseil",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = [
        ":status_macros",
        "@deps//:gtest_main",
    ],
)

cc_test(
    name = "file_test",
    size = "small",
    srcs = ["file_test.cc"],
    deps = [
        ":file",
        ":testing",
    ],
)

cc_library(
    name = "command_line",
    srcs = ["command_line.cc"],
    hdrs = ["command_line.h"],
    deps = [":exit_code"],
)

cc_library(
    name = "signals",
    hdrs = ["signals.h"],
)
