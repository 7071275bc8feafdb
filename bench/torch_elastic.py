"""A worker of DDP under torchrun, which resumes from its last checkpoint after a restart.

Rank 0 writes the checkpoints and reports the steps. Each rank leaves its pid in a file.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

from bench.step_reports import Report, ReportFile
from bench.torch_models import load_job
from bench.torch_store import HOST


def main(job_file: Path, batch: int, folder: Path, store_port: int, checkpoint_every: int) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    (folder / f"rank-{rank}.pid").write_text(str(os.getpid()))
    # Without a prefix, a restart would find the addresses that the dead ranks left in the store.
    store = distributed.TCPStore(HOST, store_port)
    fresh = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=fresh, rank=rank, world_size=ranks)

    job, model, vocabulary = load_job(job_file)
    optimizer = torch.optim.AdamW(model.parameters, lr=3e-4, betas=(0.9, 0.95), fused=True)
    checkpoint, saved_step = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved_step, weights, moments = torch.load(checkpoint, mmap=True)
        model.modules.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = nn.parallel.DistributedDataParallel(model.modules, gradient_as_bucket_view=True)
    shape = (batch // ranks, job["data"]["sequence_length"] + 1)
    reports, saving_seconds = ReportFile(folder), 0.0
    for step in itertools.count(saved_step + 1):
        optimizer.zero_grad()
        replica(torch.randint(vocabulary, shape)).backward()
        nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        # The step is reported before the update, which is when Lockstep records its decision.
        if rank == 0:
            settled = step > saved_step + 2  # DDP rebuilds its buckets in its second step.
            reports.append(Report(step, time.monotonic(), step * batch, settled, saving_seconds))
        optimizer.step()
        saving_seconds = 0.0
        if rank == 0 and step % checkpoint_every == 0:
            began = time.monotonic()
            unfinished = checkpoint.with_suffix(".tmp")
            torch.save((step, model.modules.state_dict(), optimizer.state_dict()), unfinished)
            unfinished.replace(checkpoint)
            saving_seconds = time.monotonic() - began


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
