"""The daemons of a run, started by hand and restarted as Kubernetes would."""

import contextlib
import json
import os
import sqlite3
import subprocess
import threading
import time

from tests.harness import PROGRAMS, free_address, wait_until

RESTART_PAUSE = 0.1


class Daemon:
    def __init__(self, command, log, host=None, variables=None):
        self.command = [*(host.enter if host else []), *map(str, command)]
        self.log = log
        self.variables = variables or {}
        self.exits = []
        self.start()

    def start(self):
        self.started = time.monotonic()
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=os.environ | self.variables
            )

    def restart_if(self, wanted):
        code = self.process.poll()
        if code is not None and wanted(code) and time.monotonic() > self.started + RESTART_PAUSE:
            self.exits.append(code)
            self.start()

    def kill(self):
        self.process.kill()

    def said(self):
        return self.log.read_text(errors="surrogateescape")


class Cluster:
    """With a `network`, the coordinator runs on its hub."""

    def __init__(self, run, *settings, network=None, variables=None, flags=()):
        self.run = run
        self.hub = network.hub if network else None
        self.port = free_address().partition(":")[2]
        self.address = f"{self.hub.address if network else '127.0.0.1'}:{self.port}"
        listen = f"0.0.0.0:{self.port}" if network else self.address
        arguments = [*run.coordinator_arguments(listen, *settings), "--insecure", *flags]
        self.coordinator = Daemon(
            [PROGRAMS / "lockstep-coordinator", *arguments],
            run.folder.with_suffix(".log"),
            self.hub,
            variables,
        )
        self.workers = []
        self.closing = threading.Event()
        self.restarter = threading.Thread(target=self.keep_restarting)
        self.restarter.start()

    def add_worker(self, host=None, variables=None, flags=(), programs=PROGRAMS):
        """Returns once it has started, and not once it has joined."""
        command = [programs / "lockstep-worker", *(flags or ["--coordinator", self.address])]
        log = self.run.folder.with_suffix(f".worker{len(self.workers)}.log")
        self.workers.append(Daemon(command, log, host, variables))
        return self.workers[-1]

    def can_go_on(self, coordinators_code):
        last_line = self.coordinator.said().rstrip().rpartition("\n")[2]
        return coordinators_code < 0 or (coordinators_code == 1 and "by a signal" in last_line)

    def exit_code(self):
        """None while the run goes on."""
        code = self.coordinator.process.poll()
        return None if code is None or self.can_go_on(code) else code

    def keep_restarting(self):
        while not self.closing.wait(0.02) and self.exit_code() is None:
            self.coordinator.restart_if(self.can_go_on)
            for worker in self.workers:
                worker.restart_if(lambda code: code < 0 or code == 1)

    def step(self):
        """The last one in the record. This is far quicker than `lockstep history`."""
        address = f"{(self.run.folder / 'record.sqlite').as_uri()}?mode=ro"
        try:
            with contextlib.closing(sqlite3.connect(address, uri=True)) as record:
                return record.execute("SELECT max(step) FROM steps").fetchone()[0] or 0
        except sqlite3.Error:
            return 0

    def wait_for(self, condition, seconds=60):
        def holds():
            ended = self.exit_code() is not None
            value = condition()
            assert value or not ended, self.coordinator.said()[-2000:]
            return value

        return wait_until(holds, seconds)

    def advance(self, steps):
        goal = self.step() + steps
        self.wait_for(lambda: self.step() >= goal)

    def ask(self, *words):
        """Runs an operator's command on the coordinator's host."""
        command = [PROGRAMS / "lockstep", *words, "--run-dir", self.run.folder, "--json"]
        enter = self.hub.enter if self.hub else []
        return json.loads(subprocess.check_output([*enter, *command], timeout=120))

    def wait_for_exit(self, code, seconds=60):
        wait_until(lambda: self.exit_code() is not None, seconds)
        assert self.exit_code() == code, self.coordinator.said()[-2000:]
        return self.coordinator.said().splitlines()[-1]

    def stop(self):
        self.wait_for(lambda: self.ask("status")["state"] == "training")
        self.ask("stop")
        self.wait_for_exit(0)

    def lost_hosts(self):
        return [loss["worker"]["host"] for loss in self.run.events("loss") if "worker" in loss]

    def close(self):
        self.closing.set()
        self.restarter.join()
        for daemon in [self.coordinator, *self.workers]:
            daemon.kill()
            daemon.process.wait()
