"""usage: python -m lockstep.tensorboard FOLDER START_TIME BATCHES_PER_EPOCH COMMAND...

Writes the steps that COMMAND prints, in the form of `lockstep history --json`, to a TensorBoard
event file in FOLDER. START_TIME is when the run began, in seconds since 1970. BATCHES_PER_EPOCH is
0 if the run has no epochs.
"""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from lockstep.errors import EXIT_BAD_INPUT, EXIT_FAILURE, BadInput, Failure
from lockstep.terminal import say

Row = dict[str, Any]

# The tag of each field of a row. The first four are those of the Trainer in transformers.
TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "validation_loss": "eval/loss",
    "clip_coefficient": "train/clip_coefficient",
    "loss_scale": "train/loss_scale",
    "update_norm": "train/update_norm",
    "seconds": "train/step_seconds",
}
# TensorBoard reads a folder's files in the order of their names.
FILE_NAME = "events.out.tfevents.{time}.lockstep"
SECONDS_TO_KEEP_EMPTY_FILES = 3600


@dataclass(frozen=True)
class Run:
    start_time: float
    batches_per_epoch: float
    history_command: list[str]


class CommandFailed(Exception):
    """The command has printed its own reason."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code if exit_code > 0 else EXIT_FAILURE


def empty_earlier_files(folder: Path) -> None:
    """A running TensorBoard may stop for good at a file that is gone, so they go only later."""
    for file in folder.glob(FILE_NAME.format(time="*")):
        status = file.stat()
        if status.st_size > 0:
            os.truncate(file, 0)
        elif time.time() - status.st_mtime > SECONDS_TO_KEEP_EMPTY_FILES:
            file.unlink()


class EventFile:
    """A run's steps from the first on. It takes the place of the folder's earlier such files."""

    def __init__(self, folder: Path, run: Run) -> None:
        self.run = run
        self.wall_time = run.start_time
        self.skipped_steps = 0
        self.steps = 0
        empty_earlier_files(folder)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = FILE_NAME.format(time=f"{seconds}.{nanoseconds:09}")
        # SummaryWriter writes on a thread of its own, where a full disk would go unnoticed.
        self.writer = RecordWriter(str(folder.absolute() / name))
        self.write(file_version="brain.Event:2")
        # A TensorBoard that is running then forgets the points of the earlier files.
        self.write(step=0, session_log=SessionLog(status=SessionLog.START))

    def write(self, **fields: object) -> None:
        self.writer.write(Event(wall_time=self.wall_time, **fields).SerializeToString())

    def add(self, row: Row) -> None:
        """A value that is not finite, or that a skipped step lacks, is null and gets no point."""
        self.steps += 1
        self.wall_time += row["seconds"]
        self.skipped_steps += not row["applied"]
        scalars = {tag: row.get(field) for field, tag in TAGS.items()}
        scalars["train/skipped_steps"] = self.skipped_steps
        if self.run.batches_per_epoch:
            scalars["train/epoch"] = row["batch"] / self.run.batches_per_epoch
        for source in row.get("validation_sources", []):
            scalars[f"eval/{source['name']}_loss"] = source["loss"]
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if value is not None
        ]
        self.write(step=row["step"], summary=Summary(value=values))

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def rows_as_they_come(process: subprocess.Popen[bytes]) -> Iterator[list[Row]]:
    """Each list has all the rows that had arrived, so that the file is flushed once for them."""
    assert process.stdout is not None
    partial_line = b""
    while chunk := os.read(process.stdout.fileno(), 1 << 16):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        yield [json.loads(line) for line in lines]
    if process.wait() != 0:
        raise CommandFailed(process.returncode)


def copy_history(folder: Path, run: Run) -> int | None:
    """Returns the number of steps written, or None as soon as the run takes some of them back."""
    with (
        closing(EventFile(folder, run)) as file,
        subprocess.Popen(run.history_command, stdout=subprocess.PIPE) as process,
    ):
        try:
            for rows in rows_as_they_come(process):
                if any("rewound_to" in row for row in rows):
                    return None
                for row in rows:
                    file.add(row)
                file.flush()
        finally:
            process.kill()
    return file.steps


@contextmanager
def only_writer_of(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BadInput(
            f"{folder}: another `lockstep history` is writing to it. Stop that one, or name "
            "another folder."
        ) from None
    except OSError:
        pass  # Some network file systems cannot lock a folder.
    try:
        yield
    finally:
        os.close(descriptor)


def write_folder(folder: Path, run: Run) -> int:
    """Returns the number of steps. An event file only grows, so a rewind begins a new one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with only_writer_of(folder):
            while (steps := copy_history(folder, run)) is None:
                pass
            return steps
    except OSError as error:
        passing = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
        raise (Failure if passing else BadInput)(
            f"{folder}: cannot be written: {error.strerror}. Give --tensorboard a folder that is "
            "writable and has room."
        ) from None


def main(words: list[str]) -> int:
    if len(words) < 4:
        print(__doc__, file=sys.stderr)
        return EXIT_BAD_INPUT
    folder, start_time, batches_per_epoch, *command = words
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        steps = write_folder(
            Path(folder), Run(float(start_time), float(batches_per_epoch), command)
        )
    except KeyboardInterrupt:
        return EXIT_FAILURE
    except CommandFailed as failed:
        return failed.exit_code
    except (BadInput, Failure) as error:
        say(f"lockstep: {error}", sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE
    say(f"wrote {steps} steps to {folder}", sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
