"""Finds where a template puts each message, by rendering the chat with a marker in each."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from lockstep.prepare.messages import Message, function_of

# Capitals and digits pass unchanged through the filters that templates use, such as tojson.
MARKER = re.compile(r"LOCKSTEP(\d{1,9})MARKER")


def marker(number: int) -> str:
    return f"LOCKSTEP{number}MARKER"


@dataclass(frozen=True)
class Marked:
    text: str  # A rendering without its markers.
    offsets: dict[int, list[int]]  # Where in `text` each marker was, by its number.


def remove_markers(rendering: str) -> Marked:
    offsets = defaultdict(list)
    removed = 0
    for match in MARKER.finditer(rendering):
        offsets[int(match[1])].append(match.start() - removed)
        removed += len(match[0])
    return Marked(MARKER.sub("", rendering), dict(offsets))


def mark_last_string(value: Any, mark: str) -> Any:
    """Returns None if `value` has no text. The mark goes before any space that may be trimmed."""
    if isinstance(value, str):
        body = value.rstrip()
        return body + mark + value[len(body) :] if body else None
    if isinstance(value, dict | list):
        for key in reversed(value.keys() if isinstance(value, dict) else range(len(value))):
            if key != "type" and (item := mark_last_string(value[key], mark)) is not None:
                copy: Any = value.copy()
                copy[key] = item
                return copy
    return None


def mark_call(call: dict[str, Any], mark: str) -> dict[str, Any]:
    function: dict[str, Any] = function_of(call) | {"name": function_of(call)["name"] + mark}
    return call | {"function": function} if "function" in call else function


def mark_message(message: Message, number: int) -> tuple[Message, int]:
    """Returns a copy, and the number of markers in it: one in each tool call, or else in the text.

    A system message gets none, because templates look for switches in it and move it about.
    """
    if calls := message.get("tool_calls"):
        marked = [mark_call(call, marker(number)) for call in calls]
        return message | {"tool_calls": marked}, len(calls)
    content = mark_last_string(message["content"], marker(number))
    if content is None or message["role"] in ("system", "developer"):
        return message, 0
    return message | {"content": content}, 1
