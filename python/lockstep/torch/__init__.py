"""Lockstep's coordinator for any PyTorch model. docs/pytorch.md is the manual."""

from lockstep.relay import RunError
from lockstep.torch.ballot import Decision
from lockstep.torch.scaler import GradScaler

__all__ = ["Decision", "GradScaler", "RunError"]
