"""`lockstep set`, `rollback` and `fork`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.guarded import BATCH, JOB, TEXT, ask, course, drill, saved_steps, weight_bytes
from tests.harness import lockstep

FP16 = ["precision=fp16", "loss_scale={initial: 4096, growth_interval: 9}", "parallel.data=2"]
ENDLESS = "steps=1000000"


def bits(run):
    return course(run), weight_bytes(run)


def test_set_takes_effect_from_the_next_step_and_stands_until_the_file_changes(lab, spawn):
    run = lab.run()
    train = spawn("lockstep", *run.arguments(*FP16, ENDLESS))
    run.wait_for_step(6)
    step = ask(run, "pause")["step"]
    skip = f"data.skip=[[{step + 2}, {step + 4}]]"
    ask(run, "set", "optimizer.lr=1e-3", "loss_scale.current=64", skip, f"steps={step + 3}")
    ask(run, "resume")
    assert train.wait(60) == 0
    rows = run.history()[step - 1 :]
    assert [row["learning_rate"] for row in rows] == [3e-3, 1e-3, 1e-3, 1e-3]
    assert [row["batch"] - step for row in rows] == [0, 1, 5, 6]
    assert rows[1]["loss_scale"] == 64
    assert len(run.events("job_changed")) == 4

    assert run.train(*FP16, f"steps={step + 4}").history()[-1]["learning_rate"] == 1e-3
    rows = run.train(*FP16, f"steps={step + 5}", "optimizer.lr=2e-3").history()
    assert rows[-1]["learning_rate"] == 2e-3
    assert run.train(*FP16, f"steps={step + 6}").history()[-1]["learning_rate"] == 3e-3


def test_set_on_a_run_that_has_ended_is_kept_for_its_next_start(lab):
    run = lab.run().train("steps=8")
    said = lockstep("set", "steps=12", "optimizer.lr=1e-3", "--run-dir", run.folder)
    assert "next start" in said.stderr
    by_file = lab.run("file").train("steps=8").train("steps=12", "optimizer.lr=1e-3")
    assert bits(run.train("steps=8")) == bits(by_file)


def test_what_cannot_be_done_is_refused_by_name_and_changes_nothing(lab):
    run = lab.run().train("steps=8")
    for words, complaint in [
        (["set", "batch.global=24"], "batch.global cannot be set"),
        (["set", "checkpoint.dir=/x"], "checkpoint.dir cannot be set"),
        (["set", "optimizer.lrr=1"], "Did you mean lr?"),
        (["set", "optimizer.lr=1", "guard.window=1"], "guard.window is 1"),
        (["set", "steps=7"], "already done 8"),
        (["set", "data.skip=[5, 6]"], "[[10, 12]]"),
        (["set", "loss_scale.current=8"], "outside fp16"),
        (["rollback", "9"], "from 0 to 8"),
        (["rollback", "x"], "the last step to keep"),
    ]:
        assert complaint in ask(run, *words, expect=2)
    assert ask(run, "status")["changes_waiting"] == 0


def test_the_loss_scale_follows_its_keys_on_a_resume(lab):
    run = lab.run().train("precision=fp16", "loss_scale.initial=4096", "steps=2")
    run.train("precision=fp16", "loss_scale={initial: 512, max: 1024}", "steps=3")
    run.train("precision=fp16", "loss_scale={policy: static, initial: 8}", "steps=4")
    assert [row["loss_scale"] for row in run.history()] == [4096, 4096, 1024, 8]


def test_resume_says_that_the_job_file_has_been_edited(lab, spawn):
    run = lab.run()
    spawn("lockstep", *run.arguments(ENDLESS))
    run.wait_for_step(1)
    ask(run, "pause")
    ask(run, "set", "optimizer.eps=1e-6")
    assert not lockstep("resume", "--run-dir", run.folder).stderr
    ask(run, "pause")
    lab.write_job(JOB | {"optimizer": JOB["optimizer"] | {"lr": 0.001}})
    said = lockstep("resume", "--run-dir", run.folder).stderr
    assert f"{lab.job} has been edited" in said
    assert "has: optimizer.lr changed from 0.003 to 0.001." in said


def test_a_rollback_of_a_live_run_equals_a_run_without_those_batches(lab, spawn):
    run = lab.run()
    train = spawn("lockstep", *run.arguments(*FP16, ENDLESS, "checkpoint.keep=1000"))
    run.wait_for_step(70)
    ask(run, "rollback", 50, "--skip", 3, "--set", "steps=90")
    assert train.wait(60) == 0
    assert saved_steps(run) == [40, 50, 80, 90]
    assert bits(run) == bits(lab.run("calm").train(*FP16, "data.skip=[[51, 53]]", "steps=90"))


@pytest.mark.parametrize("step", [0, 15, 40, 60])
def test_a_rollback_of_a_finished_run_does_too(lab, step):
    run = lab.run().train(*FP16, "steps=60")
    ask(run, "rollback", step, "--skip", 2, "--set", "steps=64")
    calm = lab.run("calm").train(*FP16, f"data.skip=[[{step + 1}, {step + 2}]]", "steps=64")
    assert bits(run.train(*FP16, "steps=60")) == bits(calm)


def test_a_rollback_revives_a_diverged_run(lab):
    settings = ["steps=60", "loss_scale.halt_after=1"]
    run = lab.run().train(*settings, drill("nan", 50), expect=3)
    assert "lockstep rollback" in run.train(*settings, expect=2).result.stderr
    ask(run, "rollback", 45, "--skip", 5)
    calm = lab.run("calm").train(*settings, "data.skip=[[46, 50]]")
    assert bits(run.train(*settings)) == bits(calm)


def test_a_rollback_deletes_no_checkpoint_until_its_own_has_loaded(lab):
    settings = ["steps=60", "checkpoint.every_steps=40"]
    run = lab.run().train(*settings)
    base, last = run.checkpoints()
    (shard,) = base.glob("*.safetensors")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-4] + b"junk")
    ask(run, "rollback", 40, "--set", "steps=40")
    assert "are still in" in run.train(*settings, expect=2).result.stderr
    lockstep("export", last, lab.folder / "saved")

    shard.write_bytes(whole)
    assert saved_steps(run.train(*settings)) == [40]


@pytest.mark.parametrize("shared", [False, True], ids=["own-folder", "shared-folder"])
def test_a_fork_with_the_same_job_gives_its_parents_bits(lab, shared):
    settings = [*FP16, "guard.sigma=1.5", "data.shuffle=true"]
    settings += [f"checkpoint.dir={lab.folder / 'shared'}"] if shared else []
    parent, fork = lab.run().train(*settings), lab.run("fork")
    before = parent.bits()
    lockstep("fork", parent.folder, fork.folder, "--step", "80")
    assert len(fork.history()) == 80
    assert any(row.get("suspicious") for row in before[0][80:])
    assert fork.train(*settings).bits() == before == parent.bits()
    assert "not an empty folder" in lockstep("fork", parent.folder, fork.folder, expect=2).stderr
    assert "no checkpoint that early" in ask(fork, "rollback", 30, expect=2)


def moments(run, role):
    (shard,) = run.checkpoints()[-1].glob("*.safetensors")
    return np.concatenate(
        [piece.ravel() for key, piece in sorted(load_file(shard).items()) if key.startswith(role)]
    )


def test_a_fork_with_another_corpus_batch_and_precision_keeps_the_moments(lab):
    parent, fork = lab.run().train("steps=40"), lab.run("fork")
    lockstep("fork", parent.folder, fork.folder)
    (lab.folder / "other.txt").write_bytes(TEXT[::-1])
    # With so low a limit, the new gradient adds nothing, and the moments only decay.
    changes = [
        "data.train=other.txt",
        "batch.global=5",
        "precision=fp16",
        "optimizer.clip_norm=1e-20",
    ]
    row = fork.train(*changes, "steps=41").history()[-1]
    assert (row["step"], row["batch"], row["applied"], row["loss_scale"]) == (41, 1, True, 65536)
    np.testing.assert_allclose(moments(fork, "m/"), 0.9 * moments(parent, "m/"), 1e-6, 1e-15)
    np.testing.assert_allclose(moments(fork, "v/"), 0.95 * moments(parent, "v/"), 1e-6, 1e-30)
    assert "batch.global" in fork.train(*changes, "batch.global=6", expect=2).result.stderr


def test_a_fork_onto_another_corpus_drops_the_skip_that_was_set_in_its_parent(lab):
    parent, fork = lab.run().train("steps=2"), lab.run("fork")
    ask(parent, "set", "data.skip=[[3, 4]]", "steps=3")
    lockstep("fork", parent.train("steps=2").folder, fork.folder)
    (lab.folder / "other.txt").write_bytes(TEXT[::-1])
    rows = fork.train("data.train=other.txt", "steps=7").history()
    assert [row["batch"] for row in rows] == [1, 2, 5, 1, 2, 3, 4]


def test_a_fork_keeps_its_place_in_the_same_data_and_its_models_shape(lab):
    parent, fork = lab.run().train("steps=40"), lab.run("fork")
    lockstep("fork", parent.folder, fork.folder)
    config = json.loads((lab.folder / "model/config.json").read_text())
    (lab.folder / "deeper").mkdir()
    (lab.folder / "deeper/config.json").write_text(json.dumps(config | {"n_layer": 3}))
    assert "layers changed" in fork.train("model.from=deeper", expect=2).result.stderr
    fork.train("batch.global=24", "steps=41")
    assert ask(fork, "explain", 41)["samples"][0]["first_token"] == 40 * BATCH
    assert ask(fork, "explain", 40)["samples"] == []
