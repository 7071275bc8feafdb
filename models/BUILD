package(default_visibility = [
    "//bench:__subpackages__",
    "//checkpoint:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//job:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "model_config",
    srcs = [
        "config_reader.h",
        "llama_config.cc",
        "model_config.cc",
    ],
    hdrs = ["model_config.h"],
    deps = [
        "//base:error",
        "//base:json",
        "//base:status_macros",
        "//proto:job",
        "//storage:file",
    ],
)

cc_library(
    name = "parameters",
    srcs = ["parameters.cc"],
    hdrs = ["parameters.h"],
    deps = [
        "//job:layout",
        "//proto:job",
    ],
)

cc_library(
    name = "unit",
    hdrs = ["unit.h"],
    deps = [
        "//kernels:device",
        "//worker/collectives:group",
        "//worker/state:model_state",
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

cc_test(
    name = "models_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":parameters",
        "//base:testing",
    ],
)
