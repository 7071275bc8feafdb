package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "checkpoint",
    srcs = [
        "initial_weights.cc",
        "state_io.cc",
    ],
    hdrs = [
        "initial_weights.h",
        "state_io.h",
    ],
    deps = [
        "//job:checkpoint",
        "//worker:model_state",
    ],
)
