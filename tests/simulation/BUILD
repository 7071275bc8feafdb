cc_test(
    name = "simulation_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//base:testing",
        "//coordinator:memory_record",
        "//job:layout",
        "//worker:conversation",
    ],
)
