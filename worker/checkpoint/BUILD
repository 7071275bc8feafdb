package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "checkpoint",
    srcs = [
        "downloader.cc",
        "initial_weights.cc",
        "shard_writer.cc",
        "state_loader.cc",
    ],
    hdrs = [
        "downloader.h",
        "initial_weights.h",
        "shard_writer.h",
        "state_loader.h",
    ],
    deps = [
        "//job:checkpoint",
        "//job:fingerprint",
        "//worker:model_state",
    ],
)
