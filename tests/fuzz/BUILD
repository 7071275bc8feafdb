# tools/fuzz.sh builds the fuzzer. This keeps its source compiling, and linted.
cc_library(
    name = "parsers",
    testonly = True,
    srcs = ["parsers.cc"],
    deps = [
        "//job:corpus",
        "//job:job_file",
        "//job:model_config",
        "//job:weights",
    ],
)
