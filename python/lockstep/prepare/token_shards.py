"""Reads the token ids in an .npy file: one document, or one for each row of a matrix."""

import math
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any

from lockstep.errors import BadInput
from lockstep.prepare.containers import InputFile

CHUNK = 1 << 16  # In tokens.
SAVE_TOKENS = "Save the token ids with numpy.save, as integers in one or two dimensions."


def read_header(stream: IO[bytes], source: InputFile) -> tuple[int, int, Any]:
    """Returns the number of rows, the tokens in each, and their dtype."""
    from numpy.lib import format as npy

    try:
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise source.damaged(".npy file", error) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise BadInput(f"{source.path}: holds {dtype} in the shape {shape}. {SAVE_TOKENS}")
    if len(shape) == 1 or 1 in shape:
        return 1, math.prod(shape), dtype
    if by_columns:
        raise BadInput(
            f"{source.path}: is in Fortran's order. Save numpy.ascontiguousarray of it instead."
        )
    return shape[0], shape[1], dtype


def read_shard(source: InputFile) -> Iterator[tuple[int, Any]]:
    """Yields the tokens in numpy arrays, each with the number of its row."""
    import numpy

    with source.open() as stream:
        rows, length, dtype = read_header(stream, source)
        for row in range(1, rows + 1 if length else 0):
            for first in range(0, length, CHUNK):
                size = min(CHUNK, length - first) * dtype.itemsize
                data = stream.read(size)
                if len(data) < size:
                    raise source.damaged(".npy file", "it is shorter than its header says")
                yield row, numpy.frombuffer(data, dtype)
        if stream.read(1):
            raise BadInput(f"{source.path}: has data after its array. Save one array in each file.")


def highest_token(source: InputFile) -> int:
    """Reads the whole shard, since the width of a dataset's tokens is fixed before the first."""
    highest = 0
    for row, tokens in read_shard(source):
        least, most = int(tokens.min()), int(tokens.max())
        if least < 0 or most >= 1 << 31:
            raise BadInput(
                f"{source.path}: row {row}: holds {least if least < 0 else most}, which is not a "
                "token id. Save ids from 0 to 2^31 - 1, without the -100 of labels or padding."
            )
        highest = max(highest, most)
    return highest
