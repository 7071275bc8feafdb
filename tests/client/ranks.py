"""Runs a function as each rank of a PyTorch job, and has the model that the tests train."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback

import torch
import torch._dynamo  # The first optimizer imports it, which each rank would otherwise wait for.
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.harness import free_address

FORK = multiprocessing.get_context("fork")
PATIENCE = int(os.environ.get("RANK_PATIENCE", "120"))


class Ranks:
    """Forked processes, each with its rank in a Gloo group. A rank's result is its return value,
    or the exception that it raised."""

    def __init__(self, function, world_size):
        address = free_address()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = FORK.Pipe(duplex=False)
            process = FORK.Process(
                target=as_rank, args=(function, rank, world_size, address, theirs)
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def result(self, rank):
        assert self.pipes[rank].poll(PATIENCE), f"rank {rank} hangs"
        return self.pipes[rank].recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def as_rank(function, rank, world_size, address, pipe):
    faulthandler.dump_traceback_later(PATIENCE - 2, file=sys.__stderr__)
    torch.set_num_threads(1)
    if world_size > 1:
        dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=world_size)
    try:
        result = function(rank)
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    gc.collect()  # A forked process runs no exit handlers, so its scalers leave the run here.
    pipe.send(result)
    os._exit(0)


def outcomes(function, world_size=1):
    with Ranks(function, world_size) as ranks:
        return [ranks.result(rank) for rank in range(world_size)]


def results(function, world_size=1):
    found = outcomes(function, world_size)
    for one in found:
        if isinstance(one, Exception):
            raise one
    return found


class Classifier(torch.nn.Module):
    """A convolution and a gated MLP, which are none of Lockstep's own families."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = torch.nn.Conv1d(3, 4, 3, padding=1)
        self.norm = torch.nn.LayerNorm(24)
        self.up = torch.nn.Linear(24, 32)
        self.down = torch.nn.Linear(32, 24)
        self.head = torch.nn.Linear(24, 5)

    def forward(self, inputs):
        hidden = self.convolution(inputs).flatten(1)
        hidden = hidden + self.down(self.up(self.norm(hidden)).relu())
        return self.head(hidden)


def model_under(layout):
    model = Classifier()
    if layout == "fsdp":
        fully_shard(model.up)
        return fully_shard(model)
    return DistributedDataParallel(model) if layout == "ddp" else model


def loss_of(model, step, rank=0, precision=torch.float32, garbage=False):
    random = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(32, 3, 6, generator=random)
    labels = inputs[:, 0, :5].argmax(1)
    if garbage:
        inputs, labels = 300 * inputs, labels.roll(1)
    with torch.autocast("cpu", precision, enabled=precision != torch.float32):
        return torch.nn.functional.cross_entropy(model(inputs), labels)


def step_with(scaler, optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in whole]).tolist()
