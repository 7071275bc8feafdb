"""`lockstep history` with `--tensorboard` and with `--follow`."""

import json
import os
import resource
import subprocess
import time

import numpy as np
import pytest

from tests.event_files import read_scalars
from tests.guarded import Lab, ask
from tests.harness import (
    PROGRAMS,
    REFERENCE,
    children_of,
    json_lines,
    lockstep,
    program_of,
    wait_until,
)

TAGS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/learning_rate": "learning_rate",
    "train/clip_coefficient": "clip_coefficient",
    "train/loss_scale": "loss_scale",
    "train/update_norm": "update_norm",
    "train/step_seconds": "seconds",
    "eval/loss": "validation_loss",
}
VALIDATED = ["validation.every_steps=4", "validation.batches=1"]


@pytest.fixture
def board(tmp_path):
    return tmp_path / "boards/run"


@pytest.fixture
def paused(tmp_path, spawn):
    """A live run that stands still somewhere after step 12, and its `lockstep train`."""
    run = Lab(tmp_path).run()
    settings = ["steps=1000000", "checkpoint.keep=1000", "data.validation=clean.txt", *VALIDATED]
    train = spawn("lockstep", *run.arguments(*settings))
    run.wait_for_step(12)
    ask(run, "pause")
    return run, train


def write(run, board, **options):
    return lockstep("history", run.folder, "--tensorboard", board, **options)


def write_row(board, row, **options):
    """Runs the writer alone, on one row of a run that has four batches in an epoch."""
    module = [os.environ["LOCKSTEP_PYTHON"], "-B", "-m", "lockstep.tensorboard"]
    return subprocess.run(
        [*module, board, "0", "4", "echo", json.dumps(row)],
        env=os.environ | {"PYTHONPATH": str(PROGRAMS.parent / "python/package")},
        capture_output=True,
        text=True,
        **options,
    )


def values(board, tag):
    return [(point.step, point.value) for point in read_scalars(board).get(tag, [])]


def assert_shows(board, history):
    for tag, field in TAGS.items():
        rows = [row for row in history if row.get(field) is not None]
        assert values(board, tag) == [(row["step"], np.float32(row[field])) for row in rows], tag


def end_after_a_rollback(run, train):
    ask(run, "rollback", 6, "--skip", 3, "--set", "steps=9")
    if ask(run, "status")["state"] == "paused":
        ask(run, "resume")
    assert train.wait(60) == 0


def test_the_points_are_the_historys_and_a_skipped_step_has_no_norm(run, board):
    began = time.time()
    run.train(f"data.validation={REFERENCE / 'words.txt'}", *VALIDATED)
    assert write(run, board).stderr == f"wrote 14 steps to {board}\n"
    assert_shows(board, run.history())
    assert [step for step, _ in values(board, "eval/loss")] == [4, 8, 12, 14]
    assert 5 not in dict(values(board, "train/grad_norm"))
    assert values(board, "train/skipped_steps") == [(step, step >= 5) for step in range(1, 15)]
    times = [point.wall_time for point in read_scalars(board)["train/loss"]]
    assert times == sorted(set(times))
    assert began - 1 < times[0] < times[-1] < time.time()


def test_writing_again_shows_what_the_record_holds_now(tmp_path, board):
    run = Lab(tmp_path).run().train("steps=20")
    board.mkdir(parents=True)
    (board / "events.out.tfevents.1.other-trainer").touch()
    for _ in range(2):
        write(run, board)
        assert_shows(board, run.history())
    for file in board.iterdir():
        os.utime(file, (0, 0))
    ask(run, "rollback", 10, "--skip", 2, "--set", "steps=13")
    write(run.train("steps=20"), board)
    assert len(values(board, "train/loss")) == 13
    assert_shows(board, run.history())
    assert (board / "events.out.tfevents.1.other-trainer").exists()
    assert [file.stat().st_size > 0 for file in sorted(board.glob("*.lockstep"))] == [False, True]


def test_epochs_and_sources_have_tags_and_null_has_no_point(board):
    sources = [{"name": "chats", "loss": 1.5, "tokens": 9}, {"name": "code", "loss": None}]
    row = {"step": 3, "batch": 6, "applied": True, "seconds": 1, "loss": None}
    assert write_row(board, row | {"validation_sources": sources}).returncode == 0
    assert {tag: values(board, tag) for tag in read_scalars(board)} == {
        "eval/chats_loss": [(3, 1.5)],
        "train/epoch": [(3, 1.5)],
        "train/skipped_steps": [(3, 0)],
        "train/step_seconds": [(3, 1)],
    }


def test_tensorboard_follows_a_run_through_a_rollback_to_its_end(paused, spawn, board):
    run, train = paused
    follower = spawn("lockstep", "history", run.folder, "--tensorboard", board, "--follow")
    wait_until(lambda: len(values(board, "train/loss")) == len(run.history()) - 1)
    assert "another `lockstep history` is writing" in write(run, board, expect=2).stderr
    assert follower.poll() is None
    end_after_a_rollback(run, train)
    assert follower.wait(60) == 0
    assert len(values(board, "train/loss")) == 9
    assert_shows(board, run.history())


def test_following_prints_each_step_whole_and_says_when_the_run_went_back(paused, spawn, tmp_path):
    run, train = paused
    forms = {"json": ["--json"], "table": [], "events": ["--json", "--events"]}
    followers = []
    for form, flags in forms.items():
        with open(tmp_path / form, "w") as output:
            command = ["lockstep", "history", run.folder, "--follow", *flags]
            followers.append(spawn(*command, stdout=output))
    before = run.history()[:-1]
    wait_until(lambda: (tmp_path / "json").read_text().count("\n") == len(before))
    wait_until(lambda: (tmp_path / "table").read_text().count("\n") == len(before) + 1)
    end_after_a_rollback(run, train)
    assert [follower.wait(60) for follower in followers] == [0, 0, 0]

    printed = json_lines((tmp_path / "json").read_text())
    assert printed == [*before, {"rewound_to": 6}, *run.history()[6:]]
    assert json_lines((tmp_path / "events").read_text()) == run.events()
    table = lockstep("history", run.folder).stdout.splitlines()
    last_lines = (tmp_path / "table").read_text().splitlines()[-4:]
    assert last_lines == ["the run went back to just after step 6", *table[-3:]]


def test_following_a_run_that_has_ended_is_the_same_as_not_following(run):
    run.train()
    assert (
        lockstep("history", run.folder, "--follow").stdout == lockstep("history", run.folder).stdout
    )


def test_a_follower_that_is_killed_leaves_no_process(paused, spawn, board):
    run, _ = paused
    follower = spawn("lockstep", "history", run.folder, "--tensorboard", board, "--follow")
    wait_until(lambda: values(board, "train/loss"))
    [python] = children_of(follower)
    with open(f"/proc/{python}/task/{python}/children") as children:
        reader = int(children.read())
    follower.kill()
    wait_until(lambda: not program_of(python) and not program_of(reader))


def test_faults_are_refused_with_a_remedy(run, board, tmp_path):
    assert "holds no run" in write(run, board, expect=2).stderr
    assert not board.exists()
    run.train()
    for flags in (["--events"], ["--json"], ["--plot", tmp_path / "plot.svg"]):
        refusal = lockstep("history", run.folder, "--tensorboard", board, *flags, expect=2)
        assert "Leave out" in refusal.stderr
    (tmp_path / "file").touch()
    assert "Give --tensorboard a folder" in write(run, tmp_path / "file", expect=2).stderr

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))

    full = write_row(board, run.history()[0], preexec_fn=limit_files)
    assert full.returncode == 1
    assert full.stderr.startswith(f"lockstep: {board}: cannot be written: File too large.")
