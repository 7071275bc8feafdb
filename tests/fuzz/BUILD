# tools/fuzz.sh builds the fuzzer with clang, from the sources of this target and of its deps.
cc_library(
    name = "parsers",
    testonly = True,
    srcs = ["parsers.cc"],
    deps = [
        "//base:error",
        "//checkpoint:safetensors",
        "//data:corpus",
        "//data:sampler",
        "//job:job_file",
        "//models:model_config",
        "//storage:file",
    ],
)
