# bazel-bin/bin/lockstep looks for the package in bazel-bin/python/package, so this copies it
# there.
SOURCES = glob(["lockstep/**/*.py"])

[genrule(
    name = "copy_" + source.replace("/", "_"),
    srcs = [source],
    outs = ["package/" + source],
    cmd = "cp $< $@",
) for source in SOURCES]

filegroup(
    name = "python",
    srcs = ["package/" + source for source in SOURCES],
    visibility = ["//visibility:public"],
)
