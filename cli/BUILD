cc_library(
    name = "main",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//bin:__pkg__"],
    deps = [
        "//base:command_line",
        "//base:signals",
        "//coordinator:record",
        "//coordinator:run",
        "//job:checkpoint",
        "//job:json",
        "//job:resolve",
        "//prepare",
        "//proto:coordinator",
        "//rpc:dial",
        "//worker:inventory",
    ],
)
