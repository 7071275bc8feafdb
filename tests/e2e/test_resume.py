"""Going on in a used run folder: with a changed job, after damage, and on a full disk."""

import resource
import shutil

import pytest

from tests.harness import REFERENCE, Run, assert_matches_case, children_of, lockstep, wait_until

EVERY_FIVE = "checkpoint.every_steps=5"
SHARD = "rank-00001.safetensors"


def cut(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-100])
    return f"{SHARD}: is damaged: it has"


def flip(folder, name=SHARD):
    contents = bytearray((folder / name).read_bytes())
    contents[len(contents) // 2] ^= 1
    (folder / name).write_bytes(contents)
    return f"{name}: is damaged"


def flip_the_manifest(folder):
    return flip(folder, "manifest.json")


def lose_the_manifest(folder):
    (folder / "manifest.json").unlink()
    return "manifest.json: cannot be read"


def lose_the_record(run):
    for file in run.folder.glob("record.sqlite*"):
        file.unlink()


@pytest.mark.parametrize("damage", [cut, flip, flip_the_manifest, lose_the_manifest])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, damage):
    bits = run.train(EVERY_FIVE, "parallel.tensor=2").bits()
    cause = damage(run.checkpoints()[-1])
    assert run.train(EVERY_FIVE, "parallel.tensor=2").bits() == bits
    assert cause in run.result.stderr
    assert [event["step"] for event in run.events("checkpoint_damaged")] == [14]
    assert run.recoveries() == [("resume", 4)]


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(run):
    rows = run.train(EVERY_FIVE, "parallel.tensor=2").history()
    folders = run.checkpoints()
    for folder in folders:
        flip(folder)
    assert "every checkpoint is damaged" in run.train("steps=20", expect=2).result.stderr
    assert (run.history(), run.checkpoints()) == (rows, folders)


def test_without_its_record_a_run_goes_on_only_when_told_to_adopt(run, tmp_path):
    job = [EVERY_FIVE, "precision=fp16", "loss_scale={initial: 1024, growth_interval: 3}"]
    rows, weights = run.train(*job).bits()
    shutil.rmtree(run.checkpoints()[-1])
    lose_the_record(run)
    assert "--adopt-checkpoint" in run.train(*job, expect=2).result.stderr
    lockstep(*run.arguments(*job), "--adopt-checkpoint")
    assert run.bits() == (rows[10:], weights)


def test_a_copy_or_an_old_record_never_prunes_checkpoints_that_are_not_its_own(run, tmp_path):
    shared = f"checkpoint.dir={tmp_path}/shared"
    copy = Run(shutil.copytree(run.train(shared).folder, tmp_path / "copy"))
    assert "is a copy of" in copy.train(shared, "steps=16", expect=2).result.stderr
    shutil.rmtree(run.train(shared, "steps=16").folder)
    assert "is older than the checkpoint" in copy.train(shared, "steps=18", expect=2).result.stderr


def test_a_changed_corpus_is_refused_by_name(tmp_path, case):
    run = Run(tmp_path / "run", case / "job.json")
    rows = run.train().history()
    corpus = tmp_path / "words.txt"
    corpus.write_bytes(corpus.read_bytes().swapcase())
    assert f"{corpus}: is not the file" in run.train("steps=20", expect=2).result.stderr
    assert run.history() == rows


@pytest.mark.parametrize("layout", ["{}", "{data: 4}"])
def test_a_checkpoint_resumes_under_another_layout(run, layout):
    run.train(EVERY_FIVE, "parallel={tensor: 2, data: 2}")
    for folder in run.checkpoints()[1:]:
        shutil.rmtree(folder)
    run.train(EVERY_FIVE, f"parallel={layout}")
    assert "from the checkpoint of step 5" in run.result.stderr
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


def test_a_changed_key_is_applied_or_refused_and_a_finished_run_stays_so(run, tmp_path):
    rows = run.train("optimizer.schedule=constant").history()
    assert "done: 14 steps" in run.train("optimizer.schedule=constant").result.stderr
    assert "seed changed from 0 to 1" in run.train("seed=1", expect=2).result.stderr
    assert run.history() == rows

    twin = Run(shutil.copytree(run.folder, tmp_path / "twin"))
    more = ["optimizer.schedule=constant", "steps=16"]
    run.train(*more, "optimizer.betas=[0.5, 0.95]")
    assert "optimizer.betas changed from [0.9, 0.95] to [0.5, 0.95]" in run.result.stderr
    losses = [[row["loss"] for row in one.history()] for one in (run, twin.train(*more))]
    assert losses[0][:15] == losses[1][:15]
    assert losses[0][15] != losses[1][15]
    assert run.recoveries() == [("job_changed", 0)]


def test_a_diverged_run_stays_diverged(run):
    job = ["loss_scale.halt_after=1"]
    rows = run.train(*job, expect=3).history()
    assert "diverged at step" in run.train(*job, expect=3).result.stderr
    assert run.history() == rows


def limit_files(pids, size):
    """To a writer, a file size limit is a full disk by another name."""
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_fails_checkpoints_and_pauses_the_record_but_kills_no_one(run, spawn):
    train = spawn(
        "lockstep",
        *run.arguments(
            "steps=1000000", "checkpoint={every_steps: 50, keep: 1}", "faults.heartbeat_timeout=1s"
        ),
    )
    run.wait_for_step(1)
    wait_until(lambda: run.events("checkpoint"))
    coordinator, worker = children_of(train)

    limit_files([worker], 1000)
    assert "File too large" in wait_until(lambda: run.events("checkpoint_failed"))[0]["message"]
    run.wait_for_step(len(run.history()) + 5)
    assert run.weights()

    limit_files([coordinator], 1000)
    wait_until(lambda: run.metrics()["record_blocked"])
    step = run.metrics()["step"]
    with pytest.raises(AssertionError, match="timed out"):
        wait_until(lambda: run.metrics()["step"] != step, seconds=2)

    committed = len(run.events("checkpoint"))
    limit_files([coordinator, worker], resource.RLIM_INFINITY)
    wait_until(lambda: len(run.events("checkpoint")) > committed)
    assert (list(children_of(train)), run.recoveries()) == ([coordinator, worker], [])
    train.terminate()
    assert "paused, since the record cannot be written" in train.communicate(timeout=30)[1]


def test_a_run_is_not_done_without_its_final_checkpoint(run, spawn):
    train = spawn(
        "lockstep",
        *run.arguments("faults.step_timeout=2s"),
        preexec_fn=lambda: limit_files([0], 400_000),
    )
    errors = train.communicate(timeout=60)[1]
    assert train.returncode == 1
    assert "the checkpoint of step 14 failed" in errors
    assert (len(run.history()), run.checkpoints()) == (14, [])
    assert_matches_case(run.train(), REFERENCE / "gpt2", "fp32")
