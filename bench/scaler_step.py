"""Times a DDP step with Lockstep's scaler and with PyTorch's, in turns in the same two ranks.

It prints a JSON object with each scaler's median seconds, and the median ratio within a turn.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn

import lockstep.torch
from bench.torch_models import load_job

RANKS = 2
WARM_UP_STEPS = 3


def step_of(arguments: argparse.Namespace, run_dir: Path | None) -> Callable[[], None]:
    """Without a run folder, the step is with PyTorch's scaler and clipping."""
    device = arguments.device
    job, model, vocabulary = load_job(arguments.job, device)
    ddp = nn.parallel.DistributedDataParallel(model.modules, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters, lr=3e-4, fused=True)
    scaler = (
        lockstep.torch.GradScaler(device, 1024, model=ddp, clip_norm=1.0, run_dir=run_dir)
        if run_dir
        else torch.amp.GradScaler(device, 1024)
    )
    shape = (arguments.micro or job["batch"]["global"] // RANKS, job["data"]["sequence_length"] + 1)

    def step() -> None:
        optimizer.zero_grad()
        # Most CPUs emulate fp16, and so slow a step would hide what a scaler costs.
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            loss = ddp(torch.randint(vocabulary, shape, device=device))
        scaler.scale(loss).backward()
        if not run_dir:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if run_dir and scaler.decision and not scaler.decision.applied:
            raise RuntimeError("a step was skipped, which would flatter the time")

    return step


def rank_main(rank: int, arguments: argparse.Namespace, scratch: Path) -> None:
    gpus = torch.cuda.device_count() if arguments.device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(rank % gpus)
    torch.set_num_threads(1)
    backend = "nccl" if gpus >= RANKS else "gloo"
    distributed.init_process_group(backend, f"file://{scratch}/meet", rank=rank, world_size=RANKS)
    steps = {"stock": step_of(arguments, None), "lockstep": step_of(arguments, scratch / "run")}

    def synchronize() -> float:
        if gpus:
            torch.cuda.synchronize()
        distributed.barrier()
        return time.perf_counter()

    # A turn has several steps, since on a GPU the stock scaler lets the host run ahead.
    turn = 4 if gpus else 1
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(-WARM_UP_STEPS, arguments.turns):
        for name in sorted(steps, reverse=number % 2 == 1):
            start = synchronize()
            for _ in range(turn):
                steps[name]()
            if number >= 0:
                seconds[name].append((synchronize() - start) / turn)
    if rank == 0:
        pairs = zip(seconds["lockstep"], seconds["stock"], strict=True)
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        print(json.dumps(medians | {"ratio": ratio, "backend": backend}))
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--micro", type=int, help="sequences on each rank (half of the batch)")
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(rank_main, (arguments, Path(scratch)), nprocs=RANKS)


if __name__ == "__main__":
    main()
