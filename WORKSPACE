workspace(name = "lockstep")

load("//tools/bazel:dependencies.bzl", "dependencies")

dependencies(name = "deps")

register_toolchains("@deps//:toolchain")
