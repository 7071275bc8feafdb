"""Chooses the tokens of a plain text whose line numbers are recorded."""

from dataclasses import dataclass

from lockstep.newline_counts import NewlineCounts
from lockstep.prepare.windows import Span

LONGEST_STRETCH = 1 << 10  # In tokens. A reader decodes at most so many to find one token's line.


@dataclass(slots=True)
class Landmark:
    """Begins a stretch of tokens, within which a token's line is found by counting newlines."""

    index: int  # Of the stretch's first token, among the tokens that are written with it.
    line: int
    newlines: int = 0  # If it is 0, the whole stretch is on `line`, whatever its tokens hold.


def find_landmarks(span: Span, first_line: int, counts: NewlineCounts) -> list[Landmark]:
    """Returns the landmarks of `span`, which is part of a text that begins on `first_line`."""
    landmarks = []
    line, offset = first_line + span.newlines_before, 0
    for first in range(0, len(span.ids), LONGEST_STRETCH):
        last = min(first + LONGEST_STRETCH, len(span.ids)) - 1
        line += span.text.count("\n", offset, span.starts[first])
        offset = span.starts[first]
        counted = counts.total(span.ids[first:last])
        if counted == span.text.count("\n", offset, span.starts[last]):
            landmarks.append(Landmark(first, line, counted + counts[span.ids[last]]))
        else:
            landmarks += correct_each_miscount(span, range(first, last + 1), line, counts)
    return landmarks


def correct_each_miscount(
    span: Span, indices: range, line: int, counts: NewlineCounts
) -> list[Landmark]:
    """Some tokenizers drop newlines. This puts a landmark wherever counting them goes wrong."""
    landmarks = [Landmark(indices[0], line)]
    offset = span.starts[indices[0]]
    for index in indices:
        line += span.text.count("\n", offset, span.starts[index])
        offset = span.starts[index]
        if line != landmarks[-1].line + landmarks[-1].newlines:
            landmarks.append(Landmark(index, line))
        landmarks[-1].newlines += counts[span.ids[index]]
    return landmarks
