"""The peers that need no model: PyTorch's optimizer step, and torch.save. Each prints JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

TENSORS = 12  # A few large tensors suit PyTorch best.


def median_seconds(work: Callable[[int], object], times: int) -> float:
    seconds = []
    for number in range(times):
        start = time.perf_counter()
        work(number)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def tail(parameters: int) -> float:
    """From scaled fp16 gradients to new fp16 weights, as Megatron's mixed-precision step does."""
    size = parameters // TENSORS
    masters = [torch.randn(size) for _ in range(TENSORS)]
    weights = [master.half() for master in masters]
    scaled = [torch.randn(size).half() for _ in range(TENSORS)]
    gradients = [torch.empty(size) for _ in range(TENSORS)]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    found_inf, inverse_scale = torch.zeros(1), torch.full([1], 1 / 1024)

    def step(_: int) -> None:
        torch._foreach_copy_(gradients, scaled)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse_scale)
        # A dot product is several times faster than torch.norm, which clip_grad_norm_ uses.
        norm = sum(float(gradient.dot(gradient)) for gradient in gradients) ** 0.5
        torch._foreach_mul_(gradients, min(1, 1 / (norm + 1e-6)))
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return median_seconds(step, 21)


def save(parameters: int, folder: Path) -> float:
    """Saves master weights and both AdamW moments, without syncing the file."""
    state = [torch.randn(parameters // TENSORS) for _ in range(3 * TENSORS)]
    return median_seconds(lambda number: torch.save(state, folder / f"{number}.pt"), 5)


if __name__ == "__main__":
    work, count = sys.argv[1], int(sys.argv[2])
    print(json.dumps(tail(count) if work == "tail" else save(count, Path(sys.argv[3]))))
