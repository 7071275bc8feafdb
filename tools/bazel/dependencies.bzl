"""Presents the folders that ./dev sets up as a C++ toolchain and libraries."""

_TOOLS = ["ar", "cpp", "dwp", "gcc", "gcov", "ld", "llvm-cov", "nm", "objcopy", "objdump", "strip"]

def _folder(ctx, variable):
    return ctx.getenv(variable) or fail(variable + " is not set: run Bazel as ./dev bazel")

def _dependencies_impl(ctx):
    env = _folder(ctx, "LOCKSTEP_ENV")
    tool_prefix = env + "/bin/x86_64-conda-linux-gnu-"
    abseil = [
        "-l" + file.basename.removeprefix("lib").removesuffix(".so")
        for file in ctx.path(env + "/lib").readdir()
        if file.basename.startswith("libabsl_") and file.basename.endswith(".so")
    ]
    values = {
        "ABSEIL_LIBRARIES": sorted(abseil),
        "ENV": env,
        "GLOO": _folder(ctx, "LOCKSTEP_GLOO"),
        "HEADERS": _folder(ctx, "LOCKSTEP_HEADERS"),
        "TOOL_PATHS": {tool: tool_prefix + tool for tool in _TOOLS},
    }
    ctx.file("paths.bzl", "".join(["%s = %r\n" % item for item in values.items()]))
    ctx.file("BUILD", ctx.read(Label("//tools/bazel:dependencies.BUILD")))

dependencies = repository_rule(implementation = _dependencies_impl)
