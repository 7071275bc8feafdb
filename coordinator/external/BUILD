package(default_visibility = [
    "//coordinator:__subpackages__",
    "//tests:__subpackages__",
])

# Like the core, this does no I/O.
cc_library(
    name = "external",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//base:error",
        "//base:release",
        "//base:status_macros",
        "//base:text",
        "//coordinator/core",
        "//job:amendments",
        "//job:external",
        "//job:job_spec",
        "//job:protocol",
        "//proto:operator",
    ],
)
