"""The two macros that Bazel's built-in WORKSPACE suffix calls."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
