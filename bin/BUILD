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
