load("//tools/bazel:proto.bzl", "proto_cc_library")

package(default_visibility = ["//visibility:public"])

proto_cc_library(name = "job")

proto_cc_library(name = "device_agreement")

proto_cc_library(name = "client")

proto_cc_library(
    name = "control",
    imports = [
        "client",
        "job",
    ],
)

proto_cc_library(
    name = "relay",
    imports = [
        "client",
        "control",
        "job",
    ],
)

proto_cc_library(
    name = "record",
    imports = [
        "client",
        "control",
        "job",
    ],
)

proto_cc_library(
    name = "coordinator",
    grpc = True,
    imports = [
        "client",
        "control",
        "job",
        "operator",
        "record",
    ],
)

proto_cc_library(
    name = "operator",
    imports = [
        "client",
        "control",
        "job",
        "record",
    ],
)
