"""Reads the scalars in TensorBoard's event files, with none of the code that wrote them."""

import struct
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    step: int
    value: float
    wall_time: float


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(data):
    """A record that is still being written is left out."""
    at = 0
    while at + 12 <= len(data):
        length, checksum = struct.unpack_from("<QI", data, at)
        assert checksum == masked_crc32c(data[at : at + 8])
        end = at + 12 + length
        if end + 4 > len(data):
            return
        assert struct.unpack_from("<I", data, end)[0] == masked_crc32c(data[at + 12 : end])
        yield data[at + 12 : end]
        at = end + 4


def varint(stream):
    value = shift = 0
    for byte in stream:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value
    return None


def fields(message):
    """Yields the number and the value of each field of a protobuf message."""
    stream = iter(message)
    while key := varint(stream):
        if key & 7 == 0:
            yield key >> 3, varint(stream)
        else:
            length = varint(stream) if key & 7 == 2 else {1: 8, 5: 4}[key & 7]
            yield key >> 3, bytes(next(stream) for _ in range(length))


def read_scalars(folder):
    """Returns every point of each tag in the folder's files. It drops none that repeats a step."""
    scalars = defaultdict(list)
    for file in sorted(folder.glob("*tfevents*")):
        for record in records(file.read_bytes()):
            event = dict(fields(record))  # 1 is wall_time, 2 is step, and 5 is summary.
            for _, summary_value in fields(event.get(5, b"")):
                value = dict(fields(summary_value))  # 1 is tag, and 2 is simple_value.
                number, time = struct.unpack("<f", value[2])[0], struct.unpack("<d", event[1])[0]
                scalars[value[1].decode()].append(Point(event[2], number, time))
    return dict(scalars)
