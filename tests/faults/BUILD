# The tests load these into the real programs with LD_PRELOAD.
cc_binary(
    name = "libfaulty_disk.so",
    testonly = True,
    srcs = ["faulty_disk.cc"],
    linkshared = True,
)

cc_binary(
    name = "libtripwire.so",
    testonly = True,
    srcs = ["tripwire.cc"],
    linkshared = True,
)
