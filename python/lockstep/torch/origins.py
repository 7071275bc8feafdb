"""Looks at each gradient before DDP or FSDP2 reduces it, which spreads a NaN to other ranks."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lockstep.torch.gradients import local_values, plain_name


class Sighting(NamedTuple):
    backward_pass: int
    name: str
    norm: torch.Tensor  # On the device. It shows any inf or NaN.


class Origins:
    """A parameter's own hooks run before the reducer's, and leave room for a communication hook."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._model = torch.nn.Module() if model is None else model
        self._is_without_fsdp = model is not None
        self._pass = 0  # Of the scaled backward passes since the last vote.
        self._sightings: list[Sighting] = []
        self._hooks: dict[int, Any] = {}  # By the id of the parameter or module.
        self._sharded = {id(parameter) for parameter in self._model.parameters()}
        self._replicated = next(
            (one for one in self._model.modules() if isinstance(one, DistributedDataParallel)), None
        )
        # FSDP2 computes with other parameters, which a module has only during its own passes.
        for prefix, module in self._model.named_modules():
            if isinstance(module, FSDPModule):
                hook = functools.partial(self._watch_unsharded, prefix)
                self._hooks[id(module)] = module.register_forward_pre_hook(hook)

    def start(self) -> None:
        """Call it once it is known that there are other ranks."""
        self._is_without_fsdp &= not any(
            isinstance(one, FSDPModule) for one in self._model.modules()
        )
        self.follow(self._model.named_parameters())

    def follow(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Takes any that have come to be trained, or that only an optimizer knows."""
        for name, parameter in parameters:
            # The hooks of a DTensor that FSDP2 has sharded would run after the reduction.
            if self._is_without_fsdp or not isinstance(parameter, DTensor):
                self._watch(name, parameter)

    def stop(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def begin_pass(self) -> None:
        self._pass += 1

    def take(self) -> list[Sighting]:
        """Returns what was seen since the last call, in the order of the backward passes."""
        sightings, self._sightings, self._pass = self._sightings, [], 0
        return sightings

    def _watch_unsharded(self, prefix: str, module: torch.nn.Module, _: Any) -> None:
        self._hooks[id(module)].remove()
        for name, parameter in module.named_parameters(prefix):
            if id(parameter) not in self._sharded:
                self._watch(name, parameter)

    def _watch(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.requires_grad and id(parameter) not in self._hooks:
            hook = functools.partial(self._look, plain_name(name))
            self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)

    def _look(self, name: str, parameter: torch.Tensor) -> None:
        # Under no_sync() a bad value stays on its rank, where the last pass finds it.
        stays = self._replicated is not None and not self._replicated.require_backward_grad_sync
        if self._pass == 0 or stays or parameter.grad is None:
            return
        values = local_values(parameter.grad.detach())
        wide = torch.float32 if values.dtype == torch.float16 else None
        norm = torch.linalg.vector_norm(values, dtype=wide)
        self._sightings.append(Sighting(self._pass, name, norm))
