"""The rows that show whether the GPU computes the right thing, and the same thing every time."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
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


def kill_and_recover(runner: Runner, precision: str, steps: int, replicas: int) -> str:
    job = REFERENCE / "llama/job.json"
    settings = [
        f"precision={precision}",
        f"steps={steps}",
        f"checkpoint.every_steps={steps // 8}",
        f"parallel.data={replicas}",
        *CASE_SETTINGS,
    ]
    with runner.train(job, *settings) as calm:
        runner.finish(calm.process)
    with runner.train(job, *settings) as killed:
        runner.await_steps(killed, steps // 4)
        events = runner.history(killed.folder, "--events")
        os.kill(
            next(event["worker"]["pid"] for event in events if event["kind"] == "join"),
            signal.SIGKILL,
        )
        runner.finish(killed.process)
    recoveries = [
        event for event in runner.history(killed.folder, "--events") if event["kind"] == "recovery"
    ]
    if not recoveries:
        raise Failure("the run had ended before the kill")
    if replicas > 1 and recoveries[0]["source"] != "peer":
        raise Failure(f"it did not heal: {recoveries[0]['message']}")
    require_same_rows(runner.history(calm.folder), runner.history(killed.folder))
    if (
        len(
            {
                (runner.export(run.folder) / "model.safetensors").read_bytes()
                for run in (calm, killed)
            }
        )
        > 1
    ):
        raise Failure("the weights differ")
    return f"the same bits, with {recoveries[0]['steps_redone']} steps redone"


def nccl_on_one_card(runner: Runner, precision: str, layout: str) -> str:
    """NCCL refuses two ranks on one GPU of one host, so each worker claims a host of its own.

    They then talk over loopback sockets. NVIDIA does not support that.
    """
    runner.require_gpu()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folder = runner.new_folder()
    flags = runner.flags(
        f"precision={precision}", f"parallel={layout}", "faults.max_restarts=0", *CASE_SETTINGS
    )
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(
            runner.start(
                runner.programs / "lockstep-coordinator",
                "--job",
                REFERENCE / "gpt2/job.json",
                "--run-dir",
                folder,
                "--listen",
                address,
                "--metrics-listen",
                "127.0.0.1:0",
                *flags,
            )
        )
        for host in ("first", "second"):
            stack.enter_context(
                runner.start(
                    runner.programs / "lockstep-worker",
                    "--coordinator",
                    address,
                    CUDA_VISIBLE_DEVICES=card,
                    NCCL_HOSTID=host,
                    NCCL_SOCKET_IFNAME="lo",
                    NCCL_IB_DISABLE="1",
                )
            )
        runner.finish(coordinator)
    start = next(event for event in runner.history(folder, "--events") if event["kind"] == "start")
    if "staged" in start["message"]:
        raise Failure(f"NCCL was not used: {start['message']}")
    compare_with_case(runner, folder, "gpt2", precision)
    return "matches, over NCCL"
