"""Turns what a rank has measured into its vote, and the coordinator's answer into a Decision."""

import dataclasses
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from lockstep.relay import Message
from lockstep.torch.gradients import Gradient, fetch, local_values, measure_huge
from lockstep.torch.origins import Sighting

MOST_NAMES = 8
MOST_SHARES = 32

Number: TypeAlias = torch.Tensor | float


@dataclasses.dataclass(frozen=True)
class Decision:
    """The coordinator's verdict, which is the same on every rank."""

    step: int  # Counts the calls of update(), from 1.
    applied: bool
    reason: str | None  # Of a skip, as the history has it, such as gradient_overflow or spike.
    grad_norm: float  # Over all ranks, unscaled and before clipping. It is inf after an overflow.
    clip_coefficient: float
    loss_scale: float

    @staticmethod
    def of(reply: Message) -> "Decision":
        reason = reply["reason"].removeprefix("SKIP_REASON_").lower()
        return Decision(
            step=int(reply["step"]),
            applied=reply["apply"],
            reason=None if reply["apply"] else reason,
            grad_norm=float(reply["grad_norm"]),
            clip_coefficient=float(reply["clip_coefficient"]) if reply["apply"] else 1.0,
            loss_scale=float(reply["loss_scale"]),
        )


def single(value: Number) -> Number:
    """Returns a number that fetch() takes, and that keeps no graph alive."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    return local_values(value.detach()).reshape(()).clone()


@dataclasses.dataclass
class Losses:
    """The losses since the last vote. The program's reports outrank what it has scaled."""

    scaled: list[Number] = dataclasses.field(default_factory=list)
    reported: list[Number] = dataclasses.field(default_factory=list)
    tokens: list[Number] = dataclasses.field(default_factory=list)  # Of each report, or of none.


def fill_in(
    gradients: Sequence[Gradient],
    scale: float,
    sightings: Sequence[Sighting],
    losses: Losses,
    learning_rate: Number,
) -> Message:
    """Returns the vote on gradients that have been measured. This is a step's one device wait."""
    measured = [one for one in gradients if one.norm is not None]
    earlier = [one for one in measured if one.unscaled_norm is not None]
    lists: list[Sequence[Number]] = [
        [one.norm for one in measured],
        [one.unscaled_norm for one in earlier],
        [one.norm for one in sightings],
        losses.reported or losses.scaled,
        losses.tokens,
        [learning_rate],
    ]
    numbers: Iterator[float] = iter(fetch([value for values in lists for value in values]))
    norms, earlier_norms, sighted, loss_values, tokens, (rate,) = (
        [next(numbers) for _ in one] for one in lists
    )

    # What unscale_() found stands, even if the program has clamped the gradient since.
    for one, norm in zip(earlier, earlier_norms, strict=True):
        if not math.isfinite(norm):
            norms[measured.index(one)] = norm

    vote: Message = {"loss_scale": scale, "client": {"learning_rate": _real(rate)}}
    vote["client"]["parameters_crc"] = sum(one.crc for one in gradients) % 2**32
    counted = _add_norms(vote, dict(zip(measured, norms, strict=True)), scale)
    present = [one for one in gradients if one.parameter.grad is not None]
    if all(one.is_sharded for one in present):
        squares = _on_host([counted.get(one, 0.0) for one in present]).square()
        vote["client"]["addends"] = squares.tolist() if squares.isfinite().all() else []
    _add_sightings(vote, sightings, sighted)
    if tokens:
        pairs = zip(loss_values, tokens, strict=True)
        loss_sum = sum(loss * count for loss, count in pairs if count > 0)
        vote["tokens"] = round(sum(tokens))
        vote["loss_sum"] = _real(loss_sum)
        vote["nonfinite_loss"] = not math.isfinite(loss_sum)
    else:
        # A program that accumulates divides each loss that it scales, but not one that it reports.
        loss = sum(loss_values) / max(len(losses.reported), 1) if loss_values else math.nan
        vote["client"]["plain_loss"] = _real(loss)
    return vote


def _real(value: float) -> float | str:
    return value if math.isfinite(value) else "NaN"


def _add_norms(vote: Message, norms: dict[Gradient, float], scale: float) -> dict[Gradient, float]:
    """Returns the unscaled norms that count on this rank."""
    bad: dict[str, float] = {}
    counted: dict[Gradient, float] = {}
    for gradient, found in norms.items():
        norm, is_scaled = found, gradient.norm_is_scaled
        if norm == math.inf and not bad and gradient.unscaled_norm is None:
            norm, is_scaled = measure_huge(gradient), not gradient.unscaled
        if not math.isfinite(norm):
            bad[gradient.name] = norm
        elif gradient.counts:
            counted[gradient] = norm / scale if is_scaled else norm

    # The backward pass begins with the last parameter.
    names = list(reversed(bad))[:MOST_NAMES]
    vote["nonfinite_after_reduction"] = names
    vote["holding_nan"] = [name for name in names if math.isnan(bad[name])]
    vote["squared_norm"] = _real(_squared_total(list(counted.values())))
    vote["client"]["largest"] = [
        {"tensor": gradient.name, "squared_norm": _real(norm * norm)}
        for gradient, norm in heapq.nlargest(MOST_SHARES, counted.items(), key=lambda one: one[1])
    ]
    return counted


def _on_host(values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def clip_coefficient(reply: Message, limit: float) -> float:
    """Returns the decision's coefficient, but for sharded gradients with PyTorch's own last bit.

    PyTorch adds up each tensor's squares over the ranks first. A processor of another kind may
    round the rest differently, which is why this is only for gradients that have no replicas.
    """
    if not (reply["apply"] and reply.get("sums") and 0 < limit < math.inf):
        return float(reply["clip_coefficient"])
    norm = torch.linalg.vector_norm(_on_host([float(one) for one in reply["sums"]]).pow(0.5))
    return min(float(limit / (norm + 1e-6)), 1.0)


def _squared_total(norms: list[float]) -> float:
    """Rounds as PyTorch's clip_grad_norm_ does, so that the clipped gradients have its bits."""
    total = torch.linalg.vector_norm(_on_host(norms))
    squared = float(total * total)
    return squared if math.isfinite(squared) else sum(norm * norm for norm in norms)


def _add_sightings(vote: Message, sightings: Sequence[Sighting], norms: list[float]) -> None:
    pairs = zip(sightings, norms, strict=True)
    bad = [(sighting, math.isnan(norm)) for sighting, norm in pairs if not math.isfinite(norm)]
    if not bad:
        return
    first_pass = bad[0][0].backward_pass
    first = [(one.name, nan) for one, nan in bad if one.backward_pass == first_pass][:MOST_NAMES]
    vote["client"]["bad_pass"] = first_pass
    vote["nonfinite_before_reduction"] = [name for name, _ in first]
    vote["holding_nan"] = [name for name, nan in first if nan]
