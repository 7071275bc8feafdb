"""One rank's part of each gradient, and the multi-tensor operations on them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

# What DDP, torch.compile and activation checkpointing add to a parameter's name.
WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


def plain_name(name: str) -> str:
    parts = (part for part in name.split(".") if part not in WRAPPERS)
    return ".".join(parts).removeprefix("module.")


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the real numbers that this rank holds of a tensor, without a copy."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor._values()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Gradient:
    """A parameter's gradient, and what has been done with it in the current step."""

    def __init__(self, parameter: torch.Tensor, name: str, rank: int) -> None:
        if hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_st_info"):
            raise ValueError(
                f"{name} is a shard that looks like a whole tensor, as under FSDP1 or tensor "
                "parallelism inside DDP, so its norm would be wrong. Use fully_shard (FSDP2)."
            )
        self.parameter = parameter
        self.name = name
        self.crc = zlib.crc32(f"{name}{tuple(parameter.shape)}".encode())
        self.counts = _counts_on(rank, parameter)
        self.is_sharded = _is_sharded_over_all(parameter)
        self.party = 0  # The model's gradients of one party share a vote and a norm.
        self.reset()

    def reset(self) -> None:
        self.norm: torch.Tensor | None = None  # On the device.
        self.norm_is_scaled = False
        self.unscaled_norm: torch.Tensor | None = None  # Before the program could clamp an inf.
        self.decision: Any = None
        self.coefficient = 1.0  # By which it has yet to be clipped.
        self.unscaled = self.stepped = self.backward_since_step = False

    def local(self) -> torch.Tensor | None:
        """Returns this rank's elements, or None if it has none. A partial sum is reduced first."""
        gradient = self.parameter.grad
        if gradient is None:
            return None
        if isinstance(gradient, DTensor) and gradient.placements != self.parameter.placements:
            gradient = gradient.redistribute(placements=self.parameter.placements)
            self.parameter.grad = gradient
        elif gradient.is_sparse and not gradient.is_coalesced():
            gradient = self.parameter.grad = gradient.coalesce()
        values = local_values(gradient)
        return values if values.numel() else None


def _counts_on(rank: int, parameter: torch.Tensor) -> bool:
    """Each element counts in the norm on one of the ranks that hold it."""
    if not isinstance(parameter, DTensor):
        return rank == 0
    # A mesh that leaves out some ranks, such as one axis of a larger mesh, has copies on those.
    mesh = parameter.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or 0 not in mesh.mesh:
        return False
    axes = zip(coordinate, parameter.placements, strict=True)
    return all(index == 0 for index, placement in axes if placement.is_replicate())


def _is_sharded_over_all(parameter: torch.Tensor) -> bool:
    return (
        isinstance(parameter, DTensor)
        and parameter.device_mesh.size() == torch.distributed.get_world_size()
        and not any(placement.is_replicate() for placement in parameter.placements)
    )


def _batches(gradients: Iterable[Gradient]) -> Iterable[dict[Gradient, torch.Tensor]]:
    """A multi-tensor operation is fused only over tensors of one device and type."""
    batches: dict[Any, dict[Gradient, torch.Tensor]] = defaultdict(dict)
    for gradient in gradients:
        if (values := gradient.local()) is not None:
            batches[values.device, values.dtype][gradient] = values
    return batches.values()


def measure(gradients: Iterable[Gradient]) -> None:
    """Queues the norm of each gradient, which also shows any inf or NaN. It changes no gradient."""
    with torch.no_grad():
        for batch in _batches(gradients):
            tensors = list(batch.values())
            wide = torch.promote_types(tensors[0].dtype, torch.float32)
            norms = torch._foreach_norm(tensors, 2, dtype=wide)
            for gradient, norm in zip(batch, norms, strict=True):
                gradient.norm, gradient.norm_is_scaled = norm, not gradient.unscaled


def measure_huge(gradient: Gradient) -> float:
    """Returns a norm whose squares overflow, or inf if an element does. It waits for the device."""
    with torch.no_grad():
        values = gradient.local()
        if values is None or not 0 < (peak := float(values.abs().max())) < math.inf:
            return math.inf
        return peak * float(torch.linalg.vector_norm(values / peak))


def refuse_fp16(gradients: Iterable[Gradient]) -> None:
    for one in gradients:
        if one.parameter.dtype == torch.float16 and one.parameter.grad is not None:
            raise ValueError(
                f"Attempting to unscale FP16 gradients, as that of {one.name}. Keep the weights in "
                "fp32, and compute under torch.autocast."
            )


def unscale(gradients: Sequence[Gradient], scale: float, coefficient: float = 1.0) -> None:
    """Multiplies by `coefficient`, and in the same pass unscales those that are still scaled."""
    with torch.no_grad():
        for unscaled, factor in ((True, coefficient), (False, coefficient / scale)):
            if factor == 1:
                continue
            for batch in _batches(one for one in gradients if one.unscaled == unscaled):
                torch._foreach_mul_(list(batch.values()), factor)
    for gradient in gradients:
        gradient.unscaled = True


def fetch(values: Sequence[torch.Tensor | float]) -> list[float]:
    """Brings single numbers to the host, with one wait for each device."""
    numbers: list[Any] = list(values)
    places: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            places[value.device][value.dtype].append(index)
    for by_type in places.values():
        stacks = [torch.stack([values[i] for i in group]).double() for group in by_type.values()]
        indices = (index for group in by_type.values() for index in group)
        for index, number in zip(indices, torch.cat(stacks).tolist(), strict=True):
            numbers[index] = number
    return numbers
