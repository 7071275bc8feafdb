"""Turns text into token ids, with the tokenizer in a Hugging Face model folder."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.prepare.errors import BadInput, Failure, reading
from lockstep.prepare.jsonl import Row
from lockstep.prepare.text_files import BLOCK
from lockstep.prepare.windows import encode_in_windows

Piece = tuple[list[int], int]  # Token ids, and how many at their start are not trained on.


@contextmanager
def tokenizer_errors(what: str) -> Iterator[None]:
    """The library raises a bare Exception, or a PanicException that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        if "ThreadPoolBuildError" in str(error):
            raise Failure(
                f"{what}: no threads could be started. Set TOKENIZERS_PARALLELISM=false."
            ) from None
        raise BadInput(f"{what}: {error}. Download the tokenizer again, or repair it.") from None


class Encoder:
    """Encodes a document as the tokenizer's opening tokens, if any, the text, and the end token."""

    def __init__(self, folder: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise BadInput(
                f"{sys.executable} lacks the tokenizers library. "
                "Use what ./dev install gives, or set LOCKSTEP_PYTHON."
            ) from None
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise BadInput(f"{file}: is missing. Download it, or write it with save_pretrained.")
        spec = read_json(file)
        with tokenizer_errors(f"{file}: cannot be loaded"):
            whole = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
            # The post-processor would also trim the offsets, which must cover every character.
            self.tokenizer = Tokenizer.from_str(
                json.dumps(spec | dict.fromkeys(["truncation", "padding", "post_processor"]))
            )
            probe = whole.encode("a")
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
        yield from encode_in_windows(self.tokenizer, blocks, row.prompt_length, self.is_bpe)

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

    def encode_text(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """Yields the tokens of one document of any length, in pieces, or none if it is empty."""
        begun = False
        for ids, _ in encode_in_windows(self.tokenizer, blocks):
            yield ids if begun else self.opening + ids
            begun = True
        if begun:
            yield [self.end]


def read_json(file: Path) -> dict[str, Any]:
    """Returns an empty object if the file is missing, or holds another kind of value."""
    try:
        with reading(file):
            value = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file}: is not JSON: {error}. Download it again.") from None
    return value if isinstance(value, dict) else {}
