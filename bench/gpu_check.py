"""Checks the CUDA back end on real hardware: the op tests, the reference case, and a benchmark.

It needs only the standard library, and PyTorch for the benchmark's peer.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.reference_case import differences

TOP = Path(__file__).parents[1]
CASE = TOP / "tests/reference/gpt2"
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
WARM_UP_STEPS = 5
# What is not done by then fails, so that the whole check ends within eight minutes.
TOTAL_SECONDS = 460


class Failure(Exception):
    pass


class Check:
    def __init__(self, programs: Path, device: str, scratch: Path) -> None:
        self.programs = programs
        self.device = device
        self.scratch = scratch
        self.deadline = time.monotonic() + TOTAL_SECONDS
        self.card = ""
        self.failures = 0

    def call(self, *command: object, seconds: float = 60) -> subprocess.CompletedProcess[str]:
        limit = max(min(seconds, self.deadline - time.monotonic()), 0.01)
        try:
            done = subprocess.run(
                [str(word) for word in command],
                capture_output=True,
                text=True,
                timeout=limit,
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            output = (late.stdout or b"") + (late.stderr or b"")
            tail = output[-3000:].decode(errors="replace")
            raise Failure(f"no result in {limit:.0f} s\n{tail}") from None
        if done.returncode != 0:
            raise Failure(f"exit {done.returncode}\n{(done.stdout + done.stderr)[-3000:]}")
        return done

    def row(self, name: str, measure: Callable[..., str], *arguments: object) -> None:
        try:
            result = measure(*arguments)
        except (Failure, OSError, ValueError, LookupError) as failure:
            self.failures += 1
            result = f"FAILED: {failure}"
        print(f"{name:42} {result}", flush=True)

    def train(self, job: Path, *settings: str) -> tuple[Path, list[dict[str, Any]]]:
        run = Path(tempfile.mkdtemp(dir=self.scratch))
        flags = [f"--set={setting}" for setting in (f"device={self.device}", *settings)]
        log = self.call(self.programs / "lockstep", "train", job, "--run-dir", run, *flags).stderr
        self.card = log.partition(" ready on ")[2].partition("\n")[0]
        history = self.call(self.programs / "lockstep", "history", run, "--json").stdout
        return run, [json.loads(line) for line in history.splitlines()]

    def op_tests(self) -> str:
        report = self.scratch / "ops.json"
        program = self.programs / ("gpu-ops-test" if self.device == "cuda" else "cpu-ops-test")
        self.call(program, "--gtest_brief=1", f"--gtest_output=json:{report}", seconds=90)
        suites = json.loads(report.read_text())["testsuites"]
        results = [test["result"] for suite in suites for test in suite["testsuite"]]
        if "COMPLETED" not in results:
            raise Failure("every test was skipped: there is no usable GPU")
        return f"{results.count('COMPLETED')} passed, {results.count('SKIPPED')} skipped"

    def reference_case(self, precision: str, tensor: int, data: int) -> str:
        layout = f"parallel={{tensor: {tensor}, data: {data}}}"
        run, history = self.train(
            CASE / "job.json",
            f"precision={precision}",
            layout,
            "loss_scale.initial=1024",
            "batch.micro=4",
        )
        self.call(self.programs / "lockstep", "export", run, run / "export")
        if found := differences(history, run / "export", CASE, precision):
            raise Failure("; ".join(found[:3]))
        return f"matches, on {self.card}"

    def optimizer_passes(self, parameters: int) -> str:
        rates = json.loads(
            self.call(self.programs / "optimizer-passes", self.device, parameters, "fp32").stdout
        )
        ours, copy = rates["passes_bytes_per_second"], rates["copy_bytes_per_second"]
        return f"{ours / 1e9:.0f} GB/s, {ours / copy:.0%} of a copy's {copy / 1e9:.0f} GB/s"


class Benchmark:
    """GPT-2 124M, or on the CPU the demo's model, which only tries the machinery."""

    def __init__(self, check: Check, batch: int, peak_tflops: float | None) -> None:
        self.check = check
        model = TOP / ("bench/gpt2-124m" if check.device == "cuda" else "examples/demo/model")
        config = json.loads((model / "config.json").read_text())
        length, width, layers = config["n_positions"], config["n_embd"], config["n_layer"]
        self.tokens = batch * length
        self.parameters = 12 * layers * width**2 + config["vocab_size"] * width  # In products.
        # As in the PaLM paper, which counts the masked half of attention too.
        self.flops = self.tokens * (6 * self.parameters + 12 * layers * width * length)
        self.peak = peak_tflops or next(
            (peak for name, peak in PEAKS.items() if re.search(rf"\b{name}\b", check.card)), None
        )
        self.ours: dict[str, float] = {}
        self.final_loss: float | None = None
        self.job = check.scratch / "job.json"
        job = {
            "model": {"from": str(model)},
            "data": {"train": str(CASE.parent / "words.txt"), "sequence_length": length},
            "batch": {"global": batch, "micro": batch},
            "steps": WARM_UP_STEPS + 15,
            "loss_scale": {"initial": 1024},
        }
        self.job.write_text(json.dumps(job))

    def describe(self, seconds: float) -> str:
        rate = self.flops / seconds / 1e12
        share = f"MFU {rate / self.peak:.1%}" if self.peak else "MFU needs --peak-tflops"
        return f"{self.tokens / seconds:9.0f} tokens/s, {rate:.3g} TFLOP/s, {share}"

    def lockstep(self, precision: str) -> str:
        run, history = self.check.train(self.job, f"precision={precision}")
        shutil.rmtree(run)  # Its checkpoint is 1.5 GB.
        if not all(row["applied"] for row in history):
            raise Failure("a step was skipped, which would flatter the time")
        first, last = history[0]["loss"], history[-1]["loss"]
        self.final_loss = self.final_loss or last
        if not last < first or abs(last / self.final_loss - 1) > 0.05:
            raise Failure(f"the loss went from {first} to {last}; expected {self.final_loss}")
        self.ours[precision] = statistics.median(row["seconds"] for row in history[WARM_UP_STEPS:])
        return self.describe(self.ours[precision])

    def torch(self, precision: str, mode: str) -> str:
        flags = [f"--device={self.check.device}", f"--precision={precision}", f"--mode={mode}"]
        done = self.check.call(
            sys.executable, "-m", "bench.torch_step", self.job, *flags, seconds=150
        )
        seconds = statistics.median(json.loads(done.stdout)[WARM_UP_STEPS:])
        ratio = (
            f"; Lockstep is {seconds / self.ours[precision]:.2f}x" if precision in self.ours else ""
        )
        return self.describe(seconds) + ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a benchmark step")
    parser.add_argument("--peak-tflops", type=float, help="for the MFU of a card that is not known")
    arguments = parser.parse_args()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(arguments.programs, arguments.device, Path(scratch))
        check.row("op tests", check.op_tests)
        check.row("reference case, fp32", check.reference_case, "fp32", 1, 1)
        if not check.card:  # The card's name is needed, and another precision may still train.
            check.row("reference case, fp16", check.reference_case, "fp16", 1, 1)
        if not check.card:
            return 1
        halves = ["fp16"] if "sm_75" in check.card else ["bf16", "fp16"]
        benchmark = Benchmark(check, arguments.batch, arguments.peak_tflops)
        for precision in halves:
            check.row(f"reference case, {precision}", check.reference_case, precision, 1, 1)
        # With two GPUs, this is the layout that uses NCCL.
        check.row("reference case, fp32, data 2", check.reference_case, "fp32", 1, 2)
        check.row("reference case, fp16, tensor 2 x data 2", check.reference_case, "fp16", 2, 2)
        check.row("scan + update", check.optimizer_passes, max(benchmark.parameters, 30_000_000))
        for precision in halves:
            check.row(f"Lockstep, {precision}", benchmark.lockstep, precision)
            check.row(f"PyTorch, {precision}, eager", benchmark.torch, precision, "eager")
        for precision in halves:  # Last, since compiling may use up the time.
            check.row(f"PyTorch, {precision}, compiled", benchmark.torch, precision, "compiled")
    print(f"{check.failures} failed, on {arguments.device}, in {time.monotonic() - start:.0f} s")
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())
