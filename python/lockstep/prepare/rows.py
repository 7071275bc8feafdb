"""Says what a record is: a text, a prompt with its completion, or a chat."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from lockstep.errors import BadRow
from lockstep.prepare.messages import MOST_MESSAGES, Message, read_messages, structure
from lockstep.prepare.notices import Notices
from lockstep.prepare.records import NAME_THE_COLUMNS, Record, are_sufficient, keys_found, kind_of

# The start of a list of messages that a table holds as a string.
STORED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

# Other trainers read these, and without them a row may lose its question or its answer.
TELLING_KEYS = {"context", "system_prompt", "response", "answer", "chosen", "question", "query"}


@dataclass(slots=True)
class Text:
    text: str
    prompt: str = ""  # The start of `text`, which is not trained on.


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    prompt_length: int | None = None  # In messages, if the row is a prompt and its completion.
    variables: dict[str, Any] = field(default_factory=dict)  # For the template, with the tools.


def is_empty(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


class Columns:
    """The columns of a record that are not empty."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.values = {key: value for key, value in record.fields.items() if not is_empty(value)}
        self.unused = set(self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def take(self, key: str, default: Any = None) -> Any:
        self.unused.discard(key)
        return self.values.get(key, default)

    def string(self, key: str, default: str | None = None) -> str:
        value = self.take(key, default)
        if isinstance(value, str):
            return value
        if key in self.record.fields:
            found = "empty" if value is None else kind_of(value)
            raise BadRow(f'has no string "{key}": it is {found}. Fill it in, or remove the row.')
        raise BadRow(
            f'has no string "{key}". {keys_found(self.record.keys)} Add it, or rename a key.'
        )


def system_turn(columns: Columns, messages: list[Message]) -> list[Message]:
    system = columns.string("system", "")
    if not system:
        return []
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}]
    if messages[0].get("content") != system:
        raise BadRow('has a "system" that differs from its system message. Remove one of them.')
    return []


def read_variables(columns: Columns, wrap_tools: bool) -> dict[str, Any]:
    """ShareGPT's and OpenAI's older formats list bare functions, which templates expect wrapped."""
    key = "tools" if "tools" in columns else "functions"
    tools = structure(columns.take(key, []), key, list)
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f'has an item of "{key}" that is not an object. Give each its JSON schema.')
    if wrap_tools or key == "functions":
        tools = [
            one if "function" in one else {"type": "function", "function": one} for one in tools
        ]
    key = "chat_template_kwargs"
    variables = structure(columns.take(key, {}), key, dict)
    # With an empty list, some templates would explain tools that are not there.
    return {"tools": tools or None} | {
        key: one for key, one in variables.items() if one is not None
    }


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, str) and bool(STORED_MESSAGES.match(value))
    )


def is_stored_chat(value: Any) -> bool:
    return isinstance(value, str) and is_message_list(value) and value.rstrip().endswith("]")


def read_pair(columns: Columns) -> Text | Chat:
    prompt, completion = columns.take("prompt"), columns.take("completion")
    if is_message_list(prompt) and is_message_list(completion):
        first, second = read_messages(prompt, "prompt"), read_messages(completion, "completion")
        return Chat(first + second, len(first), read_variables(columns, wrap_tools=False))
    if is_message_list(prompt) or isinstance(completion, list):
        raise BadRow(
            'has a list as only one of "prompt" and "completion". '
            f"{keys_found(columns.record.keys)} Make both lists of messages, or both strings."
        )
    fields = columns.record.fields
    prompt = columns.string("prompt", "" if "prompt" in fields else None)
    # An empty string teaches the model to say nothing. A null is more likely a mistake.
    completion = columns.string("completion", "" if fields.get("completion") == "" else None)
    return Text(prompt + completion, prompt)


def read_chat(columns: Columns, key: str) -> Chat:
    messages = read_messages(columns.take(key), key)
    variables = read_variables(columns, wrap_tools=key == "conversations")
    return Chat(system_turn(columns, messages) + messages, None, variables)


def read_alpaca(columns: Columns) -> Chat:
    parts = [columns.string("instruction", "" if "input" in columns else None)]
    parts.append(columns.string("input", ""))
    history = structure(columns.take("history", []), "history", list)
    messages = system_turn(columns, [])
    for pair in [*history, ["\n".join(filter(None, parts)), columns.string("output")]]:
        if not isinstance(pair, list) or [type(item) for item in pair] != [str, str]:
            raise BadRow('has a "history" of another form. Make it [[question, answer], ...].')
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return Chat(messages, None, read_variables(columns, wrap_tools=True))


def read_columns(columns: Columns) -> Text | Chat | None:
    if "completion" in columns:
        return read_pair(columns)
    for key in ("messages", "conversations"):
        if key in columns:
            return read_chat(columns, key)
    if "text" in columns and is_stored_chat(columns.take("text")):
        raise BadRow('has a list of messages in "text". Rename that key to "messages".')
    if "text" in columns:
        return Text(columns.string("text"))
    if "instruction" in columns or ("output" in columns and "instruction" in columns.record.fields):
        return read_alpaca(columns)
    if "prompt" in columns:
        return read_pair(columns)
    if are_sufficient(columns.record.fields) and "input" not in columns:
        return None
    raise BadRow(f"has nothing to train on. {keys_found(columns.record.keys)} {NAME_THE_COLUMNS}")


def read_row(record: Record, notices: Notices) -> Text | Chat | None:
    """Returns None for a row whose columns are all empty."""
    columns = Columns(record)
    row = read_columns(columns)
    if isinstance(row, Chat) and len(row.messages) > MOST_MESSAGES:
        raise BadRow(f"has over {MOST_MESSAGES} messages. Split the chat.")
    if row is None:
        notices.give("has no text, and is passed over. So are later rows that have none.")
    elif columns.unused:
        used = " and ".join(f'"{key}"' for key in sorted(columns.values.keys() - columns.unused))
        unused = " and ".join(f'"{key}"' for key in sorted(columns.unused))
        notices.give(f"is read from {used}, so {unused} is not used. Later rows are read alike.")
    if row is not None and (keys := [key for key in record.keys if key.lower() in TELLING_KEYS]):
        notices.give(f'has "{keys[0]}", which is not used. If it matters, move it to a known key.')
    return row
