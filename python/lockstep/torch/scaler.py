"""A torch.amp.GradScaler whose scale and verdicts are the coordinator's."""

import functools
import math
import os
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from lockstep.relay import Message, Relay
from lockstep.torch import ballot, gradients, meeting, saved_state
from lockstep.torch.ballot import Decision, Losses, Number
from lockstep.torch.catalog import Catalog
from lockstep.torch.gradients import Gradient
from lockstep.torch.origins import Origins


class GradScaler(torch.amp.GradScaler):  # type: ignore[misc]
    """Steps or skips on all ranks together, and keeps the record of why.

    The first six arguments are those of the base class. One that is None has the value of the
    coordinator's job, whose defaults are that class's. docs/pytorch.md describes the others.

    Every rank must make the same calls of step(), clip_grad_norm_() and update(), and either all
    load a state or none does. The scaler meets the coordinator in its first scale().
    """

    # These are the base class's.
    _device: str
    _init_scale: float
    _init_growth_tracker: int
    _scale: torch.Tensor | None
    _growth_tracker: torch.Tensor | None

    # These last for one step. _begin_step() sets them.
    _step: int
    _step_scale: float
    _announced: bool  # The relay knows that the backward pass has begun.
    _decisions: list[Decision]
    _computing_since: float

    # These last for one stay in the run. _forget_connection() sets them.
    _relay: Relay | None
    _catalog: Catalog
    _losses: Losses
    _changes: list[str]  # Of settings, for the next vote.
    _scale_is_chosen: bool  # By the program.
    _written_scale: tuple[torch.Tensor | None, int]  # `_scale` and its version, as this left them.

    def __init__(
        self,
        device: str | None = None,
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        enabled: bool = True,
        *,
        model: torch.nn.Module | None = None,
        clip_norm: float | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        coordinator: str | None = None,
        policy: str | None = None,
        guard: str | Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        metrics_listen: str | None = None,
        trace_origins: bool = True,
    ) -> None:
        if policy == "static" and init_scale is None:
            init_scale = 1.0
        rules = {
            "init_scale": init_scale,
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
        }
        given = {name: value for name, value in rules.items() if value is not None}
        # The base class turns itself off for "cuda" on a machine without a GPU.
        super().__init__("cpu", enabled=enabled, **given)
        self._device = device or self._device
        self._settings = saved_state.settings_of(given, clip_norm, policy, guard, settings)
        self._clip_norm = clip_norm or 0.0
        self._trace_origins = trace_origins
        self.decision: Decision | None = None  # The last one.
        self._restored: Message | None = None
        self._forget_connection()
        self._model: torch.nn.Module | None = None
        self._origins: Origins | None = None
        self._optimizer: torch.optim.Optimizer | None = None  # For the record's learning rate.
        if enabled:
            self._venue = meeting.Venue.choose(coordinator, run_dir, metrics_listen)
            self._saved = saved_state.initial(self._init_scale)
        elif run_dir or coordinator:
            warnings.warn(
                "with enabled=False the scaler takes no votes and keeps no record. For bf16 or "
                'fp32, pass policy="static" instead.',
                stacklevel=2,
            )
        if model is not None:
            self.watch(model)

    def watch(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Gives the scaler its model, if the constructor could not. Call it between steps.

        With `optimizer`, the record has the learning rate of a first step that is clipped before
        the scaler has seen one.
        """
        self._optimizer = optimizer or self._optimizer
        self._stop_tracing()
        self._model = model
        self._origins = Origins(model) if self._enabled and self._trace_origins else None
        if self._relay is not None:
            self._meet_model()

    def report(self, loss: Number, tokens: Number | None = None) -> None:
        """Records a micro-batch's mean loss over so many tokens. Call it before step()."""
        if not self._enabled:
            return
        if self._losses.reported and bool(self._losses.tokens) != (tokens is not None):
            raise ValueError("report() has tokens in only some calls of this step. Give it in all.")
        self._losses.reported.append(ballot.single(loss))
        if tokens is not None:
            self._losses.tokens.append(ballot.single(tokens))

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, torch.Tensor | Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        if not isinstance(outputs, torch.Tensor):
            return map(self.scale, outputs)
        relay = self._relay or self._connect(outputs.device)
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(outputs.device)
            self._use_saved_scale()
        if not self._announced:
            self._announced = True
            self._notice_written_scale()
            relay.send({"computing": self._step})
        scaled = super().scale(outputs)
        if outputs.numel() == 1:
            self._losses.scaled.append(ballot.single(outputs))
        if scaled.requires_grad:
            # A graph that the program keeps must not keep the scaler in the run.
            scaled.register_hook(functools.partial(_on_backward, weakref.ref(self)))
        else:
            _on_backward(weakref.ref(self))  # It is the gradient that a backward pass begins with.
        return scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        state = self._state_of(optimizer, "unscale_")
        if state["stage"] is OptState.UNSCALED:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("unscale_() is being called after step().")
        own = self._catalog.of_optimizer(optimizer)
        self._catalog.refresh(own)
        if self._step_scale != 1:
            gradients.refuse_fp16(own)
        gradients.unscale(own, self._step_scale)
        # The program may clip next, which would hide the norm and spread a NaN to every tensor.
        undecided = [one for one in own if one.decision is None]
        gradients.measure(undecided)
        for one in undecided:
            one.unscaled_norm = one.norm
        state["stage"] = OptState.UNSCALED

    def clip_grad_norm_(
        self,
        parameters: torch.Tensor | Iterable[torch.Tensor],
        max_norm: float,
        norm_type: float = 2.0,
    ) -> torch.Tensor:
        """Votes, unscales and clips, and returns the norm over all ranks. step() must follow."""
        if not self._enabled:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        if norm_type != 2:
            raise ValueError(f"norm_type is {norm_type}, but the ranks vote on the 2-norm. Use 2.")
        if not max_norm > 0:
            raise ValueError(f"max_norm is {max_norm}. Use more than 0, or inf to only measure.")
        self._check_scale_growth_tracker("clip_grad_norm_")
        listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        chosen = list(dict.fromkeys(self._catalog.find(listed)))
        self._catalog.refresh(chosen)
        decision = self._vote(chosen, chosen, max_norm)
        if decision.applied:
            self._clip(chosen)
        return torch.tensor(decision.grad_norm, device="cpu")

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Votes, and then unscales, clips and steps. On a skip it does not call the optimizer."""
        if not self._enabled:
            if self._clip_norm > 0:
                own = [one for group in optimizer.param_groups for one in group["params"]]
                everything = own if self._model is None else self._model.parameters()
                torch.nn.utils.clip_grad_norm_(everything, self._clip_norm)
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        state = self._state_of(optimizer, "step")
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")

        own = self._catalog.of_optimizer(optimizer)
        self._catalog.refresh(own)
        if any(one.decision is None for one in own):
            self._vote(self._catalog.scope_of(own), own)
        decisions = [one.decision for one in own]
        self.decision = next((one for one in decisions if not one.applied), decisions[0])
        for one in own:
            one.stepped = True
        state["stage"] = OptState.STEPPED
        found = torch.tensor(float(not self.decision.applied), device="cpu")
        state["found_inf_per_device"] = {found.device: found}
        if not self.decision.applied:
            return None
        self._clip(own)
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Number | None = None) -> None:
        if not self._enabled:
            return
        self._check_scale_growth_tracker("update")
        # A program that has unscaled and then not stepped still expects the scale to follow.
        if not self._decisions and (undecided := self._catalog.undecided()):
            self._vote(undecided, undecided)
        if not self._decisions and new_scale is None:
            raise AssertionError("No inf checks were recorded prior to update.")
        if self._losses.reported:
            warnings.warn("report() came after step(), and so too late.", stacklevel=2)
        self.decision = next((one for one in self._decisions if not one.applied), self.decision)
        self._scale_is_chosen = False
        if new_scale is not None:
            self._choose_scale(new_scale)
        self._catalog.end_step()
        self._losses = Losses()
        self._begin_step()

    def get_scale(self) -> float:
        if self._relay is not None and not self._announced:
            self._notice_written_scale()
        return float(self._init_scale) if self._enabled else 1.0

    def _get_growth_tracker(self) -> int:
        return int(self._init_growth_tracker) if self._enabled else 0

    def set_growth_factor(self, new_factor: float) -> None:
        super().set_growth_factor(new_factor)
        self._changes.append(f"loss_scale.growth_factor={new_factor}")

    def set_backoff_factor(self, new_factor: float) -> None:
        super().set_backoff_factor(new_factor)
        self._changes.append(f"loss_scale.backoff_factor={new_factor}")

    def set_growth_interval(self, new_interval: int) -> None:
        super().set_growth_interval(new_interval)
        self._changes.append(f"loss_scale.growth_interval={new_interval}")

    def state_dict(self) -> dict[str, Any]:
        """Returns the state after the last decided step. It waits for nothing and nobody."""
        if not self._enabled:
            return {}
        return {**super().state_dict(), **saved_state.to_state_dict(self._saved)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next step takes the record back to the state's step, if the state has one."""
        if not self._enabled:
            return
        restored = saved_state.from_state_dict(state_dict)
        self.close()
        super().load_state_dict(state_dict)
        self._restored, self._saved = restored, dict(restored)

    def close(self) -> None:
        """Leaves the run, as the end of the process does. Another step would join it again."""
        if self._relay is not None:
            self._relay.close()
            self._restored = dict(self._saved)
            self._init_scale = self._saved["scale"]
            self._init_growth_tracker = self._saved["growth_tracker"]
            self._scale = self._growth_tracker = None
            self._per_optimizer_states.clear()
            self._forget_connection()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self._relay is not None:
            state["_restored"] = dict(self._saved)
        return state | {"_relay": None, "_catalog": None, "_origins": None, "_optimizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        changes = self._changes
        self._forget_connection()
        self._changes = changes

    def _forget_connection(self) -> None:
        self._relay = None
        self._catalog = Catalog(None, rank=0)
        self._losses = Losses()
        self._changes = []
        self._scale_is_chosen = False
        self._written_scale = None, 0

    def _connect(self, device: torch.device) -> Relay:
        rank, world_size = meeting.rank_and_world_size()
        relay = meeting.open_relay(self._venue, device)
        start = {"rank": rank, "world_size": world_size, "pid": os.getpid()}
        relay.send({"start": start | {"settings": self._settings, "restored": self._restored}})
        self._take_course(relay.receive("course"))
        self._relay = relay
        self._meet_model()
        self._begin_step()
        return relay

    def _meet_model(self) -> None:
        rank, world_size = meeting.rank_and_world_size()
        self._catalog = Catalog(self._model, rank)
        if not self._trace_origins or world_size == 1:
            self._stop_tracing()
            return
        self._origins = self._origins or Origins(self._model)
        self._origins.start()

    def _stop_tracing(self) -> None:
        if self._origins is not None:
            self._origins.stop()
        self._origins = None

    def _take_course(self, course: Message) -> None:
        self._saved = course["scaler"]
        self._clip_norm = course["clip_norm"]
        if not self._changes:
            self._growth_factor = float(self._saved["growth_factor"])
            self._backoff_factor = float(self._saved["backoff_factor"])
            self._growth_interval = int(self._saved["growth_interval"])

    def _begin_step(self) -> None:
        self._step = self._saved["step"] + 1
        self._use_saved_scale()
        self._per_optimizer_states.clear()
        self._announced = False
        self._decisions = []
        self._computing_since = time.monotonic()

    def _use_saved_scale(self) -> None:
        self._step_scale = float(self._saved["scale"])
        # The base class makes its tensors from these two, which also spare the getters a wait.
        self._init_scale = self._step_scale
        self._init_growth_tracker = self._saved["growth_tracker"]
        if self._scale is not None and self._growth_tracker is not None:
            self._scale.fill_(self._step_scale)
            self._growth_tracker.fill_(self._init_growth_tracker)
            self._written_scale = self._scale, self._scale._version

    def _choose_scale(self, scale: Number) -> None:
        chosen = float(torch.tensor(float(scale), dtype=torch.float32, device="cpu"))
        self._saved |= {"scale": chosen, "growth_tracker": self._init_growth_tracker}
        self._scale_is_chosen = True

    def _notice_written_scale(self) -> None:
        """Programs put a floor under the scale by writing to the base class's private tensor."""
        if self._scale is None:
            return
        tensor, version = self._written_scale
        if self._scale._version != version or self._scale is not tensor:
            self._choose_scale(self._scale)
            self._use_saved_scale()

    def _state_of(self, optimizer: torch.optim.Optimizer, caller: str) -> dict[str, Any]:
        self._check_scale_growth_tracker(caller)
        if not self._per_optimizer_states:
            self._optimizer = optimizer
        state: dict[str, Any] = self._per_optimizer_states[id(optimizer)]
        return state

    def _vote(
        self, scope: Sequence[Gradient], own: Sequence[Gradient], max_norm: float | None = None
    ) -> Decision:
        assert self._relay is not None
        if self._step_scale != 1:
            gradients.refuse_fp16(scope)
        # Only by a power of two do a norm and a gradient unscale to the same bits in either order,
        # and under a small scale the squares would underflow.
        if math.frexp(self._step_scale)[0] != 0.5 or self._step_scale < 1:
            gradients.unscale(own, self._step_scale)
        # The program may have changed the gradients since unscale_(), and clipping must see that.
        clips = max_norm is not None or self._clip_norm > 0
        gradients.measure(one for one in scope if clips or one.norm is None)

        rate = math.nan
        if self._optimizer is not None:
            rate = self._optimizer.param_groups[0].get("lr") or 0.0
        sightings = []
        if self._origins is not None:
            sightings = self._origins.take()
            self._origins.follow((one.name, one.parameter) for one in scope)
        vote = ballot.fill_in(scope, self._step_scale, sightings, self._losses, ballot.single(rate))
        vote |= {"step": self._step, "compute_seconds": time.monotonic() - self._computing_since}
        vote["client"]["settings"], self._changes = self._changes, []
        if max_norm is not None:
            vote["client"]["clip_norm"] = float(max_norm) if math.isfinite(max_norm) else 0
        if self._scale_is_chosen:
            vote["client"]["growth_tracker"] = self._init_growth_tracker
        self._relay.send({"vote": vote})
        reply = self._relay.receive("decision")

        self._take_course(reply["course"])
        self._losses = Losses()
        self.decision = Decision.of(reply)
        self._decisions.append(self.decision)
        coefficient = ballot.clip_coefficient(reply, max_norm or self._clip_norm)
        for one in scope:
            one.decision, one.coefficient = self.decision, coefficient
        return self.decision

    def _clip(self, chosen: Sequence[Gradient]) -> None:
        by_coefficient: dict[float, list[Gradient]] = defaultdict(list)
        for one in chosen:
            by_coefficient[one.coefficient].append(one)
            one.coefficient = 1.0
        for coefficient, group in by_coefficient.items():
            gradients.unscale(group, self._step_scale, coefficient)


def _on_backward(reference: "weakref.ref[GradScaler]", _: torch.Tensor | None = None) -> None:
    if (scaler := reference()) is not None:
        scaler._catalog.on_backward()
        if scaler._origins is not None:
            scaler._origins.begin_pass()
