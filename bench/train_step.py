"""Times a training step of Lockstep and of PyTorch, in alternating rounds, on all cores."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
WARM_UP_STEPS = 2
# Without these, glibc hands PyTorch's activations back to the kernel in every step.
TORCH_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 << 30), "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}


@dataclass
class Round:
    seconds: list[float]
    peak_bytes: int


def wait_for_peak_bytes(process: subprocess.Popen[bytes]) -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"{process.args!r} exited with {process.returncode}")
    return usage.ru_maxrss * 1024


def run_lockstep(programs: Path, job: Path, precision: str) -> Round:
    """A step is the time from one durable decision to the next. Memory counts both daemons."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--job={job}", f"--run-dir={folder}", f"--set=precision={precision}"]
        flags += ["--set=device=cpu", "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
        coordinator = subprocess.Popen(
            [programs / "lockstep-coordinator", *flags], stderr=subprocess.DEVNULL
        )
        endpoints = Path(folder, "endpoints.json")
        while not endpoints.exists():
            if coordinator.poll() is not None:
                sys.exit(f"the coordinator refused {job}: try it with `lockstep train`")
            time.sleep(0.01)
        address = json.loads(endpoints.read_text())["listen"]
        worker = subprocess.Popen(
            [programs / "lockstep-worker", "--quiet", "--coordinator", address]
        )
        peak = wait_for_peak_bytes(worker) + wait_for_peak_bytes(coordinator)
        history = subprocess.check_output([programs / "lockstep", "history", folder, "--json"])
    rows = [json.loads(line) for line in history.splitlines()]
    if not all(row["applied"] for row in rows):
        sys.exit("a step was skipped, which would flatter the time")
    return Round([row["seconds"] for row in rows], peak)


def run_torch(job: Path) -> Round:
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, str(HERE / "torch_step.py"), str(job)]
        peak = wait_for_peak_bytes(
            subprocess.Popen(command, stdout=output, env=os.environ | TORCH_MALLOC)
        )
        output.seek(0)
        return Round(json.load(output), peak)


def run(programs: Path, rounds: int) -> None:
    file = HERE / "job.json"
    job = json.loads(file.read_text())
    tokens = job["batch"]["global"] * job["data"]["sequence_length"]

    peer = "PyTorch fp32"
    contenders: dict[str, Callable[[], Round]] = {peer: partial(run_torch, file)}
    for precision in ("fp16", "bf16", "fp32"):
        contenders[f"Lockstep {precision}"] = partial(run_lockstep, programs, file, precision)

    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = dict.fromkeys(contenders, 0)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for name, contender in contenders.items():
            result = contender()
            speeds[name].append(tokens / statistics.median(result.seconds[WARM_UP_STEPS:]))
            peaks[name] = max(peaks[name], result.peak_bytes)

    print(f"{'':14} {'tokens/s':>8} {'ratio':>6} {'by round':>13} {'peak MiB':>9} {'ratio':>6}")
    for name in contenders:
        ratios = [ours / theirs for ours, theirs in zip(speeds[name], speeds[peer], strict=True)]
        print(
            f"{name:14} {statistics.median(speeds[name]):8.0f} {statistics.median(ratios):6.2f}"
            f" {min(ratios):5.2f} to {max(ratios):4.2f}"
            f" {peaks[name] / 2**20:9.0f} {peaks[name] / peaks[peer]:6.2f}"
        )
