"""Starts Lockstep's programs for a row of the check, and ends them by the row's deadline."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOP = Path(__file__).parents[2]
REFERENCE = TOP / "tests/reference"

Rows = list[dict[str, Any]]


class Failure(Exception):
    """The row did not pass."""


class Skip(Exception):
    """The row does not apply to this device."""


@dataclass
class Process:
    handle: "subprocess.Popen[bytes]"
    output: Path
    log: Path

    def tail(self) -> str:
        return (self.output.read_text(errors="replace") + self.log.read_text(errors="replace"))[
            -3000:
        ]


@dataclass
class Training:
    folder: Path
    process: Process

    def device(self) -> str:
        """What the run said that it trains on."""
        return self.process.log.read_text().partition(" ready on ")[2].partition("\n")[0]


class Runner:
    """Lives for one row."""

    def __init__(self, programs: Path, device: str, scratch: Path, seconds: float) -> None:
        self.programs = programs
        self.device = device
        self.scratch = scratch
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds

    def require_gpu(self) -> None:
        if self.device != "cuda":
            raise Skip("it needs a GPU")

    @contextlib.contextmanager
    def start(self, *command: object, **variables: str) -> Iterator[Process]:
        """The process and all its children end with the block, so none keeps the GPU's memory."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with (folder / "output").open("wb") as output, (folder / "log").open("wb") as log:
            handle = subprocess.Popen(
                [str(word) for word in command],
                stdout=output,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )
        try:
            yield Process(handle, folder / "output", folder / "log")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(handle.pid, signal.SIGKILL)
            handle.wait()

    def finish(self, process: Process) -> str:
        """Waits for it to succeed, and returns its output."""
        try:
            code = process.handle.wait(max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise Failure(f"no result in {self.seconds:.0f} s\n{process.tail()}") from None
        if code != 0:
            raise Failure(f"exit {code}\n{process.tail()}")
        return process.output.read_text()

    def call(self, *command: object) -> str:
        with self.start(*command) as process:
            return self.finish(process)

    def flags(self, *settings: str) -> list[str]:
        return [f"--set={setting}" for setting in (f"device={self.device}", *settings)]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextlib.contextmanager
    def train(self, job: Path, *settings: str) -> Iterator[Training]:
        folder = self.new_folder()
        command = [self.programs / "lockstep", "train", job, "--run-dir", folder]
        with self.start(*command, *self.flags(*settings)) as process:
            yield Training(folder, process)

    def history(self, folder: Path, *flags: str) -> Rows:
        lines = self.call(self.programs / "lockstep", "history", folder, "--json", *flags)
        return [json.loads(line) for line in lines.splitlines()]

    def events(self, folder: Path, kind: str) -> Rows:
        return [event for event in self.history(folder, "--events") if event["kind"] == kind]

    def export(self, folder: Path) -> Path:
        self.call(self.programs / "lockstep", "export", folder, folder / "export")
        return folder / "export"

    def await_steps(self, training: Training, steps: int) -> Rows:
        while time.monotonic() < self.deadline - 1:
            if training.process.handle.poll() is not None:
                raise Failure(f"it ended before step {steps}\n{training.process.tail()}")
            if training.device() and len(rows := self.history(training.folder)) >= steps:
                return rows[:steps]
            time.sleep(0.05)
        raise Failure(f"no step {steps} in {self.seconds:.0f} s\n{training.process.tail()}")

    def first_steps(self, job: Path, steps: int, *settings: str) -> tuple[Rows, str]:
        """Their rows, and the device. The run is then killed, which spares its final checkpoint."""
        endless = ["steps=1000000", "checkpoint.every_steps=0", "faults.max_restarts=0"]
        with self.train(job, *endless, *settings) as training:
            # A row gets the norm of its update only with the next step's votes.
            return self.await_steps(training, steps + 1)[:steps], training.device()
