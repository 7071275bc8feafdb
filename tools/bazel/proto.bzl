"""C++ libraries from .proto files."""

load("@deps//:paths.bzl", "ENV")

def _generate_impl(ctx):
    stem = ctx.file.src.basename.removesuffix(".proto")
    kinds = [".pb"]
    arguments = ["-I.", "-I" + ENV + "/include", "--cpp_out=" + ctx.bin_dir.path]
    if ctx.attr.grpc:
        kinds.append(".grpc.pb")
        arguments += [
            "--grpc_out=" + ctx.bin_dir.path,
            "--plugin=protoc-gen-grpc=" + ENV + "/bin/grpc_cpp_plugin",
        ]
    headers = [ctx.actions.declare_file(stem + kind + ".h") for kind in kinds]
    sources = [ctx.actions.declare_file(stem + kind + ".cc") for kind in kinds]
    ctx.actions.run(
        executable = ENV + "/bin/protoc",
        arguments = arguments + [ctx.file.src.path],
        inputs = [ctx.file.src] + ctx.files.imports,
        outputs = headers + sources,
        mnemonic = "Protoc",
    )
    return [DefaultInfo(files = depset(sources)), OutputGroupInfo(headers = headers)]

_generate = rule(
    implementation = _generate_impl,
    attrs = {
        "grpc": attr.bool(),
        "imports": attr.label_list(allow_files = [".proto"]),
        "src": attr.label(allow_single_file = [".proto"]),
    },
)

def proto_cc_library(name, imports = [], grpc = False):
    """Compiles NAME.proto.

    Args:
      name: the file's stem, and the library's name.
      imports: stems of the files in this package that it imports, directly or not.
      grpc: whether to generate its services too.
    """
    _generate(
        name = name + "_sources",
        src = name + ".proto",
        imports = [stem + ".proto" for stem in imports],
        grpc = grpc,
    )
    native.filegroup(name = name + "_headers", srcs = [name + "_sources"], output_group = "headers")
    native.cc_library(
        name = name,
        srcs = [name + "_sources"],
        hdrs = [name + "_headers"],
        copts = ["-w"],
        deps = [":" + stem for stem in imports] + ["@deps//:grpc" if grpc else "@deps//:protobuf"],
    )
