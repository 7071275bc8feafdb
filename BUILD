# `./dev build` builds this: the three programs, in bazel-bin/bin, and their Python package.
filegroup(
    name = "lockstep",
    srcs = [
        "//bin:lockstep",
        "//bin:lockstep-coordinator",
        "//bin:lockstep-worker",
        "//python",
    ],
)
