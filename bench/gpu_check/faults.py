"""The rows in which a worker dies or computes wrongly. None of that may change a bit."""

import json
import os
import signal
from pathlib import Path

from bench.gpu_check.correctness import CASE_SETTINGS, require_same_rows, require_same_weights
from bench.gpu_check.runs import REFERENCE, Failure, Runner

JOB = REFERENCE / "llama/job.json"


def kill_settings(precision: str, steps: int, replicas: int) -> list[str]:
    return [
        f"precision={precision}",
        f"steps={steps}",
        f"checkpoint.every_steps={steps // 8}",
        f"parallel.data={replicas}",
        *CASE_SETTINGS,
    ]


def kill_first_worker(runner: Runner, folder: Path) -> None:
    os.kill(runner.events(folder, "join")[0]["worker"]["pid"], signal.SIGKILL)


def compare_after_kill(runner: Runner, calm: Path, killed: Path, replicas: int) -> str:
    recoveries = runner.events(killed, "recovery")
    if not recoveries:
        raise Failure("the run had ended before the kill")
    if others := recoveries[1:] + runner.events(calm, "recovery"):
        raise Failure(f"something else failed: {others[0]['message']}")
    if replicas > 1 and recoveries[0]["source"] != "peer":
        raise Failure(f"it did not heal: {recoveries[0]['message']}")
    require_same_rows(runner.history(calm), runner.history(killed))
    require_same_weights(runner, calm, killed)
    return f"the same bits, with {recoveries[0]['steps_redone']} steps redone"


def kill_and_recover(runner: Runner, precision: str, steps: int, replicas: int) -> str:
    settings = kill_settings(precision, steps, replicas)
    with runner.train(JOB, *settings) as calm:
        runner.finish(calm.process)
    with runner.train(JOB, *settings) as killed:
        runner.await_steps(killed, steps // 4)
        kill_first_worker(runner, killed.folder)
        runner.finish(killed.process)
    return compare_after_kill(runner, calm.folder, killed.folder, replicas)


def guard_diagnoses(runner: Runner, precision: str) -> str:
    """The guard tells these faults apart by replaying steps, which must repeat their bits."""
    settings = [f"precision={precision}", "steps=9", "batch.global=6", "parallel.data=3"]
    settings += ["data.sequence_length=8", "guard={action: protect, window: 8, sigma: 12}"]
    drills = [{"step": 5, "rank": 1, "value": "glitch"}, {"step": 6, "rank": 2, "value": "faulty"}]
    with runner.train(JOB, *settings, "inject=[]") as calm:
        runner.finish(calm.process)
    with runner.train(JOB, *settings, f"inject={json.dumps(drills)}") as drilled:
        runner.finish(drilled.process)
    events = runner.events(drilled.folder, "diagnosis")
    found = [(event["step"], event["diagnosis"], event.get("rank")) for event in events]
    if found != [(5, "glitch", 1), (6, "faulty_device", 2)]:
        raise Failure(f"the guard found {found}")
    require_same_weights(runner, calm.folder, drilled.folder)
    return "a glitch and a faulty rank are named, and change no bit"
