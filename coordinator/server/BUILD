package(default_visibility = [
    "//bench:__subpackages__",
    "//bin:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "metrics",
    srcs = ["metrics.cc"],
    hdrs = ["metrics.h"],
    deps = [
        "//base:error",
        "//base:mutex",
        "//base:net",
        "//coordinator/core",
        "//proto:operator",
        "@deps//:prometheus",
    ],
)

cc_library(
    name = "rpc_server",
    srcs = [
        "operator_service.h",
        "rpc_server.cc",
    ],
    hdrs = [
        "operator_handler.h",
        "rpc_server.h",
    ],
    deps = [
        "//base:error",
        "//base:mutex",
        "//base:net",
        "//coordinator/core",
        "//proto:coordinator",
        "//proto:operator",
        "//rpc:credentials",
        "@deps//:grpc",
    ],
)

cc_library(
    name = "main",
    srcs = [
        "checkpoint_store.cc",
        "checkpoint_store.h",
        "daemon.cc",
        "daemon.h",
        "main.cc",
        "resume.cc",
        "resume.h",
    ],
    deps = [
        ":metrics",
        ":rpc_server",
        "//base:command_line",
        "//base:error",
        "//base:exit_code",
        "//base:log",
        "//base:net",
        "//base:signals",
        "//base:status_macros",
        "//checkpoint:manifest",
        "//checkpoint:names",
        "//coordinator/core",
        "//coordinator/record",
        "//job:job_changes",
        "//job:resolve",
        "//models:parameters",
        "//proto:job",
        "//rpc:credentials",
        "//rpc:health",
        "//storage:file",
        "@deps//:json",
    ],
)
