"""Tokenizes a long text in windows that overlap, since the library takes 300 bytes for a token."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lockstep.prepare.text_files import BLOCK

CONTEXT = 1 << 11  # The tokenizer sees at least so many characters on each side of a cut.
# In a run of one character, the tokens depend on where the run begins. So many beginnings are
# tried for the next window, which is more than the longest token has characters.
BEGINNINGS = 1 << 9


@dataclass
class Span:
    """The tokens that one window adds to those of a long text."""

    ids: list[int]
    text: str  # The window's text, which reaches beyond these tokens on both sides.
    starts: list[int]  # The offset in `text` at which each token starts.
    ends: list[int]
    characters_before: int  # The long text has so many characters before `text`.
    newlines_before: int

    def offsets(self) -> Iterator[tuple[int, int]]:
        """Yields where each token starts and ends in the long text."""
        for start, end in zip(self.starts, self.ends, strict=True):
            yield self.characters_before + start, self.characters_before + end


class Window:
    """A text's token ids, with the offsets of the characters at which each starts and ends."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self.tokenizer, self.text = tokenizer, text
        self.encoding = tokenizer.encode(text)
        self.ids: list[int] = self.encoding.ids
        offsets = self.encoding.offsets
        self.starts: list[int] = [start for start, _ in offsets]
        self.ends: list[int] = [end for _, end in offsets]

    def index(self, offset: int) -> int:
        """Returns the index of the first token that starts at `offset` or later."""
        return bisect_left(self.starts, offset)

    def find_cut(self, within_words: bool) -> tuple[int, int] | None:
        """Returns offsets near the end: where the next window begins, and where it takes over.

        A window that begins at the first must give the same tokens from the second on.
        """
        last = bisect_right(self.starts, len(self.text) - CONTEXT) - 1
        if not within_words:
            words = self.encoding.word_ids
            while last > 0 and words[last - 1] == words[last]:
                last -= 1
        if last <= 0 or (cut := self.starts[last]) < len(self.text) - 2 * CONTEXT:
            return None
        first = self.index(cut)
        latest = max(self.starts[max(self.index(cut - CONTEXT) - 1, 0)], cut - 2 * CONTEXT)
        for begin in range(latest, latest - BEGINNINGS, -1):
            trial = Window(self.tokenizer, self.text[begin:])
            if trial.ids[trial.index(cut - begin) :] == self.ids[first:]:
                return begin, cut
        return None

    def span(self, start: int, stop: int, characters: int, newlines: int) -> Span:
        """Returns the tokens that start between two offsets. The counts are of the text before."""
        tokens = slice(self.index(start), self.index(stop))
        starts, ends = self.starts[tokens], self.ends[tokens]
        return Span(self.ids[tokens], self.text, starts, ends, characters, newlines)


def encode_in_windows(
    tokenizer: Any, blocks: Iterable[str], within_words: bool = True
) -> Iterator[Span]:
    """Yields the tokens of the joined blocks in spans.

    A window that has no safe cut doubles, so the memory gives way and the tokens do not.
    """
    # All tokens that start before the offset `done` in `text` have been yielded.
    text, done, wanted, characters, newlines = "", 0, BLOCK, 0, 0
    for block in blocks:
        text += block
        if len(text) < wanted:
            continue
        window = Window(tokenizer, text)
        if found := window.find_cut(within_words):
            begin, cut = found
            span = window.span(done, cut, characters, newlines)
            del window  # It would otherwise stay in memory beside the next one, or a prompt's.
            yield span
            del span
            characters += begin
            newlines += text.count("\n", 0, begin)
            text, done, wanted = text[begin:], cut - begin, BLOCK
        else:
            del window
            wanted = 2 * len(text)
    if text:
        yield Window(tokenizer, text).span(done, len(text) + 1, characters, newlines)
