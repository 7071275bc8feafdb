"""Turns text into token ids, with the tokenizer in a Hugging Face model folder."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lockstep.prepare.errors import BadInput
from lockstep.prepare.jsonl import Row
from lockstep.prepare.text_files import BLOCK

# The tokenizer sees so many characters on each side of a cut in a long text, so that the cut
# changes no token.
CONTEXT = 1 << 11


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
        try:
            whole = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
            # The post-processor would also trim the offsets, which must cover every character.
            self.tokenizer = Tokenizer.from_str(
                json.dumps(spec | dict.fromkeys(["truncation", "padding", "post_processor"]))
            )
        except Exception as error:
            raise BadInput(f"{file}: cannot be loaded: {error}. Download it again.") from None
        # The opening tokens are whatever the post-processor puts before a text.
        probe = whole.encode("a")
        self.opening: list[int] = probe.ids[
            : probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        ]
        self.end = self.find_end_token(folder)
        self.vocab_size: int = max(self.end, *self.tokenizer.get_vocab().values()) + 1

    def find_end_token(self, folder: Path) -> int:
        token = read_json(folder / "tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        end = self.tokenizer.token_to_id(token) if isinstance(token, str) else None
        if end is None:
            end = read_json(folder / "config.json").get("eos_token_id")
            end = end[0] if isinstance(end, list) and end else end
        if not isinstance(end, int) or not 0 <= end < 1 << 31:
            raise BadInput(
                f"{folder / 'config.json'}: has no eos_token_id, to end each document with. Add it."
            )
        return end

    def encode_rows(self, rows: list[Row]) -> Iterator[tuple[list[int], int]]:
        """Yields each row's tokens, and how many at their start are not trained on."""
        for row, encoding in zip(
            rows, self.tokenizer.encode_batch([row.text for row in rows]), strict=True
        ):
            prompt = (
                sum(end <= row.prompt_length for _, end in encoding.offsets)
                if row.prompt_length
                else 0
            )
            # A chat template may have written the opening and end tokens into the text already.
            ids = encoding.ids
            opening = [] if ids[: len(self.opening)] == self.opening else self.opening
            end = [] if self.end in ids[max(prompt, len(ids) - 2) :] else [self.end]
            yield [*opening, *ids, *end], len(opening) + prompt if row.prompt_length else 0

    def encode_text(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """Yields the tokens of one document of any length, in pieces.

        The text is tokenized in windows that overlap, and each window starts where a token does.
        `done` is the offset in the window before which all tokens have been yielded.
        """
        window, done, opening = "", 0, self.opening
        for block in blocks:
            window += block
            if len(window) < BLOCK:
                continue
            encoding = self.tokenizer.encode(window)
            starts = [start for start, _ in encoding.offsets]
            cut = max((start for start in starts if start <= len(window) - CONTEXT), default=0)
            if cut <= done:
                continue
            yield opening + [
                token
                for token, start in zip(encoding.ids, starts, strict=True)
                if done <= start < cut
            ]
            kept = max((start for start in starts if start <= cut - CONTEXT), default=0)
            window, done, opening = window[kept:], cut - kept, []
        if window:
            encoding = self.tokenizer.encode(window)
            rest = [
                token
                for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
                if start >= done
            ]
            yield [*opening, *rest, self.end]


def read_json(file: Path) -> dict[str, Any]:
    """Returns an empty object if the file is missing, or holds another kind of value."""
    try:
        value = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file}: is not JSON: {error}. Download it again.") from None
    return value if isinstance(value, dict) else {}
