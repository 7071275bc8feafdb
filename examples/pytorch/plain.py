"""Trains an LSTM, which Lockstep does not implement, with Lockstep's scaler.

    python plain.py --run-dir runs/lstm
    torchrun --nproc-per-node 2 plain.py --run-dir runs/lstm [--fsdp]

Run it again with more --steps, or kill it on the way, and it goes on from its checkpoint.
"""

import argparse
import os
import textwrap
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import lockstep.torch

# The model learns to continue Python's own source.
TEXT = torch.tensor(list(Path(textwrap.__file__).read_bytes()))


class CharacterModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, width)
        self.cell = torch.nn.LSTMCell(width, width)
        self.head = torch.nn.Linear(width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for column in self.embedding(text).unbind(1):
            state = self.cell(column, state)
            outputs.append(state[0])
        return self.head(torch.stack(outputs, 1))


def batch_of(step: int, rank: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(1000 * step + rank)
    starts = torch.randint(len(TEXT) - 17, (16, 1), generator=random)
    return TEXT[starts + torch.arange(17)]


def join_process_group(backend: str) -> None:
    # torchrun's store outlives a restart, and new ranks would find the old ones' addresses in it.
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--fsdp", action="store_true")
    flags = parser.parse_args()

    rank, device = int(os.environ.get("RANK", "0")), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.manual_seed(0)
    model = CharacterModel().to(device)
    if "RANK" in os.environ:
        join_process_group("nccl" if device == "cuda" else "gloo")
        model = (fully_shard if flags.fsdp else torch.nn.parallel.DistributedDataParallel)(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    # The scale starts too high, so that the first steps overflow and the record has skips.
    scaler = lockstep.torch.GradScaler(
        device, init_scale=2.0**22, model=model, clip_norm=1.0, run_dir=flags.run_dir
    )

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scaler": scaler.state_dict()}

    if saved := sorted(flags.run_dir.glob("saved/*/.metadata")):
        loaded = state()
        dcp.load(loaded, checkpoint_id=saved[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        scaler.load_state_dict(loaded["scaler"])
    else:
        # The weights start anew, so a record of an earlier attempt goes back to its start too.
        scaler.load_state_dict(scaler.state_dict())

    for step in range(scaler.state_dict()["step"] + 1, flags.steps + 1):
        batch = batch_of(step, rank).to(device)
        with torch.autocast(device, torch.float16):
            loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        if rank == 0 and scaler.decision and not scaler.decision.applied:
            print(f"step {step} was skipped: {scaler.decision.reason}")
        if step % 20 == 0:
            dcp.save(state(), checkpoint_id=flags.run_dir / f"saved/{step:08}")
            if rank == 0:
                print(f"step {step}: loss {loss.item():.3f}, scale {scaler.get_scale():g}")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
