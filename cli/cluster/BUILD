package(default_visibility = ["//cli:__subpackages__"])

cc_library(
    name = "cluster",
    srcs = [
        "kubernetes_api.cc",
        "release_objects.cc",
        "steward.cc",
    ],
    hdrs = [
        "kubernetes_api.h",
        "release_objects.h",
        "steward.h",
    ],
    deps = [
        "//base:error",
        "//base:exit_code",
        "//base:json",
        "//base:log",
        "//base:signals",
        "//base:status_macros",
        "//cli/launcher:children",
        "//cli/launcher:supervision",
        "//coordinator/core",
        "//coordinator/record",
        "//job:job_spec",
        "//job:layout",
        "//rpc:health",
        "//rpc:new_credentials",
        "//storage:file",
        "@deps//:curl",
    ],
)
