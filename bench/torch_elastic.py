"""The peer of the recovery benchmark: DDP under torchrun, which resumes from its checkpoint.

Rank 0 prints each step's number and its pid.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from bench.torch_models import load_job


def main(job_file: Path, batch: int, folder: Path, checkpoint_step: int) -> None:
    # A restart would otherwise find the addresses that the dead ranks left in the agent's store.
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    fresh = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=fresh, rank=rank, world_size=ranks)

    job, model, vocabulary = load_job(job_file)
    optimizer = torch.optim.AdamW(model.parameters, lr=3e-4, betas=(0.9, 0.95), fused=True)
    checkpoint, first = folder / "checkpoint.pt", 1
    if checkpoint.exists():
        weights, moments = torch.load(checkpoint, mmap=True)
        model.modules.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        first = checkpoint_step + 1
    replica = nn.parallel.DistributedDataParallel(model.modules, gradient_as_bucket_view=True)
    shape = (batch // ranks, job["data"]["sequence_length"] + 1)
    for step in itertools.count(first):
        optimizer.zero_grad()
        replica(torch.randint(vocabulary, shape)).backward()
        nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        if (
            rank == 0
        ):  # The step is reported before the update, which is when Lockstep records its decision.
            print(step, os.getpid(), flush=True)
        optimizer.step()
        if rank == 0 and step == checkpoint_step:
            torch.save((model.modules.state_dict(), optimizer.state_dict()), checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
