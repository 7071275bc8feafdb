"""The scaler for a training loop that a framework owns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from lockstep.torch.ballot import Number
from lockstep.torch.scaler import GradScaler


class HostedScaler(GradScaler):
    """Frameworks call update() after each optimizer, which would part those that share a verdict.

    Here a step ends once every optimizer has stepped, or else when the next loss arrives.
    """

    def __init__(self, device: str | None, *, fp16: bool, **options: Any) -> None:
        if not options.get("enabled", True):
            raise ValueError(
                "enabled=False would leave the hook with nothing to do. Leave the hook out, or "
                'pass policy="static" for votes without loss scaling.'
            )
        if not fp16:
            options.setdefault("policy", "static")
        self.optimizers: list[torch.optim.Optimizer] = []
        super().__init__(device, **options)

    def adopt(
        self, model: torch.nn.Module | None, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        """Takes what the framework has wrapped and sharded. Call it before their first pass."""
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError(
                    "LBFGS computes gradients inside its step, which is after the ranks have "
                    "voted. Use an optimizer that needs no closure."
                )
        self.optimizers = list(optimizers)
        if model is not None:
            self.watch(model, optimizers[0])

    def unscale_once(self, optimizer: torch.optim.Optimizer) -> None:
        """Code that was written without a scaler may ask more than once in a step."""
        if self._stage_of(optimizer) is OptState.READY:
            self.unscale_(optimizer)

    def report(self, loss: Number, tokens: Number | None = None) -> None:
        self._end_partial_step()
        super().report(loss, tokens)

    def scale(self, outputs: Any) -> Any:
        self._end_partial_step()
        return super().scale(outputs)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            raise ValueError(
                "a closure computes gradients inside the optimizer's step, which is after the "
                "ranks have voted. Call backward() first, and then step() without a closure."
            )
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: Number | None = None) -> None:
        if new_scale is not None or all(self._have_stepped()):
            super().update(new_scale)

    def _stage_of(self, optimizer: torch.optim.Optimizer) -> Any:
        return self._per_optimizer_states.get(id(optimizer), {"stage": OptState.READY})["stage"]

    def _have_stepped(self) -> list[bool]:
        return [self._stage_of(optimizer) is OptState.STEPPED for optimizer in self.optimizers]

    def _end_partial_step(self) -> None:
        if any(self._have_stepped()):
            super().update()
