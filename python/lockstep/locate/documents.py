"""Finds the documents that hold tokens, in a Megatron .idx file."""

import struct
from bisect import bisect_right

from lockstep.locate.files import TokenFile, Unusable

SIGNATURE = b"MMIDIDX\0\0" + struct.pack("<Q", 1)
# The signature, the type of the tokens, and the numbers of sequences and of document bounds.
HEADER = struct.Struct("<17sBQQ")
LENGTH = struct.Struct("<i")
ENTRY = struct.Struct("<q")  # A sequence's offset in the .bin, or a document's first sequence.


class DocumentIndex:
    """The .idx beside `tokens`. The constructor raises Unusable unless it describes that file."""

    def __init__(self, tokens: TokenFile) -> None:
        self.file = tokens.open_beside(".idx")
        self.token_bytes = tokens.dataset.token_bytes
        signature, _, self.sequences, self.bounds = self.file.unpack(HEADER, 0)
        self.offsets_at = HEADER.size + LENGTH.size * self.sequences
        self.bounds_at = self.offsets_at + ENTRY.size * self.sequences
        size = self.bounds_at + ENTRY.size * self.bounds
        if signature != SIGNATURE or size != self.file.size or 0 in (self.sequences, self.bounds):
            raise Unusable
        [last_length] = self.file.unpack(LENGTH, self.offsets_at - LENGTH.size)
        [last_offset] = self.file.unpack(ENTRY, self.bounds_at - ENTRY.size)
        if last_offset + last_length * self.token_bytes != tokens.file.size:
            raise Unusable

    def count_up_to(self, value: int, entries_at: int, entries: int) -> int:
        """Returns how many entries of a sorted array in the file are at most `value`."""
        offsets = range(entries_at, entries_at + ENTRY.size * entries, ENTRY.size)
        return bisect_right(offsets, value, key=lambda offset: self.file.unpack(ENTRY, offset)[0])

    def document_of(self, token: int) -> int:
        """Documents count from 1. Each may be several sequences, or none."""
        sequence = self.count_up_to(token * self.token_bytes, self.offsets_at, self.sequences) - 1
        return self.count_up_to(sequence, self.bounds_at, self.bounds)
