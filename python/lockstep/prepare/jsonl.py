"""Reads JSONL, where each line is a text, or a prompt with its completion."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lockstep.prepare.errors import BadInput
from lockstep.prepare.text_files import BLOCK, check_text

LONGEST_ROW = 1 << 24  # In characters. A row is held in memory whole.
ROW_OVERHEAD = 64  # Each row counts as so many more characters, which limits a batch of tiny rows.


@dataclass
class Row:
    text: str
    prompt_length: int = 0  # So many characters at the start are not trained on.


def is_jsonl(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def parse_row(line: str, place: str) -> Row:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        raise BadInput(
            f"{place}: is not JSON: {cause}. Put one whole object on each line."
        ) from None
    fields = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    is_pair = "completion" in fields or ("prompt" in fields and "text" not in fields)
    keys = ["prompt", "completion"] if is_pair else ["text"]
    for key in keys:
        if not isinstance(fields.get(key), str):
            raise BadInput(
                f'{place}: has no string "{key}". '
                'A row is {"text": ...}, or {"prompt": ..., "completion": ...}.'
            )
    text = "".join(fields[key] for key in keys)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{place}: has half of a surrogate pair. Repair that \\u escape.") from None
    return Row(text, len(fields["prompt"]) if len(keys) == 2 else 0)


def read_rows(stream: IO[str], path: Path) -> Iterator[list[Row]]:
    """Yields batches of about BLOCK characters. It skips blank lines, and rows with no text."""
    batch: list[Row] = []
    size = 0
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise BadInput(
                f"{path}:{number}: is over the limit of {LONGEST_ROW} characters. Split it."
            )
        # Files that were joined with cat keep their byte order marks.
        line = check_text(line, path, number).lstrip("\ufeff").strip()
        if line and (row := parse_row(line, f"{path}:{number}")).text:
            batch.append(row)
            size += len(row.text) + ROW_OVERHEAD
        if size >= BLOCK:
            yield batch
            batch, size = [], 0
    yield batch
