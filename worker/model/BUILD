package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "unit",
    hdrs = ["unit.h"],
    deps = [
        "//worker:model_state",
        "//worker/collectives:group",
    ],
)

cc_library(
    name = "model",
    srcs = [
        "ends.cc",
        "gpt2.cc",
        "llama.cc",
        "model.cc",
    ],
    hdrs = [
        "model.h",
        "shared.h",
    ],
    deps = [":unit"],
)
