"""Reads JSON objects that follow each other, as in JSONL, or that are the items of an array."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from lockstep.errors import BadInput
from lockstep.prepare.records import COLUMNS, LONGEST_ROW, TOO_LONG, Record, column_of, kind_of
from lockstep.prepare.text_files import BLOCK, check_text

SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined with cat keep their byte order marks.
DECODER = json.JSONDecoder()


def is_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether more text could cure the error. No literal or escape has over 12 characters."""
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - 12


class JsonText:
    """Gives the json library one value at a time, and holds little more than that value."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self.stream, self.path = stream, path
        self.text, self.offset = "", 0
        self.line = 1  # The line that `offset` is on.

    def advance(self, offset: int) -> None:
        self.line += self.text.count("\n", self.offset, offset)
        self.offset = offset

    def read_more(self) -> bool:
        """Doubles the unread text, up to just past the limit. Returns False at the file's end."""
        self.text, self.offset = self.text[self.offset :], 0
        block = self.stream.read(min(max(BLOCK, len(self.text)), LONGEST_ROW + 1 - len(self.text)))
        self.text += check_text(block, self.path, self.line + self.text.count("\n"))
        return bool(block)

    def peek(self) -> str:
        """Passes over white space, and returns the next character, or "" at the file's end."""
        while True:
            space = SPACE.match(self.text, self.offset)
            self.advance(space.end() if space else self.offset)
            if self.offset < len(self.text) or not self.read_more():
                return self.text[self.offset : self.offset + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.offset += found
        return found

    def not_json(self, cause: str) -> BadInput:
        return BadInput(
            f"{self.path}:{self.line}: is not JSON: {cause}. "
            "Put one whole object on each line, or all objects in one array."
        )

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.offset)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.offset, error.pos)
                cause = error.msg.removesuffix(" at") + f" on line {line}" * (line != self.line)
                if not is_cut_short(error):
                    raise self.not_json(cause) from None
            except (ValueError, RecursionError):
                raise self.not_json("it is nested too deeply, or a number is too long") from None
            else:
                if end - self.offset > LONGEST_ROW:
                    break
                self.advance(end)
                if end > 2 * BLOCK:  # A long row's text is let go before the row is used.
                    self.text, self.offset = self.text[end:], 0
                return value
            if len(self.text) - self.offset > LONGEST_ROW:
                break
            if not self.read_more():
                raise self.not_json(cause)
        raise BadInput(f"{self.path}:{self.line}: {TOO_LONG}")

    def record(self, number: int | None = None) -> Record:
        """An array may be all on one line, so its items are known by their `number`."""
        self.peek()
        line = self.line
        place = f"{self.path}:{line}" + (f": row {number}" if number else "")
        value = self.value()
        if not isinstance(value, dict):
            raise BadInput(
                f"{place}: is {kind_of(value)}, not an object. "
                'Write each row as {"text": ...} or {"messages": [...]}.'
            )
        fields = {column_of(key): item for key, item in value.items() if column_of(key) in COLUMNS}
        return Record(fields, list(islice(value, 20)), number or line, place)


def read_json_records(stream: IO[str], path: Path) -> Iterator[Record]:
    text, numbers = JsonText(stream, path), count(1)
    while text.peek():
        if not text.take("["):
            yield text.record()
            continue
        while not text.take("]"):
            yield text.record(next(numbers))
            if not text.take(",") and text.peek() != "]":
                raise text.not_json("a comma or the end of the array is missing")
