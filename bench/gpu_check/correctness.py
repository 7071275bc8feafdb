"""The rows that show whether the GPU computes the right thing, and the same thing every time."""

import contextlib
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

from bench.gpu_check.runs import REFERENCE, Failure, Rows, Runner, Skip
from bench.gpu_check.shapes import Shape
from tests.reference_case import TOLERANCES, differences

CASE_SETTINGS = ("loss_scale.initial=1024", "batch.micro=4")
SHORT_STEPS = 6


def op_tests(runner: Runner, *wrapper: object, pattern: str = "*") -> str:
    report = runner.scratch / "ops.json"
    program = runner.programs / ("gpu-ops-test" if runner.device == "cuda" else "cpu-ops-test")
    runner.call(
        *wrapper,
        program,
        "--gtest_brief=1",
        f"--gtest_filter={pattern}",
        f"--gtest_output=json:{report}",
    )
    suites = json.loads(report.read_text())["testsuites"]
    results = [test["result"] for suite in suites for test in suite["testsuite"]]
    if "COMPLETED" not in results:
        raise Failure("every test was skipped: there is no usable GPU")
    return f"{results.count('COMPLETED')} passed, {results.count('SKIPPED')} skipped"


def sanitized_op_tests(runner: Runner, tool: str) -> str:
    """In fp16, which every card has. The other types run the same code."""
    runner.require_gpu()
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if sanitizer is None:
        raise Failure("compute-sanitizer is not on PATH. It comes with the CUDA toolkit")
    # Races are looked for in our own kernels only.
    ours = (
        ["--kernel-name", "kns=lockstep"] if tool == "racecheck" else ["--report-api-errors", "no"]
    )
    pattern = "*OpTest*fp16" if tool == "racecheck" else "*fp16"
    command = [sanitizer, "--tool", tool, "--error-exitcode", 1, *ours]
    # On a card that it cannot attach to, it says so at the start of a long log.
    with runner.start(*command, runner.programs / "optimizer-passes", "cuda", 1, "fp32") as trial:
        with contextlib.suppress(Failure):
            runner.finish(trial)
        if "Device not supported" in trial.output.read_text(errors="replace"):
            raise Skip("compute-sanitizer does not support this device")
    return op_tests(runner, *command, pattern=pattern)


def compare_with_case(runner: Runner, folder: Path, case: str, precision: str) -> None:
    if found := differences(
        runner.history(folder), runner.export(folder), REFERENCE / case, precision
    ):
        raise Failure("; ".join(found[:3]))


def reference_case(runner: Runner, case: str, precision: str, *settings: str) -> str:
    with runner.train(
        REFERENCE / case / "job.json", f"precision={precision}", *CASE_SETTINGS, *settings
    ) as training:
        runner.finish(training.process)
    compare_with_case(runner, training.folder, case, precision)
    return f"matches, on {training.device()}"


def short_run(runner: Runner, shape: Shape, *settings: str) -> tuple[Rows, str]:
    job = replace(shape, batch=min(shape.batch, 8)).write_job(runner.new_folder())
    return runner.first_steps(job, SHORT_STEPS, *settings)


def fused_beside_chunked(runner: Runner, shape: Shape, precision: str) -> str:
    runner.require_gpu()
    fused, _ = short_run(runner, shape, f"precision={precision}", "attention=fused")
    chunked, _ = short_run(runner, shape, f"precision={precision}", "attention=chunked")
    for ours, plain in zip(fused, chunked, strict=True):
        for key, limit in zip(("loss", "grad_norm"), TOLERANCES[precision], strict=False):
            if None in (ours[key], plain[key]) or not math.isclose(
                ours[key], plain[key], rel_tol=limit
            ):
                raise Failure(
                    f"step {ours['step']}: {key} is {ours[key]}, and chunked {plain[key]}"
                )
    gain = min(row["seconds"] for row in chunked) / min(row["seconds"] for row in fused)
    return f"agree for {SHORT_STEPS} steps; a fused step is {gain:.2f}x as fast"


def require_same_rows(first: Rows, second: Rows) -> None:
    for one, other in zip(first, second, strict=True):
        if one | {"seconds": 0} != other | {"seconds": 0}:
            raise Failure(f"step {one['step']} differs: {one} and {other}")


def same_bits(runner: Runner, shape: Shape, precision: str) -> str:
    first, device = short_run(runner, shape, f"precision={precision}")
    second, _ = short_run(runner, shape, f"precision={precision}")
    require_same_rows(first, second)
    return f"{SHORT_STEPS} steps have the same losses and norms, on {device}"


def require_same_weights(runner: Runner, first: Path, second: Path) -> None:
    one, other = (runner.export(run) / "model.safetensors" for run in (first, second))
    if one.read_bytes() != other.read_bytes():
        raise Failure("the weights differ")
