# tools/fuzz.sh builds the fuzzer. This keeps its source compiling, and linted.
cc_library(
    name = "parsers",
    testonly = True,
    srcs = ["parsers.cc"],
    deps = [
        "//checkpoint:safetensors",
        "//data:corpus",
        "//job:job_file",
        "//models:model_config",
    ],
)
