"""Presents the CUDA toolkit in $LOCKSTEP_CUDA_ROOT, if there is one, and cuDNN, as libraries."""

# Only these are inputs of a compilation. The toolkit has thousands more.
_HEADERS = ["*.h", "*.hpp", "crt/*", "nv/**", "cccl/nv/**"]

_BUILD = """
package(default_visibility = ["//visibility:public"])

# No platform has this. Bazel's own `@platforms//:incompatible` would need a download.
constraint_setting(name = "toolkit")

constraint_value(name = "missing", constraint_setting = ":toolkit")

cc_library(
    name = "headers",
    hdrs = glob({headers}, exclude = ["include/cudnn*", "include/nvrtc.h"]),
    includes = ["include", "include/cccl", "nccl"],
    target_compatible_with = {compatible},
)

filegroup(name = "driver_header", srcs = glob(["include/cuda.h"]), target_compatible_with = {compatible})

cc_library(name = "cublas", linkopts = {search} + ["-lcublasLt"], deps = [":headers"])

# It is loaded at run time, if it is there, so nothing links it.
cc_library(
    name = "cudnn",
    hdrs = glob(["cudnn/include/**/*.h"]),
    includes = ["cudnn/include"],
    defines = ["NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING", "CUDNN_FRONTEND_SKIP_JSON_LIB"],
    linkopts = ["-Wl,-rpath,{cudnn}/lib"],
    deps = [":headers"],
)

cc_library(name = "libraries", linkopts = ["-lnccl", "-lcudart_static", "-lrt"], deps = [":cublas"])
"""

def _first_with(ctx, folders, file):
    for folder in folders:
        if ctx.path(folder + "/" + file).exists:
            return folder
    fail("no %s in %s: install it, or set LOCKSTEP_CUDA to fetch or off" % (file, folders))

def _cuda_toolkit_impl(ctx):
    root = ctx.getenv("LOCKSTEP_CUDA_ROOT", "")
    cudnn = ctx.getenv("LOCKSTEP_CUDNN", "")
    folders = []
    if root:
        ctx.symlink(cudnn + "/include", "cudnn/include")
        prefixes = [root + "/targets/x86_64-linux", root]
        includes = [prefix + "/include" for prefix in prefixes] + ["/usr/include"]
        libraries = [prefix + "/lib" for prefix in prefixes] + [root + "/lib64", "/usr/lib/x86_64-linux-gnu"]
        ctx.symlink(_first_with(ctx, includes, "cuda_runtime.h"), "include")
        ctx.symlink(_first_with(ctx, includes, "nccl.h") + "/nccl.h", "nccl/nccl.h")
        for file in ["libcublasLt.so", "libcudart_static.a", "libnccl.so"]:
            folder = _first_with(ctx, libraries, file)

            # The linker sees these alone, and not whatever else their folder holds.
            ctx.symlink(folder + "/" + file, "lib/" + file)
            if folder not in folders and not folder.startswith("/usr/lib"):
                folders.append(folder)
    compatible = [] if root else ["@cuda//:missing"]
    ctx.file("toolkit.bzl", "CUDA_ROOT = %r\nCUDA_ONLY = %r\n" % (root, compatible))
    ctx.file("BUILD", _BUILD.format(
        headers = ["include/" + pattern for pattern in _HEADERS] + ["nccl/*"],
        cudnn = cudnn,
        compatible = compatible,
        search = ["-L%s" % ctx.path("lib")] + ["-Wl,-rpath," + folder for folder in folders] + ["-Wl,--allow-shlib-undefined"],
    ))

cuda_toolkit = repository_rule(implementation = _cuda_toolkit_impl)
