"""The layout of a .rows file, which maps a dataset's tokens back to the lines of its sources.

The file is a header, then the landmarks in the order of their tokens, then the sources. A landmark
describes one stretch: the tokens from its own up to the next landmark's.
"""

import os
import struct
import zlib

SIGNATURE = b"LOCKROWS" + struct.pack("<Q", 1)  # The magic and the version.
# The signature, the size of the .bin, the number of landmarks, the bytes in a token, and
# dataset_checksum().
HEADER = struct.Struct("<16sQQII")
# A stretch's first token, the line on which that token starts, and the line ends in the stretch.
PLACE = struct.Struct("<QQI")
# A packed PLACE, and the CRC-32 of it followed by the stretch's bytes in the .bin.
LANDMARK = struct.Struct(f"<{PLACE.size}sI")
# A source file's first token, and the length of its path. The path follows.
SOURCE = struct.Struct("<QI")

CHECKED_END_BYTES = 1 << 16


def dataset_checksum(bin_descriptor: int, sources: bytes) -> int:
    """Returns the CRC-32 of the start of the .bin, its end, and the packed sources."""
    end = max(os.fstat(bin_descriptor).st_size - CHECKED_END_BYTES, 0)
    head, tail = (os.pread(bin_descriptor, CHECKED_END_BYTES, offset) for offset in (0, end))
    return zlib.crc32(head + tail + sources)
