# The three programs lie in one folder, where `lockstep train` looks for the daemons.
package(default_visibility = ["//visibility:public"])

cc_binary(
    name = "lockstep",
    data = ["//python"],
    deps = ["//cli:main"],
)

cc_binary(
    name = "lockstep-coordinator",
    deps = ["//coordinator/server:main"],
)

cc_binary(
    name = "lockstep-worker",
    deps = [
        "//worker:gpus",
        "//worker:main",
    ],
)

# A wheel that is built with CUDA also has these two. tools/package.sh puts them in place.
cc_binary(
    name = "lockstep-worker-cpu",
    deps = [
        "//worker:main",
        "//worker:without_cuda",
    ],
)

cc_binary(
    name = "worker-chooser",
    srcs = ["worker_chooser.cc"],
    deps = ["//base:exit_code"],
)
