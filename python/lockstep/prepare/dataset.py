"""Writes a Megatron dataset's .bin and .idx, with Lockstep's own .mask, .rows and .meta."""

import struct
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate

from lockstep.errors import Failure, cannot_write
from lockstep.prepare.landmarks import Landmark
from lockstep.prepare.output_files import KINDS, OutputFiles
from lockstep.prepare.rows_writer import RowsWriter

# The index holds each length as an int32, so a longer document is stored as several.
LONGEST_SEQUENCE = 1 << 30
INDEX_CHUNK = 1 << 16  # The index is written in pieces of this size, to bound the memory.
MEGATRON_DTYPES = {"H": 8, "i": 4}  # Megatron's codes for uint16 and int32, by array's typecode.


class DatasetWriter:
    """Writes files that get their names only in commit(). `stack` closes them."""

    def __init__(self, prefix: str, vocabulary: int, stack: ExitStack) -> None:
        self.prefix = prefix
        self.typecode = "H" if vocabulary <= 1 << 16 else "i"
        self.tokens = self.supervised = self.documents = self.open_length = 0
        self.has_prompts = False
        self.output = OutputFiles(prefix, stack)
        self.files = self.output.files
        self.lengths = self.files["scratch"]
        self.files["mask"].write(b"LOCKMASK" + struct.pack("<Q", 1))
        self.rows = RowsWriter(self.files["rows"], array(self.typecode).itemsize)

    def append(self, kind: str, data: bytes) -> None:
        try:
            self.files[kind].write(data)
        except OSError as error:
            raise Failure(cannot_write(self.prefix, error)) from None

    def add(
        self, tokens: list[int] | bytes, landmarks: list[Landmark], mask: bytes | None = None
    ) -> None:
        """Appends ids, or their bytes, to the open document. Without `mask`, all are supervised."""
        ids = array(self.typecode, tokens)
        mask = b"\1" * len(ids) if mask is None else mask
        if self.open_length + len(ids) > LONGEST_SEQUENCE:
            self.end_document()
        data = ids.tobytes()
        self.append("bin", data)
        self.append("mask", mask)
        try:
            self.rows.add(data, landmarks)
        except OSError as error:
            raise Failure(cannot_write(self.prefix, error)) from None
        self.tokens += len(ids)
        self.supervised += mask.count(1)
        self.open_length += len(ids)

    def end_document(self) -> None:
        self.append("scratch", struct.pack("<i", self.open_length))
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

    def commit(self, meta: bytes) -> None:
        """Replaces any dataset of this name. It has a mask only if some row has a prompt."""
        self.append("meta", meta)
        try:
            self.write_index()
            self.rows.finish(self.files["bin"])
            self.output.publish([kind for kind in KINDS if kind != "mask" or self.has_prompts])
        except OSError as error:
            raise Failure(cannot_write(self.prefix, error)) from None
