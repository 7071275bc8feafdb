"""The parameters that a scaler has met, and which of them each vote is on."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from lockstep.torch.gradients import Gradient, plain_name


class Catalog:
    """A vote's scope does not depend on which gradients exist, so it is the same on every rank."""

    def __init__(self, model: torch.nn.Module | None, rank: int) -> None:
        self._model = model
        self._rank = rank
        self._by_id: dict[int, Gradient] = {}
        self._of_model: list[Gradient] = []
        self._parties = 0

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

        At first those are all that the model trains, so that its optimizers step together under
        one norm. The order is the model's, in which PyTorch's own clipping adds up the norms.
        """
        members = set(own)
        parties = {one.party for one in own}
        together = [
            one
            for one in self._of_model
            if one in members or (one.party in parties and one.parameter.requires_grad)
        ]
        return [one for one in dict.fromkeys([*together, *own]) if one.decision is None]

    def refresh(self, own: Sequence[Gradient]) -> None:
        """Forgets what was found and done before these gradients were last computed."""
        if any(g.decision and g.norm is None and g.local() is not None for g in own):
            self.on_backward()
        # Two optimizers may share a parameter, each with a backward pass of its own.
        for one in own:
            if one.backward_since_step:
                one.reset()

    def on_backward(self) -> None:
        """More gradients are coming. Only those that are unscaled and await their step stay."""
        self._part_from_unstepped()
        for one in self._by_id.values():
            if one.stepped:
                one.backward_since_step = True
            elif one.decision is not None:
                gone = one.norm is None or one.parameter.grad is None
                if gone or not one.unscaled:
                    one.reset()

    def undecided(self) -> list[Gradient]:
        return [one for one in self._by_id.values() if one.unscaled and one.decision is None]

    def end_step(self) -> None:
        self._part_from_unstepped()
        for one in self._by_id.values():
            one.reset()

    def _part_from_unstepped(self) -> None:
        """Optimizers that have once stepped without the rest of their vote go on without it."""
        decided = [one for one in self._of_model if one.decision is not None]
        left = [one for one in decided if not one.stepped and not one.unscaled]
        parties = {one.party for one in left}
        stepped = [one for one in decided if one.stepped and one.party in parties]
        if not stepped:
            return
        self._parties += 1
        for one in stepped:
            one.party = self._parties
        if counted := [one.name for one in left if one.norm is not None]:
            warnings.warn(
                f"{counted[0]} has a gradient, but no optimizer has stepped it with the others. It "
                "has counted in their norm this once, and from now on does not share their vote.",
                stacklevel=2,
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
