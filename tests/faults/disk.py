"""A disk that fails, waits or hangs for the processes that are given its environment."""

import contextlib
import os
import shutil

from tests.harness import PROGRAMS

LIBRARY = PROGRAMS.parent / "tests/faults/libfaulty_disk.so"


class FaultyDisk:
    """faulty_disk.cc lists the modes. `path` is a part of the paths that are struck."""

    def __init__(self, scratch, path, name="disk"):
        self.switch = scratch / f"{name}.switch"
        self.log = scratch / f"{name}.calls"
        self.log.write_text("")
        self.variables = {
            "LD_PRELOAD": str(LIBRARY),
            "FAULTY_PATH": str(path),
            "FAULTY_SWITCH": str(self.switch),
            "FAULTY_LOG": str(self.log),
        }

    def environment(self):
        return os.environ | self.variables

    def set(self, mode):
        self.switch.write_text(mode)

    def heal(self):
        self.switch.unlink(missing_ok=True)

    @contextlib.contextmanager
    def does(self, mode):
        self.set(mode)
        yield
        self.heal()

    def calls(self):
        return self.log.read_text().split()

    def struck(self):
        return [call for call in self.calls() if call.startswith("!")]


@contextlib.contextmanager
def emptied(folder):
    """An empty folder has its place meanwhile, as when every host has lost its mount."""
    away = folder.rename(folder.with_suffix(".away"))
    folder.mkdir(exist_ok=True)
    yield
    shutil.rmtree(folder)
    away.rename(folder)
