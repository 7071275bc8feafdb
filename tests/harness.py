"""Runs the built programs as a user would, and compares runs with reference cases."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

REFERENCE = Path(__file__).parent / "reference"
PROGRAMS = Path(os.environ["LOCKSTEP_BIN"])

# The largest relative error of the loss, of the gradient norm, and of a tensor's whole change.
TOLERANCES = {"fp32": (1e-5, 1e-4, 2e-3), "fp16": (5e-4, 5e-3, 3e-2), "bf16": (4e-3, 4e-2, 2e-1)}


def lockstep(*arguments, expect=0):
    done = subprocess.run(
        [PROGRAMS / "lockstep", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == expect, done.stderr
    return done


def set_flags(settings):
    return [word for setting in settings for word in ("--set", setting)]


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Run:
    """A run folder."""

    def __init__(self, folder, job=REFERENCE / "gpt2/job.json"):
        self.folder = folder
        self.job = job

    def arguments(self, *settings):
        return ["train", self.job, "--run-dir", self.folder, *set_flags(settings)]

    def train(self, *settings, expect=0):
        self.result = lockstep(*self.arguments(*settings), expect=expect)
        return self

    def history(self):
        return json_lines(lockstep("history", self.folder, "--json").stdout)

    def weights(self):
        out = self.folder / "export"
        lockstep("export", self.folder, out, "--force")
        return load_file(out / "model.safetensors")

    def bits(self):
        """All that must not differ between two runs of one job."""
        rows = [row | {"seconds": None} for row in self.history()]
        return rows, {name: tensor.tobytes() for name, tensor in self.weights().items()}

    def checkpoints(self):
        return sorted((self.folder / "checkpoints").iterdir())

    def endpoints(self):
        file = self.folder / "endpoints.json"
        wait_until(file.exists)
        return json.loads(file.read_text())

    def wait_for_step(self, step):
        self.endpoints()
        wait_until(lambda: len(self.history()) >= step)


def assert_matches_case(run, case, precision):
    """Compares every step and the final weights with what PyTorch computed in float64."""
    loss, norm, change = TOLERANCES[precision]
    limits = {"loss": loss, "grad_norm": norm, "clip_coefficient": norm, "learning_rate": 1e-6}
    expected = json_lines((case / "expected.jsonl").read_text())
    for row, want in zip(run.history(), expected, strict=True):
        for key, value in want.items():
            assert row[key] == pytest.approx(value, rel=limits.get(key, 0), abs=0), (key, row)

    weights = run.weights()
    initial = load_file(case / "model/model.safetensors")
    final = load_file(case / "final.safetensors")
    assert weights.keys() == final.keys()
    for name, want in final.items():
        assert weights[name].shape == want.shape
        error = np.linalg.norm(weights[name] - want) / np.linalg.norm(initial[name] - want)
        assert error <= change, name
