"""One timed training run of a job, in Lockstep or in PyTorch."""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench.processes import TORCH_ENVIRONMENT, Programs, finish, json_from, started
from bench.rounds import Figures

# PyTorch makes its moments at the end of the first step, so its heap still grows in the second.
WARM_UP_STEPS = 2


def figures_of(job: Path, seconds: list[float]) -> dict[str, float]:
    spec = json.loads(job.read_text())
    tokens = spec["batch"]["global"] * spec["data"]["sequence_length"]
    step = statistics.median(seconds[WARM_UP_STEPS:])
    return {"tokens/s": tokens / step, "step ms": step * 1e3}


def product_flops(job: Path) -> int:
    """The FLOPs of a step's GEMMs, with only the causal half of attention and no recomputation."""
    spec = json.loads(job.read_text())
    config = json.loads((job.parent / spec["model"]["from"] / "config.json").read_text())
    if config["model_type"] == "llama":
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        block = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    else:
        layers, width = config["n_layer"], config["n_embd"]
        block = 12 * width**2
    length = spec["data"]["sequence_length"]
    per_token = 6 * (layers * (block + width * length) + config["vocab_size"] * width)
    return int(spec["batch"]["global"] * length * per_token)


def products_alone(programs: Programs, job: Path) -> Figures:
    seconds = product_flops(job) / json_from(programs.bench("product-rate"))
    return figures_of(job, [seconds] * (WARM_UP_STEPS + 1))


def train_lockstep(programs: Programs, job: Path, *settings: str, workers: int = 1) -> Figures:
    """A step is the time from one durable decision to the next.

    Memory is the sum over the daemons, to the end of the final checkpoint.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        start = time.perf_counter()
        coordinator, address = stack.enter_context(
            programs.coordinator(job, Path(folder), *settings)
        )
        listening = time.perf_counter() - start
        command = [programs.product("lockstep-worker"), f"--coordinator={address}"]
        ranks = [stack.enter_context(started(*command)) for _ in range(workers)]
        peak = sum(finish(process)[1] for process in [*ranks, coordinator])
        history = stack.enter_context(
            started(programs.product("lockstep"), "history", folder, "--json")
        )
        rows = [json.loads(line) for line in finish(history)[0].splitlines()]
    if not all(row["applied"] for row in rows):
        sys.exit("a step was skipped, which would flatter the time")
    speed = figures_of(job, [row["seconds"] for row in rows])
    return speed | {"peak MiB": peak, "start ms": listening * 1e3}


def train_torch(job: Path, *flags: str, ranks: int = 1, tuned: bool = True) -> Figures:
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    environment = (TORCH_ENVIRONMENT if tuned else {}) | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "bench.torch_step", job, *flags]
        command += [f"--ranks={ranks}", f"--meet={folder}/store"]
        processes = [
            stack.enter_context(started(*command, f"--rank={rank}", environment=environment))
            for rank in range(ranks)
        ]
        outputs, peaks = zip(*map(finish, processes), strict=True)
    return figures_of(job, json.loads(outputs[0])) | {"peak MiB": sum(peaks)}
