# The CLI carries the program's text, so that it needs only a Python to run it.
genrule(
    name = "quoted",
    srcs = ["prepare.py"],
    outs = ["prepare.inc"],
    cmd = "(printf 'R\"python('; cat $<; printf ')python\"') >$@",
)

cc_library(
    name = "prepare",
    textual_hdrs = ["prepare.inc"],
    visibility = ["//cli:__subpackages__"],
)
