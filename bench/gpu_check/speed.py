"""The rows that measure speed, beside PyTorch and beside the card's peak."""

import json
import os
import re
import statistics
import sys

from bench.gpu_check.runs import TOP, Failure, Runner
from bench.gpu_check.shapes import TIMED_STEPS, WARM_UP_STEPS, Shape

# Dense 16-bit TFLOP/s with fp32 accumulation, by whole words of the card's name.
# The first match counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "T4": 65,
}
MOST_OPS_SHOWN = 12
MOST_SCALER_RATIO = 1.02


def peak_of(card: str) -> float | None:
    return next((peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", card)), None)


def by_op(seconds: dict[str, float]) -> str:
    slowest = sorted(seconds.items(), key=lambda item: -item[1])[:MOST_OPS_SHOWN]
    lines = [f"\n    {1e3 * time:9.2f} ms  {name[:90]}" for name, time in slowest]
    return f"{1e3 * sum(seconds.values()):.1f} ms in ops" + "".join(lines)


def optimizer_passes(runner: Runner, parameters: int) -> str:
    rates = json.loads(
        runner.call(runner.programs / "optimizer-passes", runner.device, parameters, "fp32")
    )
    ours, copy = rates["passes_bytes_per_second"], rates["copy_bytes_per_second"]
    return f"{ours / 1e9:.0f} GB/s, {ours / copy:.0%} of a copy's {copy / 1e9:.0f} GB/s"


def profile(runner: Runner, shape: Shape, precision: str) -> str:
    job = shape.write_job(runner.new_folder())
    flags = runner.flags(f"precision={precision}")
    return by_op(json.loads(runner.call(runner.programs / "step-profile", job, *flags)))


def scaler(runner: Runner, shape: Shape) -> str:
    """With one GPU, both ranks share it and reduce through Gloo."""
    job = shape.write_job(runner.new_folder())
    # The package is beside the programs in a bundle, and in python/ in a checkout.
    packages = [runner.programs.parent / "share/lockstep/python", TOP / "python", TOP]
    flags = [f"--device={runner.device}", f"--micro={shape.torch_micro}", "--turns=10"]
    with runner.start(
        *[sys.executable, "-m", "bench.scaler_step", job, *flags],
        PYTHONPATH=os.pathsep.join(map(str, packages)),
        LOCKSTEP_BIN=str(runner.programs),
    ) as process:
        found = json.loads(runner.finish(process))
    ratio = found["ratio"]
    return (
        f"{ratio:.3f}x the stock scaler's {1e3 * found['stock']:.1f} ms, over "
        f"{found['backend']}; at most {MOST_SCALER_RATIO}: "
        f"{'met' if ratio <= MOST_SCALER_RATIO else 'MISSED'}"
    )


class Race:
    """Keeps Lockstep's times and losses, for the rows that come after to compare with."""

    def __init__(self, peak_tflops: float | None) -> None:
        self.peak = peak_tflops
        self.seconds: dict[tuple[Shape, str], float] = {}
        self.final_losses: dict[Shape, float] = {}

    def describe(self, shape: Shape, seconds: float) -> str:
        rate = shape.flops() / seconds / 1e12
        share = f"MFU {rate / self.peak:.1%}" if self.peak else "MFU needs --peak-tflops"
        return f"{shape.batch * shape.length / seconds:.0f} tokens/s, {rate:.3g} TFLOP/s, {share}"

    def lockstep(self, runner: Runner, shape: Shape, precision: str, *settings: str) -> str:
        job = shape.write_job(runner.new_folder())
        rows, device = runner.first_steps(
            job, WARM_UP_STEPS + TIMED_STEPS, f"precision={precision}", *settings
        )
        if not all(row["applied"] for row in rows):
            raise Failure("a step was skipped, which would flatter the time")
        first, last = rows[0]["loss"], rows[-1]["loss"]
        expected = self.final_losses.setdefault(shape, last)
        if not last < first or abs(last / expected - 1) > 0.05:
            raise Failure(f"the loss went from {first} to {last}; expected {expected}")
        seconds = statistics.median(row["seconds"] for row in rows[WARM_UP_STEPS:])
        if not settings:
            self.seconds[shape, precision] = seconds
        return f"{self.describe(shape, seconds)}, on {device}"

    def torch(self, runner: Runner, shape: Shape, precision: str, mode: str) -> str:
        job = shape.write_job(runner.new_folder())
        ops = job.with_name("ops.json")
        flags = [
            f"--device={runner.device}",
            f"--precision={precision}",
            f"--mode={mode}",
            f"--micro={shape.torch_micro}",
            f"--profile={ops}",
        ]
        times = json.loads(runner.call(sys.executable, "-m", "bench.torch_step", job, *flags))
        seconds = statistics.median(times[WARM_UP_STEPS:])
        ours = self.seconds.get((shape, precision))
        ratio = f"; Lockstep is {seconds / ours:.2f}x" if ours else ""
        return f"{self.describe(shape, seconds)}{ratio}; {by_op(json.loads(ops.read_text()))}"
