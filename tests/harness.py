"""Runs the built programs as a user would, and compares runs with reference cases."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from safetensors.numpy import load_file

from tests.reference_case import differences

REFERENCE = Path(__file__).parent / "reference"
# The reference cases that test_families.py and the CUDA tests run in every precision and layout.
FAMILIES = ["llama", "qwen3", "gemma3", "lora"]
PROGRAMS = Path(os.environ["LOCKSTEP_BIN"])
PORTS_GIVEN_OUT = set()


def lockstep(*arguments, expect=0, programs=PROGRAMS, **options):
    done = subprocess.run(
        [programs / "lockstep", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **options,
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


def children_of(process):
    """The live children of a process, oldest first, each as its pid and its program's name."""
    pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return {int(pid): name for pid in pids if (name := program_of(pid))}


def program_of(pid):
    """The name of the program that a process runs, or None if it has died."""
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return None


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def free_address():
    """A loopback address that nothing listens on, and that no test in parallel will take.

    The kernel gives out ports from 32768 up, so a lower one stays free until it is asked for by
    number. Each pytest-xdist process draws from its own share of those.
    """
    share = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    shares = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = random.SystemRandom().randrange(10000 + share, 32768, shares)
        if port not in PORTS_GIVEN_OUT:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                PORTS_GIVEN_OUT.add(port)
                return f"127.0.0.1:{port}"


def http_get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


class Run:
    """A run folder, with the commands that train in it and read it."""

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

    def events(self, kind=None):
        events = json_lines(lockstep("history", self.folder, "--events", "--json").stdout)
        return [event for event in events if kind in (None, event["kind"])]

    def recoveries(self):
        return [(event["cause"], event["steps_redone"]) for event in self.events("recovery")]

    def metrics(self):
        lines = http_get(f"http://{self.endpoints()['metrics_listen']}/metrics").splitlines()
        samples = (line.split() for line in lines if line.startswith("lockstep_"))
        return {name.removeprefix("lockstep_"): float(value) for name, value in samples}

    def coordinator_arguments(self, address, *settings):
        flags = ["--job", self.job, "--run-dir", self.folder, "--listen", address]
        return [*flags, "--metrics-listen", "127.0.0.1:0", *set_flags(["device=cpu", *settings])]

    def export(self):
        lockstep("export", self.folder, self.folder / "export", "--force")
        return self.folder / "export"

    def weights(self):
        return load_file(self.export() / "model.safetensors")

    def bits(self):
        """The history and the weights: all that must be identical in two runs of one job."""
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
