# The tests load this into the real programs with LD_PRELOAD.
cc_binary(
    name = "libfaulty_disk.so",
    testonly = True,
    srcs = ["faulty_disk.cc"],
    linkshared = True,
)
