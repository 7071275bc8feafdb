"""The Python side of Lockstep. The coordinator and the workers do not use it."""
