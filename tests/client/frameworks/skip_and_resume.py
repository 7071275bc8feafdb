"""A run with two skips and a resume must end as a stock run that never saw those two batches.

Under torchrun: python -m tests.client.frameworks.skip_and_resume FRAMEWORK FOLDER
"""

import dataclasses
import importlib
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.client.frameworks.training import FIRST_SCALE, MAX_NORM, Training, world_size
from tests.harness import Run

PRECISIONS = ["fp16", "bf16", "fp32"]


def trainer_of(framework):
    return importlib.import_module(f"tests.client.frameworks.by_{framework}").train


def assert_same_weights(outcome, reference):
    torch.testing.assert_close(outcome.weights, reference.weights, rtol=0, atol=1e-6)


def check(framework, folder, precision, layout):
    train = trainer_of(framework)
    stock = Training(folder / "stock", precision, layout, steps=(1, 3, 4, 6, 7), halvings=(1, 3))
    reference = train(stock)
    hooked = Training(folder, precision, layout, steps=(1, 2, 3, 4, 5), overflows=(2, 5), hook={})
    first = train(dataclasses.replace(hooked, save_after=3))
    second = train(
        dataclasses.replace(hooked, steps=(1, 2, 3, 4, 5, 6, 7), resume_from=first.checkpoint)
    )

    assert_same_weights(second, reference)
    assert first.rates == reference.rates[:3]
    assert second.rates == reference.rates[2:]
    assert min(reference.norms) > MAX_NORM
    told = first.norms[:3] + second.norms[-4:]
    assert [norm for norm in told if math.isfinite(norm)] == pytest.approx(reference.norms, 1e-5)
    if not dist.is_initialized() or dist.get_rank() == 0:
        check_record(Run(folder / "run").history(), reference, precision)


def check_record(rows, reference, precision):
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6, 7]
    applied = [row for row in rows if row["applied"]]
    assert [row["step"] for row in applied] == [1, 3, 4, 6, 7]
    assert [row["grad_norm"] for row in applied] == pytest.approx(reference.norms, 1e-5)
    assert [row["loss"] for row in applied] == pytest.approx(reference.losses, 1e-5)
    assert [row["learning_rate"] for row in applied] == pytest.approx(reference.rates, 1e-6)
    scales = [FIRST_SCALE / divisor for divisor in (1, 1, 2, 2, 2, 4, 4)]
    assert [row["loss_scale"] for row in rows] == (scales if precision == "fp16" else [1] * 7)
    for row in (rows[1], rows[4]):
        origins = [(one["rank"], one["tensor"].removeprefix("net.")) for one in row["origins"]]
        assert origins == [(world_size() - 1, "shift")]


if __name__ == "__main__":
    for each_layout in ("ddp", "fsdp2"):
        for each_precision in PRECISIONS:
            print(f"checking {each_layout} in {each_precision}", flush=True)
            place = Path(sys.argv[2], f"{each_layout}-{each_precision}")
            check(sys.argv[1], place, each_precision, each_layout)
    dist.destroy_process_group()
