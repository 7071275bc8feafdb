"""Compiles .cu files with nvcc."""

load("@cuda//:toolkit.bzl", "CUDA_ONLY", "CUDA_ROOT")
load("@deps//:paths.bzl", "ENV", "TOOL_PATHS")

_FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-D_GLIBCXX_CHRONO_IO_H",  # As in dependencies.BUILD, to compile faster.
    "--expt-relaxed-constexpr",
    "--compiler-options=-fPIC",
    # A spill, or any other use of local memory, fails the build.
    "--ptxas-options=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",
    "-gencode=arch=compute_75,code=sm_75",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    # With PTX, which the driver compiles for a card that none of the others suits.
    "-gencode=arch=compute_100,code=[sm_100,compute_100]",
]

def _compile_impl(ctx):
    headers = ctx.attr.headers[CcInfo].compilation_context.headers
    objects = []
    for source in ctx.files.srcs:
        objects.append(ctx.actions.declare_file(source.basename + ".pic.o"))
        ctx.actions.run(
            executable = CUDA_ROOT + "/bin/nvcc",
            arguments = _FLAGS + ["-ccbin", TOOL_PATHS["gcc"], "-I.", "-isystem", ENV + "/include", "-c", source.path, "-o", objects[-1].path],
            inputs = depset([source], transitive = [headers]),
            outputs = objects[-1:],
            env = {"PATH": "/usr/bin:/bin"},
            mnemonic = "Nvcc",
        )
    return [DefaultInfo(files = depset(objects))]

_compile = rule(
    implementation = _compile_impl,
    attrs = {
        "headers": attr.label(providers = [CcInfo]),
        "srcs": attr.label_list(allow_files = [".cu"]),
    },
)

def nvcc_library(name, srcs, headers):
    """A library that is always linked whole.

    Args:
      name: its name.
      srcs: the .cu files.
      headers: a cc_library with all that they include.
    """
    _compile(name = name + "_objects", srcs = srcs, headers = headers, target_compatible_with = CUDA_ONLY)
    native.cc_library(name = name, srcs = [name + "_objects"], alwayslink = True, linkstatic = True, deps = ["@cuda//:libraries"])
