"""Turns a chat into its text and its supervised parts."""

import re
from collections import Counter

from lockstep.errors import BadRow
from lockstep.prepare.chat_template import ChatTemplates, Template, any_of
from lockstep.prepare.examples import Example
from lockstep.prepare.losses import notice_surprises, refuse_lost_messages
from lockstep.prepare.markers import marker, remove_markers
from lockstep.prepare.messages import Message
from lockstep.prepare.notices import Notices
from lockstep.prepare.rows import Chat
from lockstep.prepare.turns import MarkedChat, find_end_tokens, unknown
from lockstep.tokenizer_folder import FolderTokenizer

GENERATION = re.compile(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")
END_GENERATION = re.compile(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")
MARKING_MACRO = f"{{% macro marked() %}}{marker(0)}{{{{ caller() }}}}{marker(1)}{{% endmacro %}}\n"
TAIL = 256  # A turn's end token is among so many of its last characters.


def generation_spans(chat: MarkedChat) -> list[range]:
    """transformers' own offsets are wrong for a block within a macro, so markers are used."""
    source = GENERATION.sub(r"\1call marked()\2", chat.template.source)
    source = MARKING_MACRO + END_GENERATION.sub(r"\1endcall\2", source)
    marked = remove_markers(chat.template.with_source(source).render(chat.messages))
    starts, ends = marked.offsets.get(0, []), marked.offsets.get(1, [])
    if marked.text != chat.text or len(starts) != len(ends):
        raise BadRow(
            "the model's chat template changes the text of its {% generation %} blocks afterwards. "
            "Move its filters into the blocks."
        )
    return [range(start, end) for start, end in zip(starts, ends, strict=True)]


def weight_of(message: Message) -> object:
    """Axolotl and ms-swift have their own keys for an answer that is not trained on."""
    return 0 if False in (message.get("train"), message.get("loss")) else message.get("weight", 1)


class ChatRenderer:
    """Renders the chats of one dataset, and counts the tokens that end their supervised turns."""

    def __init__(self, model: FolderTokenizer, notices: Notices) -> None:
        self.templates, self.notices = ChatTemplates(model), notices
        self.added = any_of(self.templates.added)
        self.end_patterns: dict[str, re.Pattern[str]] = {}  # By the template's source.
        self.end_tokens: Counter[int] = Counter()

    def end_pattern(self, template: Template) -> re.Pattern[str]:
        if template.source not in self.end_patterns:
            ends = find_end_tokens(self.templates, template)
            self.end_patterns[template.source] = any_of(ends)
        return self.end_patterns[template.source]

    def count_end_token(self, text: str, turn: range) -> None:
        """A template may follow the stop token with others, such as the next turn's header."""
        tail = text[max(turn.start, turn.stop - TAIL) : turn.stop].rstrip()
        tokens = self.added.findall(tail)
        stops = [token for token in tokens if token in self.templates.stops]
        if stops:
            self.end_tokens[self.templates.added[stops[-1]]] += 1
        elif tokens and tail.endswith(tokens[-1]):
            last = self.templates.added[tokens[-1]]
            self.end_tokens.update({last} & self.templates.special)

    def supervised_turns(self, chat: MarkedChat) -> list[range]:
        """OpenAI's format gives the weight 0 to an answer that is not to be trained on."""
        answers = [at for at, one in enumerate(chat.messages) if one["role"] == "assistant"]
        weights = [weight_of(chat.messages[index]) for index in answers]
        if any(weight not in (0, 1) for weight in weights):
            raise BadRow('has a message with a "weight" other than 0 or 1. Use one of those.')
        if not any(weights):
            raise BadRow("has no assistant message to train on. Add one, or remove the row.")
        if not GENERATION.search(chat.template.source):
            ends = self.end_pattern(chat.template)
            trained = (index for index, weight in zip(answers, weights, strict=True) if weight)
            turns = [chat.turn(index, ends) for index in trained]
            self.end_tokens.update(
                self.templates.added[ends.findall(chat.text, turn.start, turn.stop)[-1]]
                for turn in turns
            )
            return turns
        turns = generation_spans(chat)
        if not all(weights):
            if len(turns) != len(answers):
                raise unknown('which of its blocks is the message with the "weight" 0')
            turns = [turn for turn, weight in zip(turns, weights, strict=True) if weight]
        if not any(turns):
            raise unknown("any of this chat in a {% generation %} block")
        for turn in turns:
            self.count_end_token(chat.text, turn)
        return turns

    def prompt_of(self, chat: MarkedChat, length: int) -> str:
        prompt = chat.template.render(chat.messages[:length], generation_prompt=True)
        if prompt.startswith(chat.text):
            raise BadRow("has a completion that adds nothing to its prompt. Remove the row.")
        if not chat.text.startswith(prompt):
            self.notices.give(
                "the model's chat template renders the prompt otherwise once the completion "
                "follows. As in TRL, all is trained on from the first token that differs."
            )
        self.count_end_token(chat.text, range(len(chat.text)))
        return prompt

    def render(self, row: Chat) -> Example:
        if not row.messages:
            raise BadRow("has no messages. Remove the row.")
        chat = MarkedChat(self.templates.choose(row.variables), row.messages)
        example = Example(chat.text, is_chat=True)
        refuse_lost_messages(chat)
        notice_surprises(chat, self.notices)
        if row.prompt_length is None:
            example.turns = self.supervised_turns(chat)
        else:
            example.prompt = self.prompt_of(chat, row.prompt_length)
        return example
