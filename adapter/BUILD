package(default_visibility = [
    "//checkpoint:__subpackages__",
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "resolve_adapter",
    srcs = ["resolve_adapter.cc"],
    hdrs = ["resolve_adapter.h"],
    deps = [
        "//job:job_file",
        "//proto:job",
    ],
)
