"""Loaded by Bazel's built-in WORKSPACE suffix."""

def local_java_repository(**_kwargs):
    pass
