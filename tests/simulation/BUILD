cc_test(
    name = "simulation_test",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["external_*"],
    ),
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

cc_test(
    name = "external_simulation_test",
    srcs = ["external_simulation_test.cc"],
    deps = [
        "//base:error",
        "//base:random",
        "//base:testing",
        "//coordinator/core",
        "//coordinator/core:memory_record",
        "//coordinator/external",
        "//worker/link:conversation",
    ],
)
