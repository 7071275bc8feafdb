package(default_visibility = [
    "//checkpoint:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//data:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "companions",
    srcs = ["companions.cc"],
    hdrs = ["companions.h"],
    deps = [
        ":tokenizer_files",
        "//base:error",
        "//base:json",
        "//base:log",
        "//base:status_macros",
        "//proto:job",
        "//storage:file",
    ],
)

cc_library(
    name = "tokenizer_files",
    srcs = ["tokenizer_files.cc"],
    hdrs = ["tokenizer_files.h"],
    deps = [
        "//base:json",
        "//base:status_macros",
        "//base:text",
        "//proto:job",
        "//storage:fingerprint",
        "@deps//:crypto",
    ],
)
