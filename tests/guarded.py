"""A small model on real text, for the tests of the guard, and the trouble that they make for it."""

import json
import os
import random
import signal
from contextlib import suppress
from pathlib import Path

from tests.harness import Run, children_of, lockstep, wait_until

TEXT = (Path(__file__).parents[1] / "examples/demo/opticks.txt").read_bytes()
LENGTH = 32
SAMPLES = 12
BATCH = LENGTH * SAMPLES  # In tokens, which are bytes here.
PROTECT = "guard.action=protect"

CONFIG = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 32,
    "n_head": 2,
    "vocab_size": 256,
    "n_positions": 2 * LENGTH,
}
JOB = {
    "model": {"from": "model"},
    "data": {"train": "clean.txt", "sequence_length": LENGTH, "shuffle": False},
    "batch": {"global": SAMPLES},
    "steps": 130,
    "precision": "fp32",
    "threads": 1,
    "optimizer": {"lr": 0.003, "schedule": "constant", "warmup_steps": 5},
    "checkpoint": {"every_steps": 40},
    "guard": {"window": 48},
}


class Lab:
    """A folder with the job, its model and its text, in which runs are made."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(CONFIG))
        (folder / "clean.txt").write_bytes(TEXT)
        self.job = folder / "job.json"
        self.write_job(JOB)

    def write_job(self, job):
        self.job.write_text(json.dumps(job))

    def run(self, name="run"):
        return Run(self.folder / name, self.job)

    def with_garbage(self, after, batches):
        """Returns the setting for a text that has so many batches of noise after batch `after`."""
        noise = bytearray(random.Random(1).choices(range(33, 127), k=batches * BATCH))
        noise[31::32] = b"\n" * (len(noise) // 32)
        noise[0] = TEXT[after * BATCH]  # This byte is also the last target of the batch before.
        path = self.folder / "dirty.txt"
        path.write_bytes(TEXT[: after * BATCH] + noise + TEXT[after * BATCH :])
        return f"data.train={path}"


def drill(value, step, rank=0):
    return f"inject=[{{step: {step}, rank: {rank}, value: {value}}}]"


def ask(run, *words, expect=0):
    done = lockstep(*map(str, words), "--run-dir", run.folder, "--json", expect=expect)
    return json.loads(done.stdout) if expect == 0 else done.stderr


def weight_bytes(run):
    return {name: tensor.tobytes() for name, tensor in run.weights().items()}


def course(run):
    """The history, without what tells a run that met a fault from one that did not."""
    marks = dict.fromkeys(["seconds", "suspicious", "diagnosis"])
    return [row | marks for row in run.history()]


def diagnoses(run):
    return [(one["step"], one["diagnosis"], one.get("rank")) for one in run.events("diagnosis")]


def fenced(run):
    return [one for one in run.events("loss") if one["cause"] == "faulty_device"]


def saved_steps(run):
    return [int(folder.name.split("-")[1]) for folder in run.checkpoints() if folder.is_dir()]


def wait_for_state(run, state):
    run.endpoints()
    return wait_until(lambda: (status := ask(run, "status"))["state"] == state and status)


def kill_one(train, program, rng):
    """Kills one of the supervisor's children that runs `program`, if there is one."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if pids := [pid for pid, name in children_of(train).items() if name == program]:
            os.kill(rng.choice(pids), signal.SIGKILL)
