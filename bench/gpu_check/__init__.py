"""Checks the CUDA back end on real hardware. docs/gpus.md describes each row."""
