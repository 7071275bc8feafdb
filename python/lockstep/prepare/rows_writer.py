"""Writes a dataset's .rows file, as lockstep.rows_format lays it out."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from lockstep.prepare.landmarks import Landmark
from lockstep.rows_format import HEADER, LANDMARK, PLACE, SIGNATURE, SOURCE, dataset_checksum


def absolute_name(path: Path) -> Path:
    """The last part keeps its name: in a download cache, each file is a link to a nameless blob."""
    return path.parent.resolve() / path.name


class RowsWriter:
    """Must be given every token that the .bin is given. It keeps only the paths in memory."""

    def __init__(self, file: IO[bytes], token_bytes: int) -> None:
        self.file, self.token_bytes = file, token_bytes
        self.tokens = self.landmarks = 0
        self.sources = bytearray()
        # A landmark is written when its stretch ends, since only then is its checksum known.
        self.open_place, self.open_checksum = b"", 0
        file.write(bytes(HEADER.size))

    def begin_source(self, path: Path) -> None:
        name = os.fsencode(absolute_name(path))
        self.sources += SOURCE.pack(self.tokens, len(name)) + name

    def add(self, data: bytes, landmarks: Iterable[Landmark]) -> None:
        """The tokens in `data` that come before the first landmark continue the open stretch."""
        done = 0
        for landmark in landmarks:
            start = landmark.index * self.token_bytes
            self.end_stretch(data[done:start])
            done = start
            self.open_place = PLACE.pack(
                self.tokens + landmark.index, landmark.line, landmark.newlines
            )
            self.open_checksum = zlib.crc32(self.open_place)
        self.open_checksum = zlib.crc32(data[done:], self.open_checksum)
        self.tokens += len(data) // self.token_bytes

    def end_stretch(self, last_bytes: bytes) -> None:
        if self.open_place:
            checksum = zlib.crc32(last_bytes, self.open_checksum)
            self.file.write(LANDMARK.pack(self.open_place, checksum))
            self.landmarks += 1

    def finish(self, bin_file: IO[bytes]) -> None:
        self.end_stretch(b"")
        self.file.write(self.sources)
        bin_file.flush()
        checksum = dataset_checksum(bin_file.fileno(), bytes(self.sources))
        size = self.tokens * self.token_bytes
        self.file.seek(0)
        self.file.write(HEADER.pack(SIGNATURE, size, self.landmarks, self.token_bytes, checksum))
