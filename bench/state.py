"""Times the passes over the whole training state: scan and update, and a checkpoint."""

import statistics
import sys
import tempfile
from functools import partial

from bench.processes import TORCH_ENVIRONMENT, Programs, json_from
from bench.rounds import JOB, Figures, Results, Target

TAIL_PARAMETERS = 30_000_000


def torch_ms(*arguments: object) -> float:
    command = [sys.executable, "-m", "bench.torch_state", *arguments]
    return float(json_from(*command, environment=TORCH_ENVIRONMENT)) * 1e3


def passes(programs: Programs, gradients: str) -> Figures:
    found = json_from(programs.bench("optimizer-passes"), "cpu", TAIL_PARAMETERS, gradients)
    return {
        "tails/s": 1 / found["passes_seconds"],
        "GB/s": found["passes_bytes_per_second"] / 1e9,
        "memory GB/s": max(found["copy_bytes_per_second"], found["add_bytes_per_second"]) / 1e9,
    }


def run_tail(programs: Programs, rounds: int) -> None:
    """Scan + update of 30M parameters, beside PyTorch's separate passes."""
    ours = ["Lockstep, fp16 gradients", "Lockstep, fp32 gradients"]
    results = Results(
        {
            "PyTorch, fp16 gradients": lambda: {"tails/s": 1e3 / torch_ms("tail", TAIL_PARAMETERS)},
            ours[0]: partial(passes, programs, "fp16"),
            ours[1]: partial(passes, programs, "fp32"),
        },
        rounds,
    )
    results.table("tails/s", "PyTorch, fp16 gradients", dict.fromkeys(ours, Target(least=2.2)))
    peer = "The faster of a copy and a sum"
    results.rounds[peer] = [{"GB/s": rate} for rate in results.of(ours[0], "memory GB/s")]
    results.table("GB/s", peer, dict.fromkeys(ours, Target(least=0.85)))


def pause(programs: Programs, *settings: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--set={setting}" for setting in settings]
        found = json_from(programs.bench("checkpoint-pause"), JOB, folder, *flags)
    return {
        "pause ms": statistics.median(found["pauses"]) * 1e3,
        "first ms": found["pauses"][0] * 1e3,
        "lost ms": statistics.median(found["losses"]) * 1e3,
    }


def torch_save(parameters: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return dict.fromkeys(
            ["pause ms", "first ms", "lost ms"], torch_ms("save", parameters, folder)
        )


def run_checkpoint(programs: Programs, rounds: int) -> None:
    """How long training pauses for a checkpoint and for a run's first, and the total time lost."""
    parameters = json_from(programs.product("lockstep"), "plan", JOB, "--json")["parameters"]
    results = Results(
        {
            "torch.save": partial(torch_save, parameters),
            "Lockstep": partial(pause, programs),
            "Lockstep, from a copy": partial(pause, programs, "checkpoint.copy=true"),
        },
        rounds,
    )
    results.table("pause ms", "torch.save", dict.fromkeys(results.names("Lock"), Target(most=0.2)))
    results.table("first ms", "torch.save")
    results.table("lost ms", "torch.save")
