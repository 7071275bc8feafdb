load("@rules_shell//shell:sh_test.bzl", "sh_test")

# Visibility limits only direct dependencies. This test limits the indirect ones too.
genquery(
    name = "core_deps",
    expression = "deps(//coordinator/core)",
    opts = ["--noimplicit_deps"],
    scope = ["//coordinator/core"],
)

genquery(
    name = "server_deps",
    expression = "deps(//coordinator/server:main)",
    opts = ["--noimplicit_deps"],
    scope = ["//coordinator/server:main"],
)

sh_test(
    name = "layering_test",
    size = "small",
    srcs = ["layering_test.sh"],
    data = [
        ":core_deps",
        ":server_deps",
    ],
)
