"""Reads parts of a dataset's files, which may be far larger than the memory."""

import os
import struct
import zlib
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lockstep.errors import BadInput
from lockstep.locate.request import Dataset

CHECKSUM_CHUNK = 1 << 20


class Unusable(Exception):
    """A .rows or .idx file is missing or damaged, or describes another .bin."""


class InputFile:
    """An open file. `stack` closes it."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.descriptor, count, offset)

    def unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        data = self.read(offset, layout.size)
        if len(data) < layout.size:
            raise Unusable
        return layout.unpack(data)


class TokenFile:
    """A .bin file. `stack` closes it."""

    def __init__(self, dataset: Dataset, stack: ExitStack) -> None:
        self.dataset, self.stack = dataset, stack
        self.file = InputFile(dataset.path, stack)
        self.count = max(self.file.size - dataset.header_bytes, 0) // dataset.token_bytes

    def open_beside(self, extension: str) -> InputFile:
        """Opens the file of the same name with `extension`, in either letter case."""
        if self.dataset.header_bytes == 0:  # Only Megatron's format has such files.
            for spelling in (extension, extension.upper()):
                with suppress(OSError):
                    return InputFile(self.dataset.path.with_suffix(spelling), self.stack)
        raise Unusable

    def read(self, tokens: range) -> list[int]:
        if tokens.stop > self.count:
            raise BadInput(
                f"{self.dataset.path}: has {self.count} tokens, and a sample needs {tokens.stop}. "
                "Put back the dataset that the run trained on."
            )
        typecode = "H" if self.dataset.token_bytes == 2 else "I"
        return array(typecode, self.read_bytes(tokens)).tolist()

    def read_bytes(self, tokens: range) -> bytes:
        width = self.dataset.token_bytes
        return self.file.read(self.dataset.header_bytes + tokens.start * width, len(tokens) * width)

    def checksum(self, tokens: range, initial: int) -> int:
        for first in range(0, len(tokens), CHECKSUM_CHUNK):
            initial = zlib.crc32(self.read_bytes(tokens[first : first + CHECKSUM_CHUNK]), initial)
        return initial
