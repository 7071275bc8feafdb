cc_test(
    name = "simulation_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//base:error",
        "//base:random",
        "//base:testing",
        "//coordinator/core",
        "//coordinator/core:memory_record",
        "//job:job_version",
        "//job:layout",
        "//worker/link:conversation",
    ],
)
