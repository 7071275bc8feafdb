"""What the coordinator costs: the vote beside Gloo's all-reduces, and beside a bare gRPC echo."""

import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench.processes import Process, Programs, finish, json_from, peak_so_far, started
from bench.rounds import JOB, NOISE, Figures, Results, Target

WARM_UP_VOTES = 5


def job_for(workers: int) -> list[str]:
    """Simulated workers write no checkpoint, and a crowd of them sends no heartbeats."""
    return [
        f"parallel.data={workers}",
        f"batch.global={workers}",
        "steps=100000000",
        "checkpoint.every_steps=0",
        "faults.heartbeat_timeout=10m",
    ]


@contextmanager
def new_coordinator(programs: Programs, workers: int) -> Iterator[tuple[Process, str]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        programs.coordinator(JOB, Path(folder), *job_for(workers)) as coordinator,
    ):
        yield coordinator


def percentiles(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds[WARM_UP_VOTES:], n=100, method="inclusive")
    return {"p50 ms": cuts[49] * 1e3, "p99 ms": cuts[98] * 1e3}


@contextmanager
def new_echo(programs: Programs) -> Iterator[tuple[Process, str]]:
    with started(programs.bench("stream-crowd"), "serve") as server:
        yield server, f"127.0.0.1:{server.stdout.readline().strip() if server.stdout else ''}"


def agree(programs: Programs, way: str, workers: int = 8, votes: int = 2000) -> Figures:
    with ExitStack() as stack:
        if way == "coordinator":
            _, where = stack.enter_context(new_coordinator(programs, workers))
        elif way == "echo":
            _, where = stack.enter_context(new_echo(programs))
        else:
            where = stack.enter_context(tempfile.TemporaryDirectory())
        commands = [
            [programs.bench("stream-crowd"), way, where, 1, votes]
            if way == "echo"
            else [programs.bench("voter"), way, where, rank, workers, votes]
            for rank in range(workers)
        ]
        voters = [stack.enter_context(started(*command)) for command in commands]
        return percentiles(json.loads(finish(voters[0])[0]))


def run_eight(programs: Programs, rounds: int) -> None:
    """Vote to decision at 8 workers, each a process, durable write included."""
    ways = {
        "Gloo, ring": "ring",
        "Gloo, bcube": "bcube",
        "Lockstep": "coordinator",
        "gRPC echo, with no wait for others": "echo",
    }
    results = Results({name: partial(agree, programs, way) for name, way in ways.items()}, rounds)
    peer = results.least("Gloo", "p50 ms")
    results.table("p50 ms", peer, {"Lockstep": Target(most=1)})
    results.table("p99 ms", peer)


def synced_writes(count: int) -> list[float]:
    """Each overwrites one block, which is the cheapest write that is durable."""
    seconds = []
    with tempfile.TemporaryFile() as file:
        for number in range(count):
            start = time.perf_counter()
            os.pwrite(file.fileno(), number.to_bytes(4096), 0)
            os.fdatasync(file.fileno())
            seconds.append(time.perf_counter() - start)
    return seconds


def crowd_on_echo(programs: Programs, streams: int, votes: int) -> Figures:
    with new_echo(programs) as (server, address):
        seconds = json_from(programs.bench("stream-crowd"), "echo", address, streams, votes)
        peak = peak_so_far(server)
    both = zip(seconds, synced_writes(votes), strict=True)
    return percentiles([echo + write for echo, write in both]) | {"peak MiB": peak}


def crowd_on_coordinator(programs: Programs, streams: int, votes: int) -> Figures:
    with new_coordinator(programs, streams) as (server, address):
        seconds = json_from(programs.bench("stream-crowd"), "coordinator", address, streams, votes)
        return percentiles(seconds) | {"peak MiB": peak_so_far(server)}


def run_crowds(programs: Programs, rounds: int) -> None:
    """A vote round of simulated workers, beside an echo on as many streams and a synced write."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    each = Results({}, 0)
    for streams, votes in ((64, 1000), (1024, 200), (4096, 105)):
        peer, ours = f"Echo and write, {streams} streams", f"Lockstep, {streams} workers"
        contenders = {
            peer: partial(crowd_on_echo, programs, streams, votes),
            ours: partial(crowd_on_coordinator, programs, streams, votes),
        }
        results = Results(contenders, rounds)
        for figure in ("p50 ms", "p99 ms"):
            results.table(figure, peer, {ours: Target(most=1.5)})
        results.table("peak MiB", peer)
        each.rounds[ours] = [
            {
                "us a worker": one["p50 ms"] * 1e3 / streams,
                "KiB a worker": one["peak MiB"] * 1024 / streams,
            }
            for one in results.rounds[ours]
        ]
    _, middle, largest = each.rounds
    for figure in ("us a worker", "KiB a worker"):
        each.table(figure, middle, {largest: Target(most=NOISE)})
