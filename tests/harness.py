"""Runs the built programs as a user would, and compares runs with reference cases."""

import json
import os
import subprocess
import time
from pathlib import Path

from safetensors.numpy import load_file

from tests.reference_case import differences

REFERENCE = Path(__file__).parent / "reference"
PROGRAMS = Path(os.environ["LOCKSTEP_BIN"])


def lockstep(*arguments, expect=0, programs=PROGRAMS):
    done = subprocess.run(
        [programs / "lockstep", *arguments],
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

    def __init__(self, folder, job=REFERENCE / "gpt2/job.json", programs=PROGRAMS):
        self.folder = folder
        self.job = job
        self.programs = programs

    def arguments(self, *settings):
        return ["train", self.job, "--run-dir", self.folder, *set_flags(["device=cpu", *settings])]

    def train(self, *settings, expect=0):
        self.result = lockstep(*self.arguments(*settings), expect=expect, programs=self.programs)
        return self

    def history(self):
        return json_lines(lockstep("history", self.folder, "--json").stdout)

    def export(self):
        lockstep("export", self.folder, self.folder / "export", "--force")
        return self.folder / "export"

    def weights(self):
        return load_file(self.export() / "model.safetensors")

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
    assert not differences(run.history(), run.export(), case, precision)
