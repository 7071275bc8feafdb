"""Chats. Each template here has one habit of the published ones, which tests/crosscheck uses."""

import json
from datetime import date

import pytest

from tests.preparing import CALL, END, EOS, INPUTS, Workshop, jsonl, run_python

HEADER = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
PLAIN = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>\n"
    "{% endfor %}" + HEADER
)
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{{ m.content }}{% if m.tool_calls is defined %}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<|call|>"
    "{% else %}<|end|>{% endif %}{% endfor %}" + HEADER
)
# Only the last answer keeps its thought, and the generation prompt may hold an empty one.
THINKING = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:"
    "{% if think is false %}<think></think>{% endif %}{% endif %}"
)
# The system message goes before the last question, and there is no generation prompt.
MOVING_SYSTEM = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{% if m is sameas last %}{{ messages[0].content }} {% endif %}{{ m.content }}]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}A:{{ m.content }}<|end|>"
    "\n{% endgeneration %}{% else %}U:{{ m.content }}{% endif %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content} | others


SYSTEM = {"role": "system", "content": "S"}
TWO_TURNS = [user("Q"), assistant("A"), user("R"), assistant("B")]
FUNCTION = {"name": "add", "arguments": {"x": 1}}
CALLS = [{"type": "function", "function": FUNCTION}]


def turn(role, content):
    return f"<|turn|>{role}:{content}<|end|>\n"


def answer(content):
    return f"<|turn|>assistant:«{content}<|end|>»\n"


@pytest.mark.parametrize("name", ["messages", "turns", "sharegpt", "alpaca"])
def test_each_form_of_a_chat_is_what_the_template_renders(tmp_path, name):
    case = INPUTS / "chat-and-alpaca-rows"
    shop = Workshop(tmp_path, case / "model")
    dataset = shop.prepare(case / f"{name}.jsonl")
    row = {"prompt": "user: Cat?</s>", "completion": "assistant: naps</s>"}
    assert dataset.meta["has_prompts"]
    assert dataset.meta["end_tokens"] == [1]
    assert shop.locate(dataset)[0]["text"] == "user: Cat?</s>assistant: naps</s>"
    written_out = shop.rows(row)
    assert (dataset.documents, dataset.masks) == (written_out.documents, written_out.masks)


def test_every_answer_is_supervised_up_to_its_end_token_whatever_it_holds(tmp_path):
    quoted = "<|turn|>assistant:x<|end|>"
    chats = [
        [SYSTEM, *TWO_TURNS, user("unanswered")],
        [user("same"), assistant("same"), user(quoted), assistant(f"a{quoted}é \n")],
        [assistant("Hello"), user(""), assistant(""), assistant("again")],
        [user("Q"), assistant("A", weight=0), user("R"), assistant("B", weight=1)],
        [user([{"type": "text", "text": "Q"}]), {"Role": "Assistant", "Content": "A", "x": None}],
    ]
    dataset = Workshop(tmp_path, chat_template=PLAIN).rows(*({"messages": one} for one in chats))
    q, r = turn("user", "Q"), turn("user", "R")
    assert dataset.texts() == [
        f"<s>{turn('system', 'S')}{q}{answer('A')}{r}{answer('B')}{turn('user', 'unanswered')}",
        f"<s>{turn('user', 'same')}{answer('same')}{turn('user', quoted)}"
        + answer(f"a{quoted}é \n"),
        f"<s>{answer('Hello')}{turn('user', '')}{answer('')}{answer('again')}",
        f"<s>{q}{turn('assistant', 'A')}{r}{answer('B')}",
        f"<s>{q}{answer('A')}",
    ]
    assert (dataset.meta["end_tokens"], dataset.notices) == ([END], [])


def test_a_chat_longer_than_a_window_keeps_its_mask(tmp_path):
    long = "é word" * 15_000
    messages = [user(long), assistant(long), user(long), assistant("B")]
    rows = [{"messages": messages}, {"prompt": messages[:1], "completion": messages[1:2]}]
    assert Workshop(tmp_path, chat_template=PLAIN).rows(*rows).texts() == [
        f"<s>{turn('user', long)}{answer(long)}{turn('user', long)}{answer('B')}",
        f"<s>{turn('user', long)}<|turn|>assistant:«{long}<|end|>\n»",
    ]


def test_alpaca_and_sharegpt_rows_have_their_system_turn_and_history(tmp_path):
    speakers = zip(["human", "gpt"] * 2, ["Q", "A", "R\nI", "B"], strict=True)
    rows = [
        {"instruction": "R", "input": "I", "output": "B", "system": "S", "history": [["Q", "A"]]},
        {"system": "S", "conversations": [{"from": who, "value": say} for who, say in speakers]},
    ]
    text = f"<s>{turn('system', 'S')}{turn('user', 'Q')}{answer('A')}"
    text += turn("user", "R\nI") + answer("B")
    assert Workshop(tmp_path, chat_template=PLAIN).rows(*rows).texts() == [text] * 2


def test_tool_calls_are_supervised_and_their_results_are_not(tmp_path):
    shop = Workshop(tmp_path, chat_template=WITH_TOOLS)
    (shop.model / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, CALL]}))
    tools = [{"type": "function", "function": {"name": "add"}}]
    result = {"role": "tool", "content": "2"}
    said = {"human": "Q", "function_call": json.dumps(FUNCTION), "observation": "2", "gpt": "A"}
    dataset = shop.rows(
        {
            "tools": tools,
            "messages": [
                user("Q"),
                assistant(None, tool_calls=CALLS),
                result,
                assistant("A", tool_calls=[]),
            ],
        },
        {
            "functions": [{"name": "add"}],
            "messages": [
                user("Q"),
                assistant(None, function_call=FUNCTION),
                result,
                assistant("A"),
            ],
        },
        {
            "tools": '[{"name": "add"}]',
            "conversations": [{"from": who, "value": say} for who, say in said.items()],
        },
    )
    text = f'{json.dumps(tools)}<|turn|>user:Q<|end|><|turn|>assistant:«add{{"x": 1}}<|call|>»'
    assert dataset.texts() == [text + "<|turn|>tool:2<|end|><|turn|>assistant:«A<|end|>»"] * 3
    assert sorted(dataset.meta["end_tokens"]) == [END, CALL]


def test_a_template_may_render_past_turns_otherwise(tmp_path):
    thoughts = [user("Q"), assistant("<t>A", reasoning_content="a"), user("R")]
    dataset = Workshop(tmp_path, chat_template=THINKING).rows(
        {"messages": [*thoughts, assistant("B", reasoning_content="b")]},
        {"messages": [*thoughts, assistant("B")], "chat_template_kwargs": {"think": False}},
    )
    start = "<|turn|>user:Q<|end|><|turn|>assistant:«<t>A<|end|>»<|turn|>user:R<|end|>"
    assert dataset.texts() == [
        start + "<|turn|>assistant:«<think>b</think>B<|end|>»",
        start + "<|turn|>assistant:<think></think>«B<|end|>»",
    ]


def test_a_template_may_move_the_system_message(tmp_path):
    shop = Workshop(tmp_path, chat_template=MOVING_SYSTEM)
    dataset = shop.rows({"messages": [SYSTEM, user("Q"), assistant("A \n"), *TWO_TURNS[2:]]})
    assert (dataset.texts(), dataset.meta["end_tokens"]) == (["[Q]« A</s>»[S R]« B</s>»"], [EOS])


@pytest.mark.parametrize("in_macro", [False, True])
def test_generation_blocks_decide_what_is_supervised(tmp_path, in_macro):
    template = f"{{% macro all() %}}{MARKED}{{% endmacro %}}{{{{ all() }}}}" if in_macro else MARKED
    dataset = Workshop(tmp_path, chat_template=template).rows(
        {"messages": TWO_TURNS},
        {"messages": [user("Q"), assistant("A", weight=0), *TWO_TURNS[2:]]},
    )
    assert dataset.texts() == [
        "U:Q«A:A<|end|>\n»U:R«A:B<|end|>\n»",
        "U:QA:A<|end|>\nU:R«A:B<|end|>\n»",
    ]
    assert dataset.meta["end_tokens"] == [END]


def test_all_of_a_completion_is_supervised_and_none_of_its_prompt(tmp_path):
    row = {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}
    dataset = Workshop(tmp_path, chat_template=PLAIN).rows(row, {"text": "t"}, row)
    prompt = f"<s>{turn('user', 'Q')}{turn('assistant', 'A')}{turn('user', 'R')}<|turn|>assistant:"
    assert dataset.texts() == [prompt + "«B<|end|>\n»", "«<s>t</s>»", prompt + "«B<|end|>\n»"]
    assert dataset.meta["end_tokens"] == [END, EOS]


def test_a_template_gets_todays_date_unless_another_is_set(tmp_path):
    shop = Workshop(tmp_path, chat_template="{{ strftime_now('%Y-%m-%d %f') }}" + PLAIN)
    before = date.today().isoformat()
    first, second = shop.rows(*[{"messages": TWO_TURNS}] * 2, SOURCE_DATE_EPOCH="").texts()
    assert first == second
    assert first[:10] in (before, date.today().isoformat())
    [text] = shop.rows({"messages": TWO_TURNS[:2]}, SOURCE_DATE_EPOCH="86400").texts()
    assert text == f"1970-01-02 000000<s>{turn('user', 'Q')}{answer('A')}"


def test_templates_are_found_in_each_of_their_files(tmp_path):
    def first_words(*rows):
        return [text.split()[0] for text in shop.rows(*rows).texts()]

    chat = {"messages": TWO_TURNS}
    shop = Workshop(tmp_path)
    assert "has no chat template" in shop.row_refusal(chat)
    shop.write("model/chat_template.json", json.dumps({"chat_template": "json " + PLAIN}))
    assert first_words(chat) == ["json"]
    named = [{"name": name, "template": f"{name} {PLAIN}"} for name in ("default", "tool_use")]
    shop = Workshop(tmp_path, chat_template=named)
    assert first_words(chat, chat | {"tools": [{"name": "add"}]}) == ["default", "tool_use"]
    shop.write("model/chat_template.jinja", "jinja " + PLAIN)
    (shop.model / "additional_chat_templates").mkdir()
    shop.write("model/additional_chat_templates/rag.jinja", "rag " + PLAIN)
    by_name = chat | {"chat_template_kwargs": {"chat_template": "rag"}}
    assert first_words(chat, by_name) == ["jinja", "rag"]
    by_name["chat_template_kwargs"]["chat_template"] = "other"
    assert 'template "other", and the model has only: default, rag' in shop.row_refusal(by_name)


def test_what_may_be_a_mistake_is_said_once(tmp_path):
    template = WITH_TOOLS.replace("if tools", "if false").replace(
        "in messages", "in messages if m.role != 'system'"
    )
    call = {"function": {"name": "add", "arguments": "{}"}}
    row = {
        "text": "t",
        "tools": [{"name": "add"}],
        "messages": [
            {"role": "system", "content": "Be brief"},
            user("Q"),
            assistant("", tool_calls=[call], reasoning_content="Hm"),
        ],
    }
    notices = (
        Workshop(tmp_path, chat_template=template, eos_token="<|call|>").rows(row, row).notices
    )
    causes = ['"text" is not used', "list of tools", "reasoning", "system message", "is a string"]
    for notice, cause in zip(notices, causes, strict=True):
        assert notice.startswith("lockstep: a.jsonl:1: ")
        assert cause in notice


def test_a_table_holds_a_chat_as_structs_or_as_json(tmp_path):
    shop = Workshop(tmp_path, chat_template=WITH_TOOLS, eos_token="<|call|>")
    other = [{"type": "function", "function": {"name": "say", "arguments": {"y": "z"}}}]
    rows = [{"messages": [user("Q"), assistant("", tool_calls=calls)]} for calls in (CALLS, other)]
    expected = shop.rows(*rows).texts()
    code = """
import csv, json, pyarrow as pa, pyarrow.parquet as pq
chats = [json.loads(line)["messages"] for line in open("a.jsonl")]
pq.write_table(pa.table({"messages": chats}), "structs.parquet")
items = pa.array([json.dumps(message) for chat in chats for message in chat], pa.json_())
pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2, 4], items)}), "json.parquet")
with open("a.csv", "w") as file:
    csv.writer(file).writerows([["messages"], *([json.dumps(chat)] for chat in chats)])
"""
    run_python(tmp_path, code)
    assert shop.prepare("structs.parquet", "json.parquet", "a.csv").texts() == expected * 3


NO_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
ONLY_USERS = PLAIN.replace("in messages", "in messages if m.role != 'tool'")
ONLY_STRINGS = PLAIN.replace("m.content", "m.content if m.content is string")
DEEP = json.loads("[" * 70 + "]" * 70)
IMAGE = [{"type": "image"}]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (PLAIN, [user("Q")], "has no assistant message"),
        (PLAIN, [user("Q"), {"role": "asistant", "content": "A"}], 'role "asistant" in message 2'),
        (PLAIN, [user("Q"), assistant(None)], 'has no "content" in message 2'),
        (PLAIN, [user("Q"), assistant(4)], 'has a number as the "content" of message 2'),
        (PLAIN, ["Q", "A"], 'has no "role" in message 1'),
        (PLAIN, [user(IMAGE), assistant("A")], "has a part that is not text"),
        (PLAIN, [user(PARTS), assistant("A")], 'does not know the form of "content" in message 1'),
        (PLAIN, [user("Q"), assistant("", tool_calls=CALLS)], "does not know the tool calls"),
        (PLAIN, [user("Q"), assistant("A", weight=0.5)], '"weight" other than 0 or 1'),
        (PLAIN, [user("Q"), assistant("\ud83d")], "half of a surrogate pair"),
        (PLAIN, [user("Q"), assistant("A", other=DEEP)], "nested over 64 deep"),
        (PLAIN, TWO_TURNS * 513, "has over 2048 messages"),
        (PLAIN, str(TWO_TURNS), 'a string as "messages" that is not JSON'),
        (
            ONLY_USERS,
            [*TWO_TURNS, {"role": "tool", "content": "2"}],
            'the role "tool" of message 5',
        ),
        (ONLY_STRINGS, [*TWO_TURNS, {"role": "tool", "content": 2}], '"content" in message 5'),
        (NO_END, TWO_TURNS, "does not show a special token at the end of an answer"),
        (PLAIN.replace("m.content", "m.content, m.content | length"), TWO_TURNS, "where it puts"),
        (WITH_TOOLS, [user("Q"), assistant("", tool_calls=CALLS), *TWO_TURNS], "message 2 ends"),
        ("{{ raise_exception('Roles must alternate') }}", TWO_TURNS, ": Roles must alternate. "),
        ("{% for %}", TWO_TURNS, "is refused by the model's chat template"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{" not in value else "",
)
def test_a_chat_that_cannot_be_known_is_refused_with_its_row(tmp_path, template, messages, cause):
    rows = jsonl({"text": "t"}, {"messages": messages})
    refusal = Workshop(tmp_path, chat_template=template).refusal(("a.jsonl", rows))
    assert refusal.startswith("a.jsonl:2: ")
    assert cause in refusal


def test_other_trainers_keys_are_honoured_or_named(tmp_path):
    shop = Workshop(tmp_path, chat_template=PLAIN)
    question = {"role": "user", "content": "Q"}
    answer = {"role": "assistant", "content": "A"}

    def masks(**keys):
        return shop.rows({"messages": [question, answer | keys, question, answer]}).masks

    assert masks(train=False) == masks(loss=False) == masks(weight=0) != masks()
    [notice] = shop.rows({"instruction": "Q", "context": "C", "output": "A"}).notices
    assert 'has "context", which is not used' in notice
    stored = json.dumps([question])
    assert "Make both lists" in shop.row_refusal({"prompt": stored, "completion": "A"})
    assert 'Rename that key to "messages"' in shop.row_refusal({"text": stored})
