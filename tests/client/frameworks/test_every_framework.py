"""What all three hooks promise."""

import dataclasses

import pytest
import torch

from tests.client.frameworks import skip_and_resume
from tests.client.frameworks.launching import ROOT, python
from tests.client.frameworks.skip_and_resume import PRECISIONS, assert_same_weights, trainer_of
from tests.client.frameworks.training import FIRST_SCALE, Training
from tests.harness import Run

every_framework = pytest.mark.parametrize("framework", ["accelerate", "trainer", "lightning"])


@every_framework
@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_process_skips_and_resumes(tmp_path, framework, precision):
    skip_and_resume.check(framework, tmp_path, precision, "alone")


@every_framework
def test_two_ranks_skip_and_resume_under_ddp_and_fsdp2(tmp_path, framework):
    python("-m", skip_and_resume.__name__, framework, tmp_path, ranks=2)
    assert len(list(tmp_path.glob("*/run"))) == 6


@every_framework
def test_protect_skips_a_garbage_batch_and_the_scheduler_waits(tmp_path, framework):
    train, clean = trainer_of(framework), tuple(range(1, 10))
    reference = train(Training(tmp_path, steps=(*clean, 11)))
    guard = {"guard": {"action": "protect", "window": 16}}
    outcome = train(Training(tmp_path, steps=(*clean, 10, 11), garbage=(10,), hook=guard))

    rows = Run(tmp_path / "run").history()
    assert [(row["step"], row["reason"]) for row in rows if not row["applied"]] == [(10, "spike")]
    assert outcome.rates == reference.rates
    assert_same_weights(outcome, reference)


@every_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_checkpoint_made_without_the_hook_loads(tmp_path, framework, precision):
    train = trainer_of(framework)
    stock = Training(tmp_path / "stock", precision, halvings=(1,), save_after=2)
    reference = train(stock)
    hooked = Training(tmp_path, precision, hook={}, resume_from=reference.checkpoint)

    assert_same_weights(train(hooked), reference)
    scale = FIRST_SCALE / 2 if precision == "fp16" else 1
    assert [row["loss_scale"] for row in Run(tmp_path / "run").history()] == [scale, scale]


@every_framework
def test_a_checkpoint_made_in_fp16_goes_on_in_bf16(tmp_path, framework):
    train = trainer_of(framework)
    saved = train(Training(tmp_path / "stock", "fp16", save_after=2)).checkpoint
    hooked = Training(tmp_path, "bf16", hook={}, resume_from=saved)
    outcome = train(hooked)
    if saved.is_dir():
        (saved / "scaler.pt").unlink()  # A stock Trainer in bf16 fails on it.
    reference = train(dataclasses.replace(hooked, hook=None))
    torch.testing.assert_close(outcome.norms, reference.norms)
    assert_same_weights(outcome, reference)


@every_framework
def test_the_frameworks_clipping_takes_one_pass_for_the_norm(tmp_path, framework, monkeypatch):
    passes, norm = [], torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda *a, **k: passes.append(1) or norm(*a, **k))
    trainer_of(framework)(Training(tmp_path, "fp16", steps=(1, 2, 3), hook={}))
    assert len(passes) == 3


@every_framework
def test_a_disabled_scaler_is_refused(tmp_path, framework):
    with pytest.raises(ValueError, match="Leave the hook out"):
        trainer_of(framework)(Training(tmp_path, hook={"enabled": False}))


@every_framework
def test_the_example_skips_and_goes_on_from_its_checkpoint(tmp_path, framework):
    example = ROOT / f"examples/pytorch/with_{framework}.py"
    python(example, "--run-dir", tmp_path, "--steps", "20")
    first = Run(tmp_path).history()
    python(example, "--run-dir", tmp_path, "--steps", "40")
    rows = Run(tmp_path).history()

    assert [row["step"] for row in rows] == list(range(1, 41))
    assert rows[:20] == first
    assert rows[0]["reason"] == "gradient_overflow"
    assert rows[20]["loss_scale"] <= rows[19]["loss_scale"]
    assert rows[20]["loss"] < rows[0]["loss"] - 1


def test_the_scaler_imports_no_framework():
    frameworks = {"accelerate", "transformers", "lightning", "pytorch_lightning"}
    code = f"import sys, lockstep.torch; print({frameworks} & set(sys.modules))"
    assert python("-c", code) == "set()\n"
