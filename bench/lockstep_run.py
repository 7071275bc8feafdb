"""`lockstep train` on two replicas, as a run whose workers can be killed."""

import itertools
import json
import os
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.killable_run import REPLICAS, Step
from bench.processes import Process, Programs, check_alive, launched, wait_until
from bench.rounds import JOB


class LockstepRun:
    def __init__(self, program: Path, folder: Path, launcher: Process, batch: int) -> None:
        self.program = program
        self.folder = folder
        self.launcher = launcher
        self.batch = batch
        self.victims = itertools.cycle(range(REPLICAS))
        endpoints = json.loads((folder / "endpoints.json").read_text())
        self.metrics_url = f"http://{endpoints['metrics_listen']}/metrics"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def metrics(self) -> dict[str, float]:
        """A key is a metric's name without `lockstep_`, followed by its labels."""
        with self.opener.open(self.metrics_url) as page:
            lines = page.read().decode().splitlines()
        samples = (line.split() for line in lines if line.startswith("lockstep_"))
        return {name.removeprefix("lockstep_"): float(value) for name, value in samples}

    def history(self, *flags: str) -> list[dict[str, Any]]:
        lines = subprocess.check_output([self.program, "history", self.folder, "--json", *flags])
        return [json.loads(line) for line in lines.splitlines()]

    def steps(self) -> list[Step]:
        events = self.history("--events")
        disturbed = {e["step"] + 1 for e in events if e["kind"] in ("checkpoint", "recovery")}
        return [Step(row["seconds"], row["step"] not in disturbed) for row in self.history()]

    def step_count(self) -> int:
        return int(self.metrics()["steps_applied_total"])  # In fp32, no step is skipped.

    def samples(self) -> int:
        return self.step_count() * self.batch

    def steps_redone(self) -> int:
        return int(self.metrics()["steps_redone_total"])

    def kill_next_worker(self) -> None:
        """Kills the ranks' holders in turn, and never a standby."""
        command = [str(self.program), "status", "--json", f"--run-dir={self.folder}"]
        ranks = json.loads(subprocess.check_output(command))["ranks"]
        os.kill(ranks[next(self.victims)]["pid"], signal.SIGKILL)

    def check_alive(self) -> None:
        check_alive(self.launcher)


@contextmanager
def lockstep_run(programs: Programs, batch: int, *flags: str) -> Iterator[LockstepRun]:
    settings = ["device=cpu", "precision=fp32", "steps=1000000", f"parallel.data={REPLICAS}"]
    settings += ["batch.micro=auto", f"batch.global={batch}"]
    program = programs.product("lockstep")
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "train", JOB, f"--run-dir={folder}", *flags]
        with launched(*command, *(f"--set={setting}" for setting in settings)) as launcher:
            wait_until(Path(folder, "endpoints.json").exists, launcher)
            yield LockstepRun(program, Path(folder), launcher, batch)
