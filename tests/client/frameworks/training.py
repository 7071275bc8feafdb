"""One small training, which each framework runs with and without its hook."""

import dataclasses
import math
import os
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

MICRO_BATCHES = 2
FIRST_SCALE = 1024.0
MAX_NORM = 0.1


def world_size():
    return int(os.environ.get("WORLD_SIZE", "1"))


@dataclasses.dataclass
class Training:
    folder: Path
    precision: str = "bf16"  # Or fp16, or fp32.
    layout: str = "alone"  # Or ddp, or fsdp2.
    steps: tuple = (1, 2, 3, 4)  # The number of each step's data.
    overflows: tuple = ()  # In these, the last rank's `shift` gets an infinite gradient.
    garbage: tuple = ()  # In these, the loss is a hundred times as high.
    hook: dict | None = None  # The hook's options, or None for the framework alone.
    halvings: tuple = ()  # Without the hook, the fp16 scale halves after so many steps.
    max_norm: float = MAX_NORM
    save_after: int | None = None
    resume_from: Path | None = None

    def options(self):
        scale = {"init_scale": FIRST_SCALE} if self.precision == "fp16" else {}
        return {"run_dir": self.folder / "run"} | scale | self.hook

    def stock_scaler(self):
        return HalvingScaler(self.halvings)

    def rows(self):
        """Each is a whole micro-batch. The frameworks deal them out to the ranks in turn."""
        rows = []
        for step in self.steps:
            random = torch.Generator().manual_seed(step)
            for index in range(MICRO_BATCHES * world_size()):
                overflows = step in self.overflows and index == world_size() - 1
                rows.append(
                    {
                        "tokens": torch.randint(16, (33,), generator=random),
                        "overflows": torch.tensor(overflows),
                        "weight": torch.tensor(100 if step in self.garbage else 1),
                    }
                )
        return rows


class HalvingScaler(torch.amp.GradScaler):
    """The stock scaler, with the scales of a run that had overflows between these steps."""

    def __init__(self, halvings):
        super().__init__("cpu", init_scale=FIRST_SCALE)
        self.halvings, self.updates = halvings, 0

    def update(self):
        super().update()
        self.updates += 1
        if self.updates in self.halvings:
            super().update(self.get_scale() / 2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shift = torch.nn.Parameter(torch.zeros(16))
        self.embedding = torch.nn.Embedding(16, 8)
        self.hidden = torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 16)

    def forward(self, tokens, overflows, weight):
        shift = self.shift.clone()
        if overflows:
            shift.register_hook(lambda gradient: torch.full_like(gradient, math.inf))
        logits = self.head(self.hidden(self.embedding(tokens[0, :-1])).tanh()) + shift
        return {
            "loss": torch.nn.functional.cross_entropy(logits.float(), tokens[0, 1:]) * weight[0]
        }


@dataclasses.dataclass
class Outcome:
    """`norms` and `losses` are as the framework tells them, for each step."""

    weights: dict = dataclasses.field(default_factory=dict)
    rates: list = dataclasses.field(default_factory=list)  # At each call of the optimizer.
    norms: list = dataclasses.field(default_factory=list)
    losses: list = dataclasses.field(default_factory=list)
    checkpoint: Path | None = None

    def optimizer_for(self, model, fused=True):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=fused)
        optimizer.register_step_pre_hook(self._note_rate)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    def keep_weights(self, model):
        for name, parameter in model.named_parameters():
            self.weights[name.removeprefix("module.")] = whole(parameter.detach())

    def _note_rate(self, optimizer, *_):
        # Loading a sharded checkpoint steps at a rate of 0, to make the optimizer's state.
        if rate := optimizer.param_groups[0]["lr"]:
            self.rates.append(rate)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
