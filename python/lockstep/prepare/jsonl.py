"""Reads JSONL, where each line is a text, or a prompt with its completion."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lockstep.errors import BadInput
from lockstep.prepare.text_files import check_text

LONGEST_ROW = 1 << 24  # In characters. A row is held in memory whole.
BATCH_BYTES = 1 << 18  # A batch of rows is tokenized at once, and ends with the row that fills it.
ROW_OVERHEAD = 64  # Each row counts as so many more bytes, which limits a batch of tiny rows.
KEYS = ("text", "prompt", "completion")


@dataclass
class Row:
    text: str
    line: int
    prompt_length: int = 0  # So many characters at the start are not trained on.


def is_jsonl(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def parse_row(line: str, path: Path, number: int) -> Row:
    place = f"{path}:{number}"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        raise BadInput(
            f"{place}: is not JSON: {cause}. Put one whole object on each line."
        ) from None
    items = value.items() if isinstance(value, dict) else ()
    fields = {key.lower(): item for key, item in items if key.lower() in KEYS}
    del value, items  # The other keys may hold far more memory than the text.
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
    return Row(text, number, len(fields["prompt"]) if len(keys) == 2 else 0)


def read_rows(stream: IO[str], path: Path) -> Iterator[list[Row]]:
    """Yields batches of about BATCH_BYTES. It skips blank lines, and rows with no text.

    A batch is valid only until the next is asked for.
    """
    batch: list[Row] = []
    size = 0
    number = 0
    while line := stream.readline(LONGEST_ROW + 1):
        number += 1
        if len(line) > LONGEST_ROW and not line.endswith("\n"):
            raise BadInput(
                f"{path}:{number}: is over the limit of {LONGEST_ROW} characters. Split it."
            )
        # Files that were joined with cat keep their byte order marks.
        line = check_text(line, path, number).lstrip("\ufeff").strip()
        if line and (row := parse_row(line, path, number)).text:
            batch.append(row)
            size += len(row.text[:BATCH_BYTES].encode()) + ROW_OVERHEAD
        # A long row is let go as soon as it is used, so that it never meets the next in memory.
        line, row = "", Row("", 0)
        if size >= BATCH_BYTES:
            yield batch
            batch.clear()
            size = 0
    yield batch
