"""Prepared tokens and masks beside those of TRL, transformers and datasets, on real tokenizers."""

import json
import re
import shutil
from importlib.resources import files

import datasets
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from tests.preparing import Workshop

SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
# TRL keeps the published templates, each with a twin that has {% generation %} blocks.
TEMPLATES = files("trl") / "chat_templates"
# Each family's stop token, which its model folder names.
FAMILIES = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma3": "<eos>",
    "mistral_7b_v0_3": "</s>",
    "mistral_nemo": "</s>",
    "tinyllama": "</s>",
}
WITHOUT_TOOLS = ("smollm2", "gemma3", "tinyllama")
CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</?think>|</?tool_call>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


SYSTEM = {"role": "system", "content": "Answer briefly."}
CHATS = [
    chat("Hi", "Hello"),
    [SYSTEM, *chat("Héllo 世界", "<b>Hi</b> 🙂\n", "Hi", " Hi", "Count:\n\n1", "\n\n2, 3")],
    chat("2 + 2?", "<think>\nEasy.\n</think>\n\n4", "And 3?", "<think>\nSo.\n</think>\n\n7"),
]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS},
    }
]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_CHAT = [
    *chat("Add one."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "It is 2."},
    *chat("Thanks", "Bye"),
]
STRINGS = [
    ("Question: Cat?\nAnswer:", " naps"),
    ("A space ends this ", "prompt"),
    ("Two newlines\n\n", "end this one"),
    ("Within a wo", "rd"),
    ("Digits\n\n", "12345"),
    ("Long " * 20_000, "and long " * 9_000),
]


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.jinja", "merges.txt"], ignore_patterns=["*/*"]
    )


def with_template(family, folder):
    """SmolLM2's tokenizer, with another family's template and its control tokens."""
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM2))
    tokenizer.chat_template = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(tokenizer.chat_template))), True)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": FAMILIES[family]})
    tokenizer.save_pretrained(folder)
    return folder


def as_trl(folder, rows, tmp_path, **settings):
    """Returns the tokens and the masks that SFTTrainer would train on."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    arguments = SFTConfig(
        str(tmp_path / "trl"), max_length=None, use_cpu=True, bf16=False, report_to=[], **settings
    )
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    prepared = SFTTrainer(model, arguments, train_dataset=table, processing_class=tokenizer)
    masks = [[int(label != -100) for label in row["labels"]] for row in prepared.train_dataset]
    return list(prepared.train_dataset["input_ids"]), masks


def assert_as_trl(folder, rows, tmp_path, **settings):
    ours = Workshop(tmp_path, folder).rows(*rows)
    assert (ours.documents, ours.masks) == as_trl(folder, rows, tmp_path, **settings)


def completions(chats, **others):
    return [{"prompt": one[:-1], "completion": one[-1:]} | others for one in chats]


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM2, SMOLLM3])
def test_prompts_and_completions_that_are_strings(name, tmp_path):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in STRINGS]
    assert_as_trl(download(name), rows, tmp_path)


@pytest.mark.parametrize("name", [SMOLLM2, SMOLLM3])
def test_prompts_and_completions_that_are_messages(name, tmp_path):
    assert_as_trl(download(name), completions(CHATS), tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_completions_under_each_familys_template(family, tmp_path):
    folder = with_template(family, tmp_path / "model")
    assert_as_trl(folder, completions(CHATS), tmp_path)
    if family not in WITHOUT_TOOLS:
        rows = completions([TOOL_CHAT[:2], TOOL_CHAT], tools=json.dumps(TOOLS))
        assert_as_trl(folder, rows, tmp_path)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_template_with_generation_blocks_gives_transformers_mask(thinking, tmp_path):
    variables = {"enable_thinking": thinking}
    rows = [{"messages": one, "chat_template_kwargs": variables} for one in CHATS]
    ours = Workshop(tmp_path, download(SMOLLM3)).rows(*rows)
    theirs = AutoTokenizer.from_pretrained(download(SMOLLM3)).apply_chat_template(
        CHATS, return_assistant_tokens_mask=True, **variables
    )
    assert (ours.documents, ours.masks) == (theirs["input_ids"], theirs["assistant_masks"])


def supervised_texts(tokenizer, ids, mask):
    runs = re.finditer("1+", "".join(map(str, mask)))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_turns_that_are_found_are_those_that_trl_marks(family, tmp_path):
    """TRL's blocks also hold the newline after the end token, which no model needs to write."""
    folder = with_template(family, tmp_path / "model")
    rows = [{"messages": one, "tools": None} for one in CHATS]
    if family not in WITHOUT_TOOLS:
        rows.append({"messages": TOOL_CHAT, "tools": TOOLS})
    ours = Workshop(tmp_path, folder).rows(*rows)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    twin = (TEMPLATES / f"{family}_training.jinja").read_text()
    for row, ids, mask in zip(rows, ours.documents, ours.masks, strict=True):
        assert ids == tokenizer.apply_chat_template(row["messages"], row["tools"])["input_ids"]
        marked = tokenizer.apply_chat_template(
            row["messages"], row["tools"], chat_template=twin, return_assistant_tokens_mask=True
        )
        theirs = supervised_texts(tokenizer, marked["input_ids"], marked["assistant_masks"])
        if (
            family == "qwen3"
        ):  # The twin keeps the thoughts of past turns, and the model's does not.
            theirs[:-1] = [text.partition("</think>\n\n")[2] for text in theirs[:-1]]
        found = supervised_texts(tokenizer, ids, mask)
        assert [text.lstrip("\n") for text in found] == [text.strip("\n") for text in theirs]


def test_files_that_datasets_writes_give_the_rows_that_it_reads(tmp_path):
    shop = Workshop(tmp_path, with_template("qwen2_5", tmp_path / "model"))
    pairs = [{"prompt": f'"{prompt}",\t', "completion": text} for prompt, text in STRINGS]
    chats = [{"messages": one, "tools": TOOLS} for one in [*CHATS, TOOL_CHAT]]
    for rows, mixed in [(pairs, None), (chats, None), (chats, "use_json")]:
        expected = shop.rows(*rows)
        table = datasets.Dataset.from_list(rows, on_mixed_types=mixed)
        table.to_parquet(tmp_path / "a.parquet")
        table.to_json(tmp_path / "a.json", lines=False)
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        table.save_to_disk(tmp_path / "saved")
        names = ["a.parquet", "a.json", *(tmp_path / "saved").glob("*.arrow")]
        if rows is pairs:
            table.to_csv(tmp_path / "a.csv")
            table.to_csv(tmp_path / "a.tsv", sep="\t")
            names += ["a.csv", "a.tsv"]
        for name in names:
            read = shop.prepare(name)
            assert (read.documents, read.masks) == (expected.documents, expected.masks), name
