package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "executor",
    srcs = [
        "executor.cc",
        "replicas.cc",
    ],
    hdrs = [
        "executor.h",
        "replicas.h",
    ],
    deps = [
        "//worker/data:batches",
        "//worker/model",
    ],
)

cc_library(
    name = "audit",
    srcs = ["audit.cc"],
    hdrs = ["audit.h"],
    deps = [
        "//proto:control",
        "//worker:model_state",
    ],
)
