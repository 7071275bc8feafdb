"""Translates between PyTorch's names for a scaler's settings and state, and the coordinator's."""

import math
from collections.abc import Mapping
from typing import Any

from lockstep.relay import Message

# The keys of a state_dict(), each with its field in the protocol and its type.
STOCK_KEYS = {
    "scale": ("scale", float),
    "growth_factor": ("growth_factor", float),
    "backoff_factor": ("backoff_factor", float),
    "growth_interval": ("growth_interval", int),
    "_growth_tracker": ("growth_tracker", int),
}
OWN_KEYS = {"run_id": str, "step": int, "applied_steps": int, "hysteresis": int}
NEW_RUN = "new"  # In place of a run's id, it stands for the start of any run.


def settings_of(
    rules: Mapping[str, float],
    clip_norm: float | None,
    policy: str | None,
    guard: str | Mapping[str, Any] | None,
    others: Mapping[str, Any] | None,
) -> list[str]:
    """Returns the constructor's arguments as keys of the job, each as KEY=VALUE."""
    values: dict[str, Any] = {
        f"loss_scale.{'initial' if name == 'init_scale' else name}": value
        for name, value in rules.items()
    }
    values["loss_scale.policy"] = policy
    values["optimizer.clip_norm"] = 0 if clip_norm == math.inf else clip_norm
    section = guard if isinstance(guard, Mapping) else {"action": guard}
    values |= {f"guard.{key}": value for key, value in section.items()}
    values |= others or {}
    return [f"{key}={value}" for key, value in sorted(values.items()) if value is not None]


def initial(scale: float) -> Message:
    """The state of a scaler that has met no coordinator, and loaded nothing."""
    nothing_done = {key: kind() for key, kind in OWN_KEYS.items()}
    return nothing_done | {"run_id": NEW_RUN, "scale": scale, "growth_tracker": 0}


def to_state_dict(saved: Message) -> dict[str, Any]:
    own = {key: kind(saved[key]) for key, kind in OWN_KEYS.items()}
    return own | {"scale": float(saved["scale"]), "_growth_tracker": int(saved["growth_tracker"])}


def from_state_dict(state: Mapping[str, Any]) -> Message:
    """Takes the state of the stock scaler too, which has none of OWN_KEYS."""
    if not state:
        raise RuntimeError(
            "The source state dict is empty, possibly because it was saved from a disabled "
            "instance of GradScaler."
        )
    if missing := [key for key in STOCK_KEYS if key not in state]:
        raise ValueError(
            f"the state has no {missing[0]!r}. Load what a scaler's state_dict() gave."
        )
    saved = {field: kind(state[key]) for key, (field, kind) in STOCK_KEYS.items()}
    if not 0 < saved["scale"] < math.inf:
        raise ValueError(f"the state's scale is {saved['scale']}. Set it to, say, 65536.")
    return saved | {key: kind(state.get(key, kind())) for key, kind in OWN_KEYS.items()}
