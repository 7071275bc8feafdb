"""Keeps a dataset's files nameless until all are whole, so that even SIGKILL leaves none."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from lockstep.errors import BadInput, cannot_write
from lockstep.prepare.signals import ignore_stop_signals

# The .bin file is the last to come and the first to go, since alone it passes for nanoGPT's format.
KINDS = ("rows", "meta", "mask", "idx", "bin")


def open_nameless(folder: Path) -> IO[bytes]:
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    except (OSError, AttributeError):  # NFS has no O_TMPFILE, nor has any system but Linux.
        return tempfile.TemporaryFile(dir=folder)


def give_name(file: IO[bytes], path: Path) -> None:
    """Puts the file on the disk as `path`. It is copied, unless it was opened with O_TMPFILE."""
    file.flush()
    path.unlink(missing_ok=True)
    try:
        # The absolute path overrides src_dir_fd, without which Python does not follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())
    else:
        os.fsync(file.fileno())


def discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, close() fails to flush what nobody needs.
        file.close()


class OutputFiles:
    """The files of the dataset `prefix`, and one for scratch. `stack` closes them."""

    def __init__(self, prefix: str, stack: ExitStack) -> None:
        self.prefix = prefix
        self.folder = self.path("bin").parent
        self.files: dict[str, IO[bytes]] = {}
        try:
            for kind in (*KINDS, "scratch"):
                self.files[kind] = open_nameless(self.folder)
                stack.callback(discard, self.files[kind])
            for kind in KINDS:
                self.check_names(kind)
        except OSError as error:
            raise BadInput(cannot_write(prefix, error)) from None

    def path(self, kind: str, stage: str = "") -> Path:
        return Path(f"{self.prefix}.{kind}{stage}")

    def check_names(self, kind: str) -> None:
        """Refuses at the start a name that publish() could not use at the end."""
        for stage in ("", ".partial", ".earlier"):
            with suppress(FileNotFoundError):
                self.path(kind, stage).lstat()  # This fails if the name is too long.
            if self.path(kind, stage).is_dir():
                raise BadInput(f"{self.path(kind, stage)}: is a folder. Choose another name.")

    def publish(self, kinds: list[str]) -> None:
        """Replaces any dataset of this name with these files. An error puts the old one back."""
        with ExitStack() as undo:
            for kind in kinds:
                undo.callback(self.path(kind, ".partial").unlink, missing_ok=True)
                give_name(self.files[kind], self.path(kind, ".partial"))
            ignore_stop_signals()  # The program now ends as if the signal had come too late.
            renames = [
                (self.path(kind), self.path(kind, ".earlier"))
                for kind in reversed(KINDS)
                if os.path.lexists(self.path(kind))
            ]
            renames += [(self.path(kind, ".partial"), self.path(kind)) for kind in kinds]
            for source, target in renames:
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
        for kind in KINDS:
            for stage in (".earlier", ".partial"):  # A run that was killed may have left either.
                with suppress(OSError):
                    self.path(kind, stage).unlink()
