"""What the readers of all formats give: one record for each row of a file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

LONGEST_ROW = 1 << 24  # In characters. A row is held in memory whole.
TOO_LONG = f"is over the limit of {LONGEST_ROW} characters. Split it."

# A table holds rows that can be trained on if it has one of these sets of columns.
SUFFICIENT_COLUMNS = (
    {"text"},
    {"prompt", "completion"},
    {"messages"},
    {"conversations"},
    {"instruction", "output"},
)
OPTIONAL_COLUMNS = {"input", "history", "system", "tools", "functions", "chat_template_kwargs"}
COLUMNS = OPTIONAL_COLUMNS.union(*SUFFICIENT_COLUMNS)
NAME_THE_COLUMNS = (
    'Rename the keys to "text", or "prompt" and "completion", or "messages", or "conversations", '
    'or "instruction" and "output".'
)


@dataclass(slots=True)
class Record:
    fields: dict[str, Any]  # The values of those COLUMNS that the row has.
    keys: list[str]  # Its keys as the file spells them, for messages.
    row: int  # Its first line, or its number in a file whose rows are not lines.
    place: str  # How a message names it.


def column_of(key: str) -> str:
    return key.strip().lower()


def are_sufficient(keys: Iterable[str]) -> bool:
    columns = set(map(column_of, keys))
    return any(needed <= columns for needed in SUFFICIENT_COLUMNS)


def keys_found(keys: list[str]) -> str:
    shown = ", ".join(f'"{key[:40]}"' for key in keys[:12])
    return f"Its keys are {shown}{' and more' * (len(keys) > 12)}." if keys else "It has no keys."


def kind_of(value: object) -> str:
    """Names a value's type as JSON does."""
    kinds = {str: "a string", list: "a list", dict: "an object", int: "a number", float: "a number"}
    return "null" if value is None else kinds.get(type(value), f"of type {type(value).__name__}")
