"""Writes a Megatron dataset: tokens in .bin, document lengths in .idx, and Lockstep's own .mask."""

import os
import struct
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import IO

# The index holds each length as an int32, so a longer document is stored as several.
LONGEST_SEQUENCE = 1 << 30
INDEX_CHUNK = 1 << 18  # The index is written in pieces of this size, to bound the memory.
MEGATRON_DTYPES = {"H": 8, "i": 4}  # Megatron's codes for uint16 and int32, by array's typecode.


class DatasetWriter:
    """Writes to .partial files, which get their real names only in commit().

    `stack` owns the open files, and removes the partial ones when it closes.
    """

    def __init__(self, prefix: str, vocabulary: int, stack: ExitStack) -> None:
        self.prefix = prefix
        self.typecode = "H" if vocabulary <= 1 << 16 else "i"
        self.tokens = self.supervised = self.documents = self.open_length = 0
        self.files: dict[str, IO[bytes]] = {}
        for kind in ("mask", "idx", "bin"):
            partial = Path(f"{prefix}.{kind}.partial")
            stack.callback(partial.unlink, missing_ok=True)
            self.files[kind] = stack.enter_context(partial.open("wb"))
        self.lengths = stack.enter_context(tempfile.TemporaryFile(dir=Path(prefix).parent))  # noqa: SIM115
        self.files["mask"].write(b"LOCKMASK" + struct.pack("<Q", 1))

    def add(self, ids: list[int], unsupervised: int = 0) -> None:
        """Appends `ids` to the open document. The first `unsupervised` are not trained on."""
        if self.open_length + len(ids) > LONGEST_SEQUENCE:
            self.end_document()
        self.files["bin"].write(array(self.typecode, ids))
        self.files["mask"].write(bytes(unsupervised).ljust(len(ids), b"\1"))
        self.tokens += len(ids)
        self.supervised += len(ids) - unsupervised
        self.open_length += len(ids)

    def end_document(self) -> None:
        self.lengths.write(struct.pack("<i", self.open_length))
        self.documents += 1
        self.open_length = 0

    def read_lengths(self) -> Iterator["array[int]"]:
        self.lengths.seek(0)
        return (array("i", block) for block in iter(lambda: self.lengths.read(INDEX_CHUNK), b""))

    def write_index(self) -> None:
        """Writes a header, then all lengths, all byte offsets, and each document's sequence."""
        index, width = self.files["idx"], array(self.typecode).itemsize
        index.write(
            b"MMIDIDX\0\0"
            + struct.pack(
                "<QBQQ", 1, MEGATRON_DTYPES[self.typecode], self.documents, self.documents + 1
            )
        )
        index.writelines(self.read_lengths())
        offset = 0
        for lengths in self.read_lengths():
            *offsets, offset = accumulate((length * width for length in lengths), initial=offset)
            index.write(array("q", offsets))
        for first in range(0, self.documents + 1, INDEX_CHUNK):
            index.write(array("q", range(first, min(first + INDEX_CHUNK, self.documents + 1))))

    def commit(self) -> None:
        """Replaces any dataset of this name. It keeps a mask only if some token is not trained on.

        The .bin file goes first and comes last, since alone it would pass for nanoGPT's format.
        """
        self.write_index()
        for kind in reversed(self.files):
            Path(f"{self.prefix}.{kind}").unlink(missing_ok=True)
        for kind, file in self.files.items():
            if kind != "mask" or self.supervised < self.tokens:
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, f"{self.prefix}.{kind}")
