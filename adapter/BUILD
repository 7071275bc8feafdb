package(default_visibility = [
    "//checkpoint:__subpackages__",
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "adapter_config",
    srcs = [
        "adapter_config.cc",
        "module_filter.cc",
        "module_filter.h",
        "targets.cc",
    ],
    hdrs = [
        "adapter_config.h",
        "targets.h",
    ],
    deps = [
        "//base:status_macros",
        "//checkpoint:adapter_weights",
        "//models:config_reader",
        "//models:family",
        "//proto:job",
        "//storage:file",
    ],
)

cc_library(
    name = "resolve_adapter",
    srcs = ["resolve_adapter.cc"],
    hdrs = ["resolve_adapter.h"],
    deps = [
        ":adapter_config",
        "//base:status_macros",
        "//checkpoint:adapter_weights",
        "//job:job_file",
        "//proto:job",
        "//storage:fingerprint",
    ],
)
