"""The Python side of Lockstep. The coordinator and the workers do not use it.

Importing this package imports nothing else. The client for PyTorch is `lockstep.torch`.
"""
