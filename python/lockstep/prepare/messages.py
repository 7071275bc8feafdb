"""Brings the messages of OpenAI's and ShareGPT's formats into the form that templates expect."""

import json
from typing import Any

from lockstep.errors import BadRow
from lockstep.prepare.records import column_of, kind_of

Message = dict[str, Any]

# Finding the turns renders a chat once for each, so the time grows with the square of this.
MOST_MESSAGES = 2048
DEEPEST_NESTING = 64
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "environment")
OTHER_NAMES_OF_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model"], "assistant"),
}
MESSAGE_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


def check_nesting(value: Any, key: str, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > DEEPEST_NESTING:
            raise BadRow(f'has "{key}" nested over {DEEPEST_NESTING} deep. Flatten it.')
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, key, depth + 1)


def structure(value: Any, key: str, *kinds: type) -> Any:
    """Returns a list or an object, which CSV and ShareGPT store as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRow(
                f'has a string as "{key}" that is not JSON. Write it with json.dumps, not as '
                "Python prints it, or save the rows as JSONL or Parquet."
            ) from None
    if not isinstance(value, kinds):
        raise BadRow(f'has "{key}" that is {kind_of(value)}. Make it {kind_of(kinds[0]())}.')
    check_nesting(value, key)
    return value


def read_calls(value: Any, key: str) -> list[dict[str, Any]]:
    """Turns ShareGPT's and OpenAI's older `function_call` into `tool_calls`."""
    calls = structure(value, key, dict, list)
    calls = calls if isinstance(calls, list) else [calls]
    return [{"type": "function", "function": call} for call in calls]


def function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else None


def check_calls(calls: Any, name: str) -> None:
    functions = map(function_of, calls) if isinstance(calls, list) else [None]
    if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
        raise BadRow(
            f"has a tool call without a name in {name}. "
            'A call is {"type": "function", "function": {"name": ..., "arguments": {...}}}.'
        )


def read_content(content: Any, name: str) -> Any:
    """Content is a string or a list of parts. Few templates know parts, so one is unwrapped."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRow(f'has {kind_of(content)} as the "content" of {name}. Make it a string.')
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise BadRow(f"has a part that is not text, such as an image, in {name}. Remove it.")
    return content[0]["text"] if len(content) == 1 else content


def read_message(value: Any, name: str) -> Message:
    items = value.items() if isinstance(value, dict) else ()
    message: Message = {
        MESSAGE_KEYS.get(column_of(key), str(key)): item
        for key, item in items
        if item not in (None, [])
    }
    if not isinstance(message.get("role"), str):
        raise BadRow(f'has no "role" in {name}. A message is {{"role": ..., "content": ...}}.')
    role = column_of(message["role"])
    if role == "function_call":
        message |= {"function_call": message.get("content"), "content": ""}
        role = "assistant"
    message["role"] = role = OTHER_NAMES_OF_ROLES.get(role, role)
    if role not in ROLES:
        raise BadRow(f'has the role "{role[:40]}" in {name}. Use system, user, assistant or tool.')
    if "function_call" in message:
        message["tool_calls"] = read_calls(message.pop("function_call"), "function_call")
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = structure(message["tool_calls"] or [], "tool_calls", list)
    if message.get("tool_calls"):
        check_calls(message["tool_calls"], name)
    else:
        message.pop("tool_calls", None)
    if "content" not in message and "tool_calls" not in message:
        raise BadRow(f'has no "content" in {name}. Add it, or remove the message.')
    if "content" in message and role != "tool":  # A tool may return any JSON.
        message["content"] = read_content(message["content"], name)
    return message


def read_messages(value: Any, key: str) -> list[Message]:
    values = structure(value, key, list)
    return [read_message(one, f'message {n} of "{key}"') for n, one in enumerate(values, 1)]
