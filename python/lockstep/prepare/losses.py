"""Finds the parts of a chat that its template leaves out, which it does without an error."""

import json
from typing import Any

from lockstep.errors import BadRow
from lockstep.prepare.messages import function_of
from lockstep.prepare.notices import Notices
from lockstep.prepare.turns import MarkedChat

SAMPLE = 32  # A text is sought by so many characters from either of its ends.


def content_is_lost(chat: MarkedChat, index: int) -> bool:
    """For content that is not a string, which a template may skip, or print as Python does."""
    message = chat.messages[index]
    if isinstance(message.get("content", ""), str):
        return False
    if message["role"] != "tool" and repr(message["content"]) in chat.text:
        return True
    emptied = [*chat.messages[:index], message | {"content": ""}, *chat.messages[index + 1 :]]
    return chat.template.render(emptied) == chat.text


def refuse_lost_messages(chat: MarkedChat) -> None:
    for index, message in enumerate(chat.messages):
        if content_is_lost(chat, index):
            what, remedy = 'the form of "content" in', "Make it a string"
        elif not chat.is_left_out(index):
            continue
        elif "tool_calls" in message:
            what, remedy = "the tool calls in", "Remove them"
        else:
            what, remedy = f'the role "{message["role"]}" of', "Change the role"
        raise BadRow(
            f"the model's chat template does not know {what} message {index + 1}, which would be "
            f"lost. {remedy}, or give the model a chat_template.jinja that does."
        )


def is_missing(text: Any, chat: MarkedChat) -> bool:
    """Templates take their switches out of a system message, and thoughts out of an answer."""
    if not isinstance(text, str):
        return False
    text = text.rpartition("</think>")[2].replace("/no_think", "").replace("/think", "").strip()
    return text[:SAMPLE] not in chat.text and text[-SAMPLE:] not in chat.text


def notice_surprises(chat: MarkedChat, notices: Notices) -> None:
    """These are as the model will see them in use, and as in TRL, so they are not refused."""
    template, last = chat.template, chat.messages[-1]
    if template.variables["tools"] and template.without_tools().render(chat.messages) == chat.text:
        notices.give("the model's chat template leaves out the list of tools.")
    if any(
        is_missing(last.get(key), chat) for key in ("reasoning_content", "thinking", "reasoning")
    ):
        notices.give("the model's chat template leaves out the reasoning of the last answer.")
    for message in chat.messages:
        if message["role"] in ("system", "developer") and is_missing(message.get("content"), chat):
            notices.give("the model's chat template leaves out the system message.")
        if "tool_calls" in message and is_missing(message.get("content"), chat):
            notices.give("the model's chat template leaves out the text beside a tool call.")
        for call in message.get("tool_calls", ()):
            arguments = function_of(call).get("arguments")
            if (
                isinstance(arguments, str)
                and json.dumps(arguments, ensure_ascii=False) in chat.text
            ):
                notices.give(
                    "a tool call's \"arguments\" is a string, which the model's chat template puts "
                    "in quotes. Make it an object, unless the model is to write such quotes."
                )
