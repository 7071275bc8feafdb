package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__pkg__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "optimizer",
    srcs = [
        "adamw.cc",
        "gradient_scan.cc",
        "update_meter.cc",
    ],
    hdrs = [
        "adamw.h",
        "gradient_scan.h",
        "optimizer.h",
        "update_meter.h",
    ],
    deps = [
        "//base:random",
        "//proto:control",
        "//worker/state:memory_plan",
        "//worker/state:model_state",
    ],
)
