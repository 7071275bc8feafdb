"""The token file formats, written with numpy from their descriptions."""

import struct

import numpy as np


def megatron_index(lengths, dtype):
    width = np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, {2: 8, 4: 4}[width], len(lengths), len(lengths) + 1
    )
    offsets = np.cumsum([0, *lengths[:-1]], dtype=np.int64) * width
    return (
        header
        + np.int32(lengths).tobytes()
        + offsets.tobytes()
        + np.arange(len(lengths) + 1, dtype=np.int64).tobytes()
    )


def llmc(tokens, dtype):
    header = np.zeros(256, np.int32)
    header[:3] = [*{np.uint16: (20240520, 1), np.uint32: (20240801, 7)}[dtype], len(tokens)]
    return header.tobytes() + np.array(tokens, dtype).tobytes()


def mask(flags):
    return b"LOCKMASK" + struct.pack("<Q", 1) + bytes(flags)
