"""Strikes a live `lockstep train` with random signals, aimed at the moments that matter."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from http.client import HTTPException

from tests.harness import children_of

SIGNALS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
PAIRS = list(itertools.product(SIGNALS, ["worker", "coordinator", "all"]))
MOMENTS = ["at any time", "during a checkpoint", "during catch-up"]
HEARTBEAT_TIMEOUT = 1.0
SETTINGS = [
    f"faults={{heartbeat_timeout: {HEARTBEAT_TIMEOUT}s, coordinator_outage: 20s}}",
    "faults.max_restarts=100",
    "precision=fp16",
    "loss_scale={initial: 65536, growth_interval: 7}",
    "checkpoint={every_steps: 20, keep: 2}",
]


class Chaos:
    def __init__(self, run, train, seed):
        self.run = run
        self.train = train
        self.random = random.Random(seed)
        self.struck = Counter()
        self.thaws = []

    def strike(self, faults):
        """Deals from a shuffled deck, so that 14 faults have every signal for every victim."""
        self.wait_for(lambda: self.metric("step") >= 2)
        self.send(signal.SIGKILL, "worker", "before the first checkpoint")
        self.send(*self.random.choice(PAIRS), "before the first checkpoint")
        deck = []
        for moment in itertools.cycle(MOMENTS):
            if sum(self.struck.values()) >= faults:
                break
            deck = deck or self.random.sample(PAIRS, k=len(PAIRS))
            self.wait_until_it_is(moment)
            self.send(*deck.pop(), moment)
        for thaw in self.thaws:
            thaw.join()

    def wait_until_it_is(self, moment):
        if moment == "during a checkpoint":
            known = set(self.run.checkpoints())
            self.wait_for(
                lambda: any(
                    not (new / "manifest.json").exists()
                    for new in set(self.run.checkpoints()) - known
                )
            )
        elif moment == "during catch-up":
            self.start_a_catch_up()
        else:
            time.sleep(self.random.uniform(0, 0.5))

    def start_a_catch_up(self):
        """Kills every worker, since a survivor might heal the others."""
        step = self.wait_for(lambda: self.metric("step"))
        self.wait_for(lambda: (now := self.metric("step")) > step and 8 <= now % 20 <= 14)
        redone = self.metric("steps_redone_total")
        self.send(signal.SIGKILL, "worker", "to start a catch-up", every=True)
        self.wait_for(
            lambda: self.metric("steps_redone_total") > redone or self.metric("step") > step + 60
        )
        if self.metric("steps_redone_total") <= redone:  # A checkpoint had just been committed.
            self.start_a_catch_up()

    def send(self, number, victim, moment, every=False):
        def candidates():
            return [
                pid
                for pid, name in children_of(self.train).items()
                if victim == "all" or name.endswith(victim)
            ]

        pids = self.wait_for(candidates)
        for pid in pids if every or victim == "all" else [self.random.choice(pids)]:
            self.signal(pid, number)
            if number == signal.SIGSTOP:
                pause = self.random.uniform(0, 2 * HEARTBEAT_TIMEOUT)
                self.thaws.append(threading.Timer(pause, self.signal, [pid, signal.SIGCONT]))
                self.thaws[-1].start()
        self.struck[number.name, victim, moment] += 1

    def signal(self, pid, number):
        with contextlib.suppress(ProcessLookupError):
            if pid in children_of(self.train):
                os.kill(pid, number)

    def metric(self, name):
        """0 while there is no coordinator to ask."""
        try:
            return self.run.metrics()[name]
        except (OSError, HTTPException):
            return 0

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not (value := condition()):
            assert self.train.poll() is None, "the run ended before the faults did"
            assert time.monotonic() < deadline, "the run is stuck"
            time.sleep(0.002)
        return value
