load("//tools/bazel:proto.bzl", "proto_cc_library")

package(default_visibility = ["//visibility:public"])

proto_cc_library(name = "job")

proto_cc_library(name = "device_agreement")

proto_cc_library(
    name = "control",
    imports = ["job"],
)

proto_cc_library(
    name = "record",
    imports = [
        "control",
        "job",
    ],
)

proto_cc_library(
    name = "coordinator",
    grpc = True,
    imports = [
        "control",
        "job",
        "operator",
        "record",
    ],
)

proto_cc_library(
    name = "operator",
    imports = [
        "control",
        "job",
        "record",
    ],
)
