"""The memory of a worker that trains an adapter, beside what `lockstep plan` predicts."""

import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.processes import MIB, Programs, json_from, launched, peak_so_far, wait_until
from bench.rounds import HERE, Figures, Results, Target

JOB = HERE / "llama-135m.json"
SETTINGS = ["data.sequence_length=256", "batch.micro=1", "steps=1000", "threads=1"]
LORA = "lora={rank: 16, alpha: 32}"
# Each case's number of ranks, and its settings.
CASES = {
    "All weights, bf16": (1, ["precision=bf16"]),
    "LoRA, bf16": (1, [LORA, "precision=bf16"]),
    "LoRA, fp32": (1, [LORA, "precision=fp32"]),
    "LoRA, bf16, recompute": (1, [LORA, "precision=bf16", "parallel.recompute=true"]),
    "LoRA, bf16, ZeRO-3 on 2": (2, [LORA, "precision=bf16", "parallel={data: 2, zero: 3}"]),
}


def planned(programs: Programs, settings: list[str]) -> Figures:
    flags = [f"--set={setting}" for setting in settings]
    plan = json_from(programs.product("lockstep"), "plan", JOB, "--json", *flags)
    return {"MiB": plan["total_bytes"] / MIB}


def measured(programs: Programs, ranks: int, settings: list[str]) -> Figures:
    """The largest worker's peak through an update and a checkpoint, less a standby's."""
    lockstep = programs.product("lockstep")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        coordinator, address = stack.enter_context(programs.coordinator(JOB, folder, *settings))
        command = [programs.product("lockstep-worker"), f"--coordinator={address}"]
        workers = [stack.enter_context(launched(*command)) for _ in range(ranks + 1)]
        history = partial(subprocess.check_output, [lockstep, "history", folder, "--json"])
        wait_until(history, coordinator, pause=0.5)
        json_from(lockstep, "pause", f"--run-dir={folder}", "--json")
        peaks = [peak_so_far(worker) for worker in workers]
    return {"MiB": max(peaks) - min(peaks)}


def run(programs: Programs, rounds: int) -> None:
    """Peak memory with and without LoRA on a Llama of 135M parameters, beside the plan."""
    for name, (ranks, own) in CASES.items():
        settings = [*SETTINGS, *own]
        results = Results(
            {
                "lockstep plan": partial(planned, programs, settings),
                name: partial(measured, programs, ranks, settings),
            },
            rounds,
        )
        results.table("MiB", "lockstep plan", {name: Target(most=1.1)})
