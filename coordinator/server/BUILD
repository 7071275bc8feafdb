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
        "daemon.cc",
        "daemon.h",
        "main.cc",
        "resume.cc",
        "resume.h",
    ],
    deps = [
        ":checkpoint_store",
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
        "//coordinator/core",
        "//coordinator/record",
        "//job:job_changes",
        "//job:resolve",
        "//models:parameter_table",
        "//proto:job",
        "//rpc:credentials",
        "//rpc:health",
        "//storage:file",
        "@deps//:json",
    ],
)

cc_library(
    name = "checkpoint_store",
    srcs = ["checkpoint_store.cc"],
    hdrs = ["checkpoint_store.h"],
    deps = [
        "//base:error",
        "//base:log",
        "//base:status_macros",
        "//checkpoint:manifest",
        "//checkpoint:names",
        "//coordinator/core",
        "//storage",
    ],
)

cc_test(
    name = "checkpoint_store_test",
    size = "small",
    srcs = ["checkpoint_store_test.cc"],
    deps = [
        ":checkpoint_store",
        "//base:testing",
        "//storage:faulty_file_system",
    ],
)
