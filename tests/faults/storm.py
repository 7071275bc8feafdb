"""Strikes a run on three hosts with signals, partitions and storage faults, often two at once."""

import contextlib
import functools
import random
import signal
import time
from collections import Counter

from tests.faults.disk import FaultyDisk
from tests.faults.every_call import Watchman

SIGNALS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
SETTINGS = [
    "faults={heartbeat_timeout: 1s, step_timeout: 1m, grace_period: 2s, max_restarts: 100}",
    "checkpoint.every_steps=10",
]


class Storm:
    """The run has three workers, each on a host of its own. Those that hold no rank stand by."""

    def __init__(self, start, network, folder, seed, settings=()):
        self.network = network
        self.folder = folder
        self.random = random.Random(seed)
        self.hosts = [network.add(name) for name in "abc"]
        self.disks = [FaultyDisk(folder, folder / "shared", f"disk{n}") for n in range(4)]
        self.cluster = start(
            *SETTINGS, *settings, network=network, hosts=[], variables=self.disks[0].variables
        )
        for host, disk in zip(self.hosts, self.disks[1:], strict=True):
            self.cluster.add_worker(host, disk.variables)
        self.struck = Counter()

        partial = functools.partial
        self.signals = {
            f"{number.name} to {victims}": partial(self.send, number, victims)
            for number in SIGNALS
            for victims in ("a worker", "the coordinator", "all")
        }
        self.others = {
            "a host cut off from its peers": partial(self.cut, peers=2),
            "two hosts cut off from each other": partial(self.cut, peers=1),
            "a host cut off from the coordinator": partial(self.cut, peers=0, hub=True),
            "a host cut off from all": partial(self.cut, peers=2, hub=True),
            "a host without the checkpoints' mount": partial(self.unmount, "shared"),
            "a host without the data's mount": partial(self.unmount, "data"),
        } | {
            f"storage calls {mode} in {where}": partial(self.spoil_storage, mode, count)
            for mode in ("fail", "delay", "hang")
            for where, count in (("one process", 1), ("all", len(self.disks)))
        }

    def rage(self, faults):
        self.cluster.advance(1)
        self.cluster.wait_for(lambda: self.cluster.run.events("checkpoint"))
        watchman = Watchman(self.folder / "shared")
        watchman.start()
        try:
            while (left := faults - self.struck.total()) > 0:
                self.strike(
                    self.random.choice(
                        [[self.signals], [self.others], [self.others, self.signals]]
                    )[:left]
                )
                self.cluster.advance(2)
        finally:
            watchman.done.set()
            watchman.join()
        assert not watchman.found_none
        self.cluster.stop()

    def strike(self, kinds):
        """One fault in four lasts long enough for a timeout to pass."""
        with contextlib.ExitStack() as faults:
            for kind in kinds:
                name = self.random.choice(list(kind))
                faults.enter_context(kind[name]())
                self.struck[name] += 1
                time.sleep(self.random.uniform(0, 0.1))
            if len(kinds) > 1 or not name.startswith(("SIGKILL", "SIGTERM")):
                time.sleep(self.random.choice([0.1, 0.1, 0.5, 1.6]))

    @contextlib.contextmanager
    def send(self, number, victims):
        daemons = {
            "a worker": [self.random.choice(self.cluster.workers)],
            "the coordinator": [self.cluster.coordinator],
            "all": [self.cluster.coordinator, *self.cluster.workers],
        }[victims]
        processes = [daemon.process for daemon in daemons]
        for process in processes:
            process.send_signal(number)
        yield
        for process in processes:
            process.send_signal(signal.SIGCONT)

    def cut(self, peers, hub=False):
        host, *others = self.random.sample(self.hosts, 1 + peers)
        return self.network.cut(host, *others, *([self.network.hub] if hub else []))

    def unmount(self, name):
        return self.random.choice(self.hosts).without(self.folder / name)

    @contextlib.contextmanager
    def spoil_storage(self, mode, count):
        with contextlib.ExitStack() as spoiled:
            for disk in self.random.sample(self.disks, count):
                spoiled.enter_context(disk.does(mode))
            yield

    def report(self):
        run = self.cluster.run
        events = Counter(event["kind"] for event in run.events())
        causes = Counter(f"recoveries from {cause}" for cause, _ in run.recoveries())
        sources = Counter(f"recoveries with source {e['source']}" for e in run.events("recovery"))
        counts = [
            item for kind in (self.struck, causes, sources, events) for item in sorted(kind.items())
        ]
        return "\n".join(
            f"{count:7} {name}" for name, count in [("steps", self.cluster.step()), *counts]
        )
