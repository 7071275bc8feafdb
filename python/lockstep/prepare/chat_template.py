"""Renders chats with a model's template, through transformers."""

import os
import re
from datetime import UTC, datetime, tzinfo
from typing import Any, Self

from lockstep.errors import BadInput, BadRow, brief
from lockstep.prepare.messages import Message
from lockstep.tokenizer_file import read_json
from lockstep.tokenizer_folder import FolderTokenizer, token_ids

# These are arguments of apply_chat_template, which a row must not change.
RESERVED_VARIABLES = (
    "add_generation_prompt",
    "continue_final_message",
    "conversation",
    "conversations",
    "messages",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
    "tokenize",
)


def stop_the_clock() -> None:
    """Gives templates one time for all rows, since the renderings of a chat must agree."""
    from transformers.utils import chat_template_utils

    seconds = os.environ.get("SOURCE_DATE_EPOCH")
    try:
        moment = datetime.fromtimestamp(int(seconds), UTC) if seconds else datetime.now()
    except (ValueError, OverflowError, OSError):
        raise BadInput("SOURCE_DATE_EPOCH is not a time. Set it to seconds since 1970.") from None

    class StoppedClock(datetime):
        @classmethod
        def now(cls, tz: tzinfo | None = None) -> Self:
            return cls.combine(moment.date(), moment.timetz())

    chat_template_utils.datetime = StoppedClock


class ChatTemplates:
    """A folder's chat templates, and the tokens that can end a turn."""

    def __init__(self, model: FolderTokenizer) -> None:
        self.tokenizer = tokenizer = model.pretrained
        folder = model.folder
        if not tokenizer.chat_template:  # transformers reads this file only for a processor.
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        if not tokenizer.chat_template:
            raise BadRow(
                f"is a chat, but {folder} has no chat template. Put the chat_template.jinja of the "
                'model\'s instruct version there, or write "prompt" and "completion" as strings.'
            )
        for setting in ("split_special_tokens", "sanitize_control_tokens"):
            if getattr(tokenizer, setting, False):
                raise BadInput(
                    f'{folder / "tokenizer_config.json"}: sets "{setting}", which Lockstep cannot '
                    "honour in chats. Remove that key."
                )
        stop_the_clock()
        added = model.backend.get_added_tokens_decoder()
        # Some tokenizers add runs of spaces and newlines, which are ordinary text.
        self.added: dict[str, int] = {
            token.content: id for id, token in added.items() if token.content.strip()
        }
        self.special: set[int] = {id for id, token in added.items() if token.special}
        stops = token_ids(model.end_token)
        for name in ("generation_config.json", "config.json"):
            stops += token_ids(read_json(folder / name).get("eos_token_id"))
        self.stops: set[str] = {text for text, id in self.added.items() if id in stops}

    def choose(self, variables: dict[str, Any]) -> "Template":
        """A model may have several templates, such as one for chats with tools."""
        for name in RESERVED_VARIABLES:
            if name in variables:
                raise BadRow(f'has "{name}" in "chat_template_kwargs". Remove it.')
        variables = dict(variables)
        name = variables.pop("chat_template", None)
        try:
            source = self.tokenizer.get_chat_template(name, variables["tools"])
        except (ValueError, TypeError):
            source = None
        if not isinstance(source, str) or "{" not in source:
            templates = self.tokenizer.chat_template
            names = ", ".join(sorted(templates)) if isinstance(templates, dict) else "default"
            raise BadRow(
                f'needs the chat template "{str(name or "default")[:40]}", and the model has only: '
                f'{names}. Name one as "chat_template" in the row\'s "chat_template_kwargs".'
            )
        return Template(self.tokenizer, source, variables)


class Template:
    """One template, with one row's tools and variables."""

    def __init__(self, tokenizer: Any, source: str, variables: dict[str, Any]) -> None:
        self.tokenizer, self.source, self.variables = tokenizer, source, variables

    def with_source(self, source: str) -> "Template":
        return Template(self.tokenizer, source, self.variables)

    def without_tools(self) -> "Template":
        return Template(self.tokenizer, self.source, self.variables | {"tools": None})

    def render(self, messages: list[Message], generation_prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self.variables,
            )
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(
                f"is refused by the model's chat template: {brief(error)}. "
                "Change the row, or the model's chat_template.jinja."
            ) from None
        return text


def any_of(texts: set[str] | dict[str, int]) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
