"""A row as the tokenizer gets it: a text, and which of it is supervised."""

from dataclasses import dataclass

from lockstep.errors import BadRow
from lockstep.prepare.records import LONGEST_ROW, TOO_LONG


@dataclass(slots=True)
class Example:
    """With neither `prompt` nor `turns`, all is supervised."""

    text: str
    prompt: str = ""  # The first tokens are not supervised, as far as they are also this text's.
    turns: list[range] | None = None  # A token is supervised if it has a character in one of them.
    is_chat: bool = False  # The template has written the opening and end tokens.

    def __post_init__(self) -> None:
        if len(self.text) > LONGEST_ROW:
            raise BadRow(TOO_LONG)
        try:
            self.text.encode()
        except UnicodeEncodeError:
            raise BadRow("has half of a surrogate pair. Repair that \\u escape.") from None

    def has_prompt(self) -> bool:
        return self.is_chat or bool(self.prompt)
