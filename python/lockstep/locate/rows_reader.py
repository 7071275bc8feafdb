"""Finds the source file and the lines of tokens, in a .rows file."""

import zlib
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from lockstep.locate.files import TokenFile, Unusable
from lockstep.newline_counts import NewlineCounts
from lockstep.rows_format import HEADER, LANDMARK, PLACE, SIGNATURE, SOURCE, dataset_checksum

MOST_SOURCE_BYTES = 1 << 28  # No command line holds more paths, so more means a damaged header.


@dataclass(frozen=True)
class Stretch:
    tokens: range
    line: int
    newlines: int


class RowsReader:
    """The .rows beside `tokens`. Whatever finds it stale or damaged raises Unusable."""

    def __init__(self, tokens: TokenFile, counts: NewlineCounts | None) -> None:
        self.tokens, self.counts = tokens, counts
        self.file = tokens.open_beside(".rows")
        signature, size, self.landmarks, token_bytes, checksum = self.file.unpack(HEADER, 0)
        sources_at = HEADER.size + LANDMARK.size * self.landmarks
        if (
            (signature, size, token_bytes)
            != (SIGNATURE, tokens.file.size, tokens.dataset.token_bytes)
        ) or not 0 < self.file.size - sources_at <= MOST_SOURCE_BYTES:
            raise Unusable
        sources = self.file.read(sources_at, self.file.size - sources_at)
        if checksum != dataset_checksum(tokens.file.descriptor, sources):
            raise Unusable
        self.paths: list[bytes] = []
        self.bounds: list[int] = []  # Source i has the tokens from bounds[i] up to bounds[i + 1].
        self.parse_sources(sources)
        self.checked: dict[int, Stretch] = {}  # One long row may hold thousands of samples.

    def parse_sources(self, sources: bytes) -> None:
        offset = 0
        while offset < len(sources):
            first_token, length = SOURCE.unpack_from(sources, offset)
            offset += SOURCE.size + length
            self.bounds.append(first_token)
            self.paths.append(sources[offset - length : offset])
        self.bounds.append(self.tokens.count)

    def main_source(self, sample: range) -> tuple[bytes, range]:
        """Returns the path of the first source with the most of `sample`, and its part of it."""

        def part_in(source: int) -> range:
            start, stop = self.bounds[source : source + 2]
            return range(max(start, sample.start), min(stop, sample.stop))

        first = bisect_right(self.bounds, sample.start) - 1
        sources = range(first, bisect_left(self.bounds, sample.stop))
        chosen = max(sources, key=lambda source: len(part_in(source)))
        return self.paths[chosen], part_in(chosen)

    def first_token_of(self, landmark: int) -> int:
        if landmark == self.landmarks:
            return self.tokens.count
        return int(self.file.unpack(PLACE, HEADER.size + LANDMARK.size * landmark)[0])

    def read_stretch(self, landmark: int) -> Stretch:
        """The checksum finds a .bin that differs only in its middle, and a damaged landmark."""
        place, checksum = self.file.unpack(LANDMARK, HEADER.size + LANDMARK.size * landmark)
        first, line, newlines = PLACE.unpack(place)
        tokens = range(first, min(self.first_token_of(landmark + 1), self.tokens.count))
        if checksum != self.tokens.checksum(tokens, zlib.crc32(place)):
            raise Unusable
        return Stretch(tokens, line, newlines)

    def stretch_of(self, token: int) -> Stretch:
        landmark = bisect_right(range(self.landmarks), token, key=self.first_token_of) - 1
        if landmark < 0:
            raise Unusable
        if landmark not in self.checked:
            self.checked[landmark] = self.read_stretch(landmark)
        return self.checked[landmark]

    def lines_of(self, token: int) -> range | None:
        """Returns the lines that `token` has characters on. A newline is on the line it ends.

        Returns None if that needs the tokenizer that made the dataset, and the model has another
        or none.
        """
        stretch = self.stretch_of(token)
        if stretch.newlines == 0:
            return range(stretch.line, stretch.line + 1)
        ids = self.tokens.read(stretch.tokens)
        if self.counts is None or self.counts.total(ids) != stretch.newlines:
            return None
        index = token - stretch.tokens.start
        first = stretch.line + self.counts.total(ids[:index])
        return range(first, first + self.counts.text_of(ids[index])[:-1].count("\n") + 1)
