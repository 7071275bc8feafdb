"""Turns text into token ids, with the tokenizer in a Hugging Face model folder."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.newline_counts import NewlineCounts
from lockstep.prepare.jsonl import Row
from lockstep.prepare.landmarks import Landmark, find_landmarks
from lockstep.prepare.text_files import BLOCK, PlainText
from lockstep.prepare.windows import encode_in_windows
from lockstep.tokenizer_file import load_tokenizer, read_json, tokenizer_errors

Piece = tuple[list[int], int]  # Token ids, and how many at their start are not trained on.


class Encoder:
    """Encodes a document as the tokenizer's opening tokens, if any, the text, and the end token."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        with tokenizer_errors(f"{file}: cannot be loaded"):
            probe = load_tokenizer(file).encode("a")
        # The post-processor would also trim the offsets, which must cover every character.
        self.tokenizer = load_tokenizer(file, without=["post_processor"])
        self.newline_counts = NewlineCounts(self.tokenizer)
        # BPE merges neighbours only. Other models, such as Unigram, weigh a whole word at once.
        self.is_bpe = type(self.tokenizer.model).__name__ == "BPE"
        # The opening tokens are whatever the post-processor puts before a text.
        self.opening: list[int] = probe.ids[
            : probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        ]
        vocabulary = self.tokenizer.get_vocab()
        self.end = self.find_end_token(folder, vocabulary)
        self.vocab_size: int = max([self.end, *self.opening, *vocabulary.values()]) + 1
        if self.vocab_size > 1 << 31:
            raise BadInput(f"{file}: has a token id over 2^31 - 1. Download it again.")

    def find_end_token(self, folder: Path, vocabulary: dict[str, int]) -> int:
        token = read_json(folder / "tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        end = vocabulary.get(token) if isinstance(token, str) else None
        if end is None:
            end = read_json(folder / "config.json").get("eos_token_id")
            end = end[0] if isinstance(end, list) and end else end
        if not isinstance(end, int) or not 0 <= end < 1 << 31:
            raise BadInput(
                f"{folder / 'config.json'}: has no eos_token_id, to end each document with. Add it."
            )
        return end

    def encode_rows(self, rows: list[Row]) -> Iterator[Iterator[Piece]]:
        """Yields each row's pieces. Short rows are tokenized together, on all cores."""
        short = [row.text for row in rows if len(row.text) <= BLOCK]
        encodings = iter(self.tokenizer.encode_batch(short))
        for row in rows:
            if len(row.text) > BLOCK:
                pieces: Iterable[Piece] = self.encode_long_row(row)
            else:
                encoding = next(encodings)
                offsets = encoding.offsets if row.prompt_length else ()
                pieces = [(encoding.ids, sum(end <= row.prompt_length for _, end in offsets))]
            yield self.frame_row(pieces, row.prompt_length > 0)

    def encode_long_row(self, row: Row) -> Iterator[Piece]:
        blocks = (row.text[start : start + BLOCK] for start in range(0, len(row.text), BLOCK))
        for span in encode_in_windows(self.tokenizer, blocks, row.prompt_length, self.is_bpe):
            yield span.ids, span.in_prompt
            del span  # Its offsets would otherwise meet the next window's in memory.

    def frame_row(self, pieces: Iterable[Piece], has_prompt: bool) -> Iterator[Piece]:
        """Adds the opening and end tokens, unless a chat template wrote them into the text."""
        opening = self.opening
        last_two: list[int] = []
        for ids, prompt in pieces:
            prompt = prompt if has_prompt else 0
            opening = [] if ids[: len(opening)] == opening else opening
            yield opening + ids, len(opening) + prompt if has_prompt else 0
            opening, last_two = [], (last_two + ids[max(prompt, len(ids) - 2) :])[-2:]
        if self.end not in last_two:
            yield [self.end], 0

    def encode_text(self, text: PlainText) -> Iterator[tuple[list[int], list[Landmark]]]:
        """Yields the tokens of one document of any length, in pieces, or none if it is empty."""
        begun = False
        for span in encode_in_windows(self.tokenizer, text.blocks()):
            landmarks = find_landmarks(span, text.first_line, self.newline_counts)
            if begun or not self.opening:
                yield span.ids, landmarks
            else:
                moved = [replace(mark, index=len(self.opening) + mark.index) for mark in landmarks]
                yield self.opening + span.ids, [Landmark(0, text.first_line), *moved]
            begun = True
            del span  # Its offsets would otherwise meet the next window's in memory.
        if begun:
            yield [self.end], [Landmark(0, text.last_line)]
