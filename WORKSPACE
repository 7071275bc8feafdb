workspace(name = "lockstep")

load("//tools/bazel:cuda_toolkit.bzl", "cuda_toolkit")
load("//tools/bazel:dependencies.bzl", "dependencies")

dependencies(name = "deps")

cuda_toolkit(name = "cuda")

register_toolchains("@deps//:toolchain")
