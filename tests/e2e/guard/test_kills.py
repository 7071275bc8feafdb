"""Real processes die in the middle of a diagnosis, a `set` and a rollback."""

import json
import os
import random
import signal

import pytest

from tests.guarded import PROTECT, ask, diagnoses, kill_one
from tests.harness import children_of, lockstep, wait_until

PROGRAMS = ["lockstep-coordinator", "lockstep-worker"]
BASE = [
    "precision=fp16",
    "loss_scale={initial: 4096, growth_interval: 9}",
    "faults.max_restarts=1000",
]


def is_diagnosing(run):
    return "again" in lockstep("status", "--run-dir", run.folder).stdout


@pytest.mark.parametrize("layout", ["{data: 3}", "{data: 2, zero: 1}"])
def test_kills_in_diagnoses_change_no_verdict(lab, spawn, layout):
    drills = json.dumps(
        [{"step": 70, "rank": 1, "value": "glitch"}, {"step": 100, "value": "kick"}]
    )
    # The sampled replays keep the run in one diagnosis or another for most of its time.
    guard = [PROTECT, "guard.replay_every_steps=1", f"inject={drills}", lab.with_garbage(75, 12)]
    settings = [*BASE, f"parallel={layout}", *guard, "checkpoint.every_steps=10", "steps=110"]
    run, rng, kills = lab.run(), random.Random(0), 0
    train = spawn("lockstep", *run.arguments(*settings))
    for step in range(62, 102, 4):
        run.wait_for_step(step)
        if (
            wait_until(lambda: is_diagnosing(run) or train.poll() is not None)
            and train.poll() is None
        ):
            kill_one(train, PROGRAMS[kills % 2], rng)
            kills += 1
    assert (train.wait(120), kills >= 4) == (0, True)
    calm = lab.run("calm").train(*settings)
    assert {diagnosis for _, diagnosis, _ in diagnoses(calm)} == {"glitch", "data", "weights"}
    assert (diagnoses(run), run.bits()) == (diagnoses(calm), calm.bits())


@pytest.mark.parametrize("program", PROGRAMS)
def test_kills_in_a_set_and_a_rollback_change_nothing(lab, spawn, program):
    settings = [*BASE, "parallel.data=2", "checkpoint.keep=1000"]
    run, rng = lab.run(), random.Random(0)
    train = spawn("lockstep", *run.arguments(*settings, "steps=1000000"))
    run.wait_for_step(60)

    # A frozen worker holds the step open, so the change is certain to be waiting at the kill.
    frozen = [pid for pid, name in children_of(train).items() if name == PROGRAMS[1]][-1]
    os.kill(frozen, signal.SIGSTOP)
    wait_until(lambda: ask(run, "status")["step"] == ask(run, "status")["step"])
    assert ask(run, "set", "optimizer.lr=1e-3", "--wait=0s")["changes_waiting"] == 1
    kill_one(train, program, rng)
    if frozen in children_of(train):
        os.kill(frozen, signal.SIGCONT)

    ask(run, "rollback", 55, "--skip", 3, "--set", "steps=300", "--wait=0s")
    kill_one(train, program, rng)
    wait_until(lambda: run.events("rollback"))
    kill_one(train, program, rng)
    assert train.wait(120) == 0
    calm = lab.run("calm").train(*settings, "steps=55")
    assert (
        run.bits()
        == calm.train(*settings, "steps=300", "optimizer.lr=1e-3", "data.skip=[[56, 58]]").bits()
    )
