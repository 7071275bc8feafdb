"""Turns text into token ids, with the tokenizer in a Hugging Face model folder."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.newline_counts import NewlineCounts
from lockstep.prepare.examples import Example
from lockstep.prepare.landmarks import Landmark, find_landmarks
from lockstep.prepare.text_files import BLOCK, PlainText
from lockstep.prepare.windows import encode_in_windows
from lockstep.tokenizer_file import tokenizer_errors
from lockstep.tokenizer_folder import FolderTokenizer

Offsets = Iterable[tuple[int, int]]  # Where in a text each token starts and ends.
Tokens = tuple[list[int], Offsets]
Piece = tuple[list[int], bytes]  # Token ids, and for each 1 if it is supervised and 0 if not.


def mask_of_turns(pieces: Iterable[Tokens], turns: list[range]) -> Iterator[Piece]:
    turns = [turn for turn in turns if turn]
    stops = [turn.stop for turn in turns]
    starts = [*(turn.start for turn in turns), float("inf")]
    for ids, offsets in pieces:
        yield ids, bytes(end > starts[bisect_right(stops, start)] for start, end in offsets)


def mask_after_prompt(pieces: Iterable[Tokens], prompt: Iterable[Tokens]) -> Iterator[Piece]:
    """As in TRL, the completion begins at the first token that the prompt alone does not have."""
    prompt_ids = chain.from_iterable(ids for ids, _ in prompt)
    in_prompt = True
    for ids, _ in pieces:
        shared = 0
        while in_prompt and shared < len(ids):
            in_prompt = ids[shared] == next(prompt_ids, None)
            shared += in_prompt
        yield ids, bytes(shared).ljust(len(ids), b"\1")


class Encoder:
    """Encodes a document as the tokenizer's opening tokens, if any, the text, and the end token."""

    def __init__(self, folder: Path) -> None:
        self.model = FolderTokenizer(folder)
        self.file, self.tokenizer = self.model.file, self.model.backend
        with tokenizer_errors(f"{self.file}: cannot be loaded"):
            probe = self.tokenizer.encode("a")
        # The opening tokens are whatever the post-processor puts before a text.
        self.opening: list[int] = probe.ids[
            : probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        ]
        # The post-processor would also trim the offsets, which must cover every character.
        self.tokenizer.post_processor = None
        self.newline_counts = NewlineCounts(self.tokenizer)
        # BPE merges neighbours only. Other models, such as Unigram, weigh a whole word at once.
        self.is_bpe = type(self.tokenizer.model).__name__ == "BPE"
        self.tokenizer_tokens: int = max(self.tokenizer.get_vocab().values(), default=-1) + 1
        self.highest_token = max(
            self.tokenizer_tokens - 1, self.model.end_token or 0, *self.opening
        )
        if self.highest_token >= 1 << 31:
            raise BadInput(f"{self.file}: has a token id over 2^31 - 1. Download it again.")
        self.end_tokens: Counter[int] = Counter()  # Of the documents that are not chats.

    @cached_property
    def end(self) -> int:
        if self.model.end_token is None:
            raise BadInput(
                f"{self.model.folder / 'tokenizer_config.json'}: has no eos_token to end each "
                "document with, and config.json has no eos_token_id. Add one."
            )
        return self.model.end_token

    @cached_property
    def end_text(self) -> str | None:
        """The text that becomes the end token wherever it stands. Only an added token has one."""
        token = self.tokenizer.get_added_tokens_decoder().get(self.end)
        return token.content if token else None

    def opening_for(self, ids: list[int]) -> list[int]:
        """A text that was rendered with a chat template has its opening tokens already."""
        return [] if ids[: len(self.opening)] == self.opening else self.opening

    def closing_for(self, last_text: str) -> list[int]:
        """Such a text has its end token too, often with a newline after it."""
        if self.end_text is None:
            return [self.end]
        self.end_tokens[self.end] += 1
        return [] if last_text.rstrip().endswith(self.end_text) else [self.end]

    def encode_long(self, text: str, with_offsets: bool) -> Iterator[Tokens]:
        blocks = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
        for span in encode_in_windows(self.tokenizer, blocks, self.is_bpe):
            yield span.ids, span.offsets() if with_offsets else ()
            del span  # Its offsets would otherwise meet the next window's in memory.

    def encode_examples(self, examples: list[Example]) -> Iterator[Iterator[Piece]]:
        """Yields each example's pieces. Short texts are tokenized together, on all cores."""
        texts = (text for one in examples for text in (one.text, one.prompt))
        encodings = iter(
            self.tokenizer.encode_batch([one for one in texts if 0 < len(one) <= BLOCK])
        )

        def tokens_of(text: str, with_offsets: bool = False) -> Iterable[Tokens]:
            if not 0 < len(text) <= BLOCK:
                return self.encode_long(text, with_offsets)
            encoding = next(encodings)
            return [(encoding.ids, encoding.offsets if with_offsets else ())]

        for example in examples:
            if example.turns is not None:
                pieces = mask_of_turns(tokens_of(example.text, True), example.turns)
            else:
                pieces = mask_after_prompt(tokens_of(example.text), tokens_of(example.prompt))
            yield pieces if example.is_chat else self.frame(pieces, example)

    def frame(self, pieces: Iterable[Piece], example: Example) -> Iterator[Piece]:
        """Adds the opening and end tokens."""
        opening_mask = b"\0" if example.prompt else b"\1"
        for number, (ids, mask) in enumerate(pieces):
            opening = self.opening_for(ids) if number == 0 else []
            yield opening + ids, opening_mask * len(opening) + mask
        closing = self.closing_for(example.text[len(example.prompt) :])
        yield closing, b"\1" * len(closing)

    def encode_text(self, text: PlainText) -> Iterator[tuple[list[int], list[Landmark]]]:
        """Yields the tokens of one document of any length, in pieces, or none if it is empty."""
        last_text = ""
        for span in encode_in_windows(self.tokenizer, text.blocks()):
            landmarks = find_landmarks(span, text.first_line, self.newline_counts)
            if opening := [] if last_text else self.opening_for(span.ids):
                moved = [replace(mark, index=len(opening) + mark.index) for mark in landmarks]
                yield opening + span.ids, [Landmark(0, text.first_line), *moved]
            else:
                yield span.ids, landmarks
            last_text = span.text
            del span  # Its offsets would otherwise meet the next window's in memory.
        if last_text and (closing := self.closing_for(last_text)):
            yield closing, [Landmark(0, text.last_line)]
