"""Finds the assistant's turns in a chat's text, for a template that does not mark them.

A turn runs from the end of the generation prompt up to and including its end token. Templates may
render a message otherwise once more messages follow it, so that lengths alone cannot tell.
"""

import json
import re
from os.path import commonprefix

from lockstep.errors import BadRow
from lockstep.prepare.chat_template import ChatTemplates, Template, any_of
from lockstep.prepare.markers import Marked, mark_message, marker, remove_markers
from lockstep.prepare.messages import Message

PROBE = [
    {"role": role, "content": marker(number)}
    for number, role in enumerate(["user", "assistant", "user", "assistant"])
]


def unknown(what: str) -> BadRow:
    return BadRow(
        f"the model's chat template does not show {what}. Put {{% generation %}} and "
        "{% endgeneration %} around the assistant's part of the template, or write rows whose "
        '"prompt" and "completion" are lists of messages.'
    )


def find_end_tokens(templates: ChatTemplates, template: Template) -> set[str]:
    """Returns the model's stop tokens, and the token that follows an answer if it is no such."""
    rendering = template.render(PROBE)
    added = any_of(templates.added)
    after_last = added.findall(rendering.partition(marker(3))[2])
    after_earlier = added.findall(rendering.partition(marker(1))[2].partition(marker(2))[0])
    if not after_last:
        raise unknown("a special token at the end of an answer")
    return templates.stops | {
        tokens[0]
        for tokens in (after_last, after_earlier)
        if tokens and templates.stops.isdisjoint(tokens)
    }


class MarkedChat:
    """A chat, its text, and where in the text each message is."""

    def __init__(self, template: Template, messages: list[Message]) -> None:
        self.template, self.messages = template, messages
        self.text = template.render(messages)
        marked = [mark_message(message, index) for index, message in enumerate(messages)]
        self.marked_messages = [message for message, _ in marked]
        self.marker_counts = [count for _, count in marked]
        self.marked: Marked = remove_markers(template.render(self.marked_messages))

    def is_left_out(self, index: int) -> bool:
        return len(self.marked.offsets.get(index, ())) < self.marker_counts[index]

    def last_marker(self, index: int) -> int:
        return self.marked.offsets[index][self.marker_counts[index] - 1]

    def start_of_first_message(self) -> int | None:
        """An empty chat cannot be rendered, so the generation prompt is taken from another."""
        plain, prompt = (self.template.render(PROBE[:1], wanted) for wanted in (False, True))
        header = prompt.removeprefix(plain)
        if not header or header == prompt or header not in self.text:
            return None
        return self.text.index(header) + len(header)

    def start_after_earlier_message(self, index: int) -> int | None:
        """Lays the generation prompt beside the text from the last marker before the turn."""
        anchor = next((at for at in reversed(range(index)) if self.marker_counts[at]), None)
        if anchor is None:
            return None

        def after_anchor(messages: list[Message], generation_prompt: bool) -> str:
            parts = self.template.render(messages, generation_prompt).split(marker(anchor))
            return "".join(parts[self.marker_counts[anchor] :])

        header = after_anchor(self.marked_messages[:index], True)
        offset = self.last_marker(anchor)
        if not self.text.startswith(header, offset):
            # A generation prompt may open a think block, which the template drops from past turns.
            # What it shares with a plain answer in this place is the turn's header.
            plain = list(self.marked_messages)
            plain[index] = {"role": "assistant", "content": marker(index)}
            header = commonprefix([header, after_anchor(plain, False)])
        return offset + len(header) if header and self.text.startswith(header, offset) else None

    def start_of_turn(self, index: int) -> int | None:
        if index == 0:
            return self.start_of_first_message()
        prompt = self.template.render(self.messages[:index], generation_prompt=True)
        if self.text.startswith(prompt):
            return len(prompt)
        return self.start_after_earlier_message(index)

    def turn(self, index: int, end_tokens: re.Pattern[str]) -> range:
        """The end token is sought after the answer's text, which may itself quote one."""
        if self.marked.text != self.text:
            raise unknown("where it puts these messages")
        start = self.start_of_turn(index)
        last = self.last_marker(index) if self.marker_counts[index] else start
        if start is None or last is None or last < start:
            raise unknown(f"where message {index + 1} begins")
        end = end_tokens.search(self.text, last)
        later = (at for at in range(index + 1, len(self.messages)) if self.marker_counts[at])
        limit = next((self.marked.offsets[at][0] for at in later), len(self.text))
        calls = json.dumps(self.messages[index].get("tool_calls"), ensure_ascii=False, default=str)
        if end is None or end.end() > limit or end_tokens.search(calls):
            raise unknown(f"where message {index + 1} ends")
        return range(start, end.end())
