"""Opens an input file, undoes its compression, and knows binary formats by their first bytes."""

import codecs
import gzip
import io
import os
import re
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import IO, cast

from lockstep.errors import WRITE_REMEDIES, BadInput, Failure, brief
from lockstep.prepare.output_files import discard, open_nameless


class Container(Enum):
    """Each value matches the first bytes of the format."""

    PARQUET = rb"PAR1[\x00-\x1f]"
    ARROW_FILE = rb"ARROW1\0\0"
    ARROW_STREAM = rb"\xff\xff\xff\xff"
    NPY = rb"\x93NUMPY"
    TEXT = rb""


GZIP = rb"\x1f\x8b"
ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # The second is a frame that pzstd puts first.

SAVE_AS_UTF8 = "Save it as UTF-8."
UNPACK = "Unpack it, or compress it with gzip or zstd instead."
# The first bytes of files that users mistake for data. UTF-32 comes before UTF-16, whose
# little-endian mark is a prefix of its own.
FOREIGN_FORMATS = [
    (codecs.BOM_UTF32_LE + b"|" + codecs.BOM_UTF32_BE, "in UTF-32", SAVE_AS_UTF8),
    (codecs.BOM_UTF16_LE + b"|" + codecs.BOM_UTF16_BE, "in UTF-16", SAVE_AS_UTF8),
    (rb"PK\x03\x04", "a zip archive", "Unpack it. Save a spreadsheet as CSV, and an .npz as .npy."),
    (rb"\xfd7zXZ", "an xz archive", UNPACK),
    (rb"BZh\d1AY&SY", "a bzip2 archive", UNPACK),
    (rb"(?s).{257}ustar[\0 ]{1,2}[\00]", "a tar archive", "Unpack it, and name its files."),
    (GZIP + b"|" + ZSTD, "compressed twice", "Unpack it once."),
    (rb"%PDF-", "a PDF document", "Save its text as UTF-8."),
]


def import_pyarrow() -> ModuleType:
    # Arrow's own allocator keeps what is freed, so that the memory would grow with the file.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    import pyarrow

    return cast(ModuleType, pyarrow)


class InputFile:
    """One of the user's files. The constructor reads its first bytes, and keeps nothing open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(f"{path}: is not a regular file. Name a file, or the files in a folder.")
        self.size = status.st_size
        self.stored: IO[bytes] | None = None  # The file that open() or unpacked() is reading.
        with self.open() as stream:
            start = stream.read(512)
        self.container = next(kind for kind in Container if re.match(kind.value, start))
        for pattern, name, remedy in FOREIGN_FORMATS:
            if self.container is Container.TEXT and re.match(pattern, start):
                raise BadInput(f"{path}: is {name}. {remedy}")

    def bytes_read(self) -> int:
        return self.size if self.stored is None or self.stored.closed else self.stored.tell()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Gives the file's contents, decompressed, from their start."""
        with self.path.open("rb") as stored:
            self.stored, start = stored, stored.peek(4)
            if re.match(GZIP, start):
                try:
                    yield cast(IO[bytes], gzip.GzipFile(fileobj=stored))
                except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                    raise self.damaged("gzip archive", error) from None
            elif re.match(ZSTD, start):
                try:
                    yield io.BufferedReader(import_pyarrow().CompressedInputStream(stored, "zstd"))
                except OSError as error:
                    if error.errno is not None:
                        raise
                    if "too much memory" in str(error):
                        raise BadInput(
                            f"{self.path}: needs a zstd window of over 128 MiB. "
                            "Unpack it with `zstd -d --long=31`."
                        ) from None
                    raise self.damaged("zstd archive", error) from None
            else:
                yield stored

    @contextmanager
    def unpacked(self, folder: Path) -> Iterator[IO[bytes]]:
        """Gives the contents as a file that can be mapped: a copy in `folder`, if need be."""
        with self.open() as stream:
            if stream is self.stored:
                yield stream
                return
            with ExitStack() as stack:
                try:
                    copy = open_nameless(folder)
                    stack.callback(discard, copy)
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                except OSError as error:
                    if error.errno not in WRITE_REMEDIES:
                        raise
                    raise Failure(
                        f"{self.path}: cannot be unpacked in {folder}: {error.strerror}. "
                        + WRITE_REMEDIES[error.errno]
                    ) from None
                copy.seek(0)
                yield copy

    def damaged(self, kind: str, error: object) -> BadInput:
        return BadInput(f"{self.path}: is a damaged {kind}: {brief(error)}. Copy it again.")
