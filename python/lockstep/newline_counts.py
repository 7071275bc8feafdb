"""Counts the newlines in tokens. The writer and the reader of a .rows file must count alike."""

from collections.abc import Iterable
from typing import Any


class NewlineCounts(dict[int, int]):
    """Maps a token id to the number of newlines in its text.

    Each token is decoded alone. A run that begins within a character could otherwise lose its
    newlines, because some decoders replace every byte of such a run.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token: int) -> int:
        self[token] = self.text_of(token).count("\n")
        return self[token]

    def text_of(self, token: int) -> str:
        return str(self.tokenizer.decode([token], skip_special_tokens=False))

    def total(self, tokens: Iterable[int]) -> int:
        return sum(map(self.__getitem__, tokens))
