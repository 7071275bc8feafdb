"""Updates that do harm, and how a run ends that has nothing to show."""

import re
import shlex
import statistics
import struct

import pytest
from safetensors.numpy import save_file

from tests.guarded import PROTECT, TEXT, ask, diagnoses, drill, saved_steps
from tests.harness import lockstep


def last_losses(run):
    return statistics.mean(row["loss"] for row in run.history()[-40:])


def follow_advice(run):
    command = re.search(r"`lockstep (rollback .*?)`", ask(run, "status")["detail"])[1]
    lockstep(*shlex.split(command))


@pytest.mark.parametrize("settings", [[], ["precision=fp16", "parallel={data: 2, zero: 1}"]])
def test_a_kick_is_rolled_back(lab, settings):
    settings = [*settings, "steps=220", "data.shuffle=true"]
    run = lab.run().train(PROTECT, drill("kick", 100), *settings)
    assert diagnoses(run) == [(101, "weights", None)]
    assert [(one["step"], one["passed_over"]) for one in run.events("rollback")] == [
        (99, [100, 101])
    ]
    assert last_losses(run) == pytest.approx(
        last_losses(lab.run("calm").train(*settings)), rel=0.02
    )


def test_a_kick_too_mild_for_a_spike_is_rolled_back_too(lab):
    settings = [PROTECT, "data.shuffle=true", "guard.sigma=1e9"]
    run = lab.run().train(*settings, "steps=100")
    run.train(*settings, "optimizer.lr=2e-5", drill("kick", 120))
    assert diagnoses(run) == [(121, "weights", None)]
    assert [one["step"] for one in run.events("rollback")] == [119]


def test_a_change_of_learning_rate_makes_no_update_wild(lab):
    run = lab.run()
    for steps, rate in ((60, 1e-5), (70, 3e-3), (80, 1e-5)):
        run.train(PROTECT, "guard.sigma=1e9", f"steps={steps}", f"optimizer.lr={rate}")
    assert not any(row.get("suspicious") for row in run.history())


def test_a_wild_last_update_gets_a_warning(lab):
    run = lab.run().train(drill("kick", 60), "steps=60")
    assert "Warning: the last update" in run.result.stderr
    follow_advice(run)
    assert "Warning" not in run.train(drill("kick", 60), "steps=60").result.stderr


def test_a_static_scale_that_is_too_high_gets_advice_that_works(lab):
    settings = ["precision=fp16", "loss_scale={policy: static, initial: 16777216}", "steps=40"]
    run = lab.run().train(*settings, expect=3)
    assert "only a rollback" in ask(run, "set", "loss_scale.current=1024", expect=2)
    follow_advice(run)
    assert run.train(*settings).history()[-1]["applied"]


def test_a_learning_rate_that_is_too_high_ends_with_3_and_advice_that_works(lab):
    run = lab.run("a run's folder").train(PROTECT, "steps=100")
    healthy = last_losses(run)
    too_high = [PROTECT, "steps=200", "optimizer.lr=3", "checkpoint={every_steps: 1, keep: 1}"]
    run.train(*too_high, expect=3)
    assert len(run.events("rollback")) == 3
    assert ask(run, "status")["state"] == "diverged"
    assert "unhealthy" not in lockstep("export", run.folder, lab.folder / "model-out").stderr
    assert saved_steps(run)[-1] <= 100

    follow_advice(run)
    assert last_losses(run.train(*too_high)) < healthy


def test_a_learning_rate_that_is_too_high_from_the_start_ends_the_same_way(lab):
    too_high = [PROTECT, "optimizer={lr: 3, min_lr: 0.3, schedule: cosine}"]
    run = lab.run().train(*too_high, expect=3)
    follow_advice(run)
    assert last_losses(run.train(*too_high)) < run.history()[0]["loss"] - 1


def test_a_watched_run_keeps_its_last_healthy_checkpoint_and_says_how_it_ends(lab):
    settings = [drill("kick", 100), "checkpoint={every_steps: 10, keep: 1}"]
    run = lab.run().train(*settings)
    assert "far above its best" in ask(run, "status")["detail"]
    assert saved_steps(run) == [90, 130]
    assert "--step 90" in lockstep("export", run.folder, lab.folder / "last").stderr
    assert not lockstep("export", run.folder, lab.folder / "good", "--step", "90").stderr
    assert "90, 130" in lockstep("export", run.folder, "x", "--step", "80", expect=2).stderr

    follow_advice(run)
    assert "Warning" not in ask(run.train(*settings), "status")["detail"]


@pytest.mark.parametrize("layout", ["{data: 1}", "{tensor: 2, pipeline: 2}"])
def test_a_forward_overflow_names_its_unit_and_a_run_of_them_is_not_done(lab, layout):
    weights = lab.run("seed").train("steps=1").weights()
    weights["transformer.h.1.mlp.c_fc.bias"][:] = 6e4
    weights["transformer.h.1.mlp.c_proj.weight"][:] = 1
    save_file(weights, lab.folder / "model/model.safetensors")
    run = lab.run().train("precision=fp16", "steps=5", f"parallel={layout}", expect=3)
    assert "all 5 steps were skipped" in run.result.stderr
    assert ask(run, "status")["state"] == "diverged"
    first = ask(run, "explain", 1)
    assert [unit["unit"] for unit in first["units"]] == ["embedding", "block 0", "block 1", "head"]
    assert first["first_overflow"] == "block 1"
    assert "units" not in ask(run, "explain", 2)


def test_a_run_whose_last_loss_is_not_finite_is_not_done(lab):
    run = lab.run().train(
        "precision=fp16", "optimizer={lr: 1e6, warmup_steps: 0}", "steps=4", expect=3
    )
    assert run.history()[0]["applied"]
    assert "not finite" in ask(run, "status")["detail"]


def test_a_run_that_only_overflowed_goes_on_with_more_steps(lab):
    settings = ["precision=fp16", "loss_scale.initial=1e9"]
    run = lab.run().train(*settings, "steps=3", expect=3)
    assert "Raise steps" in run.result.stderr
    assert run.train(*settings, "steps=30").history()[-1]["applied"]


@pytest.mark.parametrize("supervised", [[], [0], [199]], ids=["none", "first", "tail"])
def test_a_dataset_with_no_supervised_token_is_refused_at_the_start(lab, supervised):
    (lab.folder / "d.bin").write_bytes(struct.pack("<200H", *TEXT[:200]))
    mask = bytes(token in supervised for token in range(200))
    (lab.folder / "d.mask").write_bytes(b"LOCKMASK" + struct.pack("<Q", 1) + mask)
    for key in ("data.train", "data.validation"):
        said = lab.run().train(f"{key}={lab.folder / 'd.bin'}", expect=2).result.stderr
        assert f"{key} has no supervised token" in said
        assert "d.mask" in said
