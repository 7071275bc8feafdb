"""The parameters that a scaler has met, and which of them each vote is on."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from lockstep.torch.gradients import Gradient, plain_name


class Catalog:
    """Nothing here depends on which gradients exist, so every rank comes to the same answers."""

    def __init__(self, model: torch.nn.Module | None, rank: int) -> None:
        self._model = model
        self._rank = rank
        self._by_id: dict[int, Gradient] = {}
        self._of_model: list[Gradient] = []
        self._voted_since_backward = False

    def find(self, parameters: Iterable[torch.Tensor], names: Sequence[str] = ()) -> list[Gradient]:
        """`names` are for parameters that the model does not have."""
        found = []
        for index, parameter in enumerate(parameters):
            if id(parameter) not in self._by_id:
                self._read_model()
            name = names[index] if names else f"parameter {len(self._by_id)}"
            found.append(self._by_id.get(id(parameter)) or self._add(parameter, name))
        return found

    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> list[Gradient]:
        groups = optimizer.param_groups
        return [one for g in groups for one in self.find(g["params"], g.get("param_names", ()))]

    def scope_of(self, own: Sequence[Gradient]) -> list[Gradient]:
        """Returns the undecided gradients that share a verdict with an optimizer's own.

        Those are all the model's, so that its optimizers step together under one norm. The order
        is the model's, in which PyTorch's own clipping adds up the norms.
        """
        members = set(own)
        together = [
            one for one in self._of_model if one in members or not (one.apart or one.stepped)
        ]
        return [one for one in dict.fromkeys([*together, *own]) if one.decision is None]

    def on_vote(self, own: Sequence[Gradient]) -> None:
        # These could have shared the vote before, and will in the next step.
        if self._voted_since_backward:
            for one in own:
                one.apart = False
        self._voted_since_backward = True

    def on_backward(self) -> None:
        """More gradients are coming, so what was found of those that are still scaled is void."""
        if not self._voted_since_backward and not any(g.norm is not None for g in self._of_model):
            return
        self._voted_since_backward = False
        for one in self._by_id.values():
            if not one.unscaled and not one.stepped:
                one.apart |= one.decision is not None
                one.reset()

    def undecided(self) -> list[Gradient]:
        return [one for one in self._by_id.values() if one.unscaled and one.decision is None]

    def end_step(self) -> None:
        self._voted_since_backward = False
        any_stepped = any(one.stepped for one in self._by_id.values())
        strays = []
        for one in self._by_id.values():
            if any_stepped and one.decision is not None and not (one.stepped or one.unscaled):
                one.apart = True
                strays += [one.name] if one.norm is not None else []
            one.reset()
        if strays:
            warnings.warn(
                f"{strays[0]} has a gradient, but no optimizer has stepped it. It has counted in "
                "this step's norm, and will not in later ones. If it is frozen, call "
                "requires_grad_(False) on it.",
                stacklevel=3,
            )

    def _read_model(self) -> None:
        if self._model is not None:
            self._of_model = [
                self._by_id.get(id(parameter)) or self._add(parameter, name)
                for name, parameter in self._model.named_parameters()
            ]

    def _add(self, parameter: torch.Tensor, name: str) -> Gradient:
        gradient = self._by_id[id(parameter)] = Gradient(parameter, plain_name(name), self._rank)
        return gradient
