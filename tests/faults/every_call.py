"""A short resumed run, in which one chosen storage call of one process fails, waits or hangs."""

import json
import random
import shutil
import threading

from tests.faults.cluster import Cluster
from tests.faults.disk import FaultyDisk
from tests.faults.job import endless_run

PROCESSES = ["coordinator", "worker-0", "worker-1"]
MODES = ["fail", "delay", "hang"]
SETTINGS = [
    "checkpoint={every_steps: 2, keep: 1}",
    "faults={heartbeat_timeout: 1s, step_timeout: 30s}",
]


def is_whole(checkpoint):
    try:
        shards = json.loads((checkpoint / "manifest.json").read_text())["shards"]
        return all((checkpoint / one["file"]).stat().st_size == int(one["bytes"]) for one in shards)
    except OSError:
        return False


class Watchman(threading.Thread):
    """Looks again and again for a whole checkpoint, as a recovery at that moment would."""

    def __init__(self, root):
        super().__init__()
        self.root = root
        self.done = threading.Event()
        self.found_none = False

    def look(self):
        """A checkpoint may be replaced during one look, but not during each of several."""
        return any(is_whole(folder) for _ in range(3) for folder in self.root.glob("step-*"))

    def run(self):
        while not self.done.wait(0.002):
            self.found_none |= not self.look()


class Scenario:
    """The run loads the checkpoint of step 2, and then writes and prunes those of steps 4 and 6."""

    def __init__(self, folder):
        self.folder = folder
        self.run = endless_run(folder).train(*SETTINGS, "steps=2")
        for name in ("run", "shared"):
            shutil.copytree(folder / name, folder / f"{name}-at-first")
        disks = self.resume()
        self.calls = {process: len(disk.calls()) for process, disk in disks.items()}
        assert all(self.calls.values())
        self.bits = self.run.bits()

    def sample(self, seed, of_each_kind):
        draw = random.Random(seed)
        return [
            (process, call, mode)
            for process in PROCESSES
            for mode in MODES
            for call in draw.sample(range(1, self.calls[process] + 1), of_each_kind)
        ]

    def suffer(self, process, call, mode):
        """Returns whether the call was made: their number varies a little from run to run."""
        disks = self.resume(process, call, mode)
        assert self.run.bits() == self.bits, (process, call, mode)
        assert not self.run.events("checkpoint_damaged"), (process, call, mode)
        return bool(disks[process].struck())

    def resume(self, victim=None, call=0, mode=None):
        for name in ("run", "shared"):
            shutil.rmtree(self.folder / name)
            shutil.copytree(self.folder / f"{name}-at-first", self.folder / name)
        disks = {name: FaultyDisk(self.folder, self.folder / "shared", name) for name in PROCESSES}
        for name, disk in disks.items():
            disk.variables["FAULTY_CALL"] = str(call if name == victim else 0)
            disk.set(mode or "")
        watchman = Watchman(self.folder / "shared")
        watchman.start()
        cluster = Cluster(self.run, *SETTINGS, "steps=6", variables=disks["coordinator"].variables)
        try:
            for name in PROCESSES[1:]:
                # Only the first process is struck, and not one that is started in its place.
                cluster.add_worker(variables=disks[name].variables).variables = {}
            cluster.wait_for_exit(0)
        finally:
            cluster.close()
            watchman.done.set()
            watchman.join()
        assert not watchman.found_none, (victim, call, mode)
        return disks
