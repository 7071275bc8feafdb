"""Packed prompts and chats, against transformers on the same rows one at a time."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.crosscheck.chat_model import CHATS, TEMPLATE_TO_END_TOKEN, download_chat_model, read_rows
from tests.harness import Run, lockstep, set_flags

TOY = Path(__file__).parents[1] / "inputs/rows-cut-from-prompts"
# The weights are large, so that a token that sees another row, or a wrong position, moves the loss.
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512},
    "gpt2": {"n_positions": 512},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompts(count):
    """Rows of very different lengths."""
    draw = random.Random(0)
    words = [
        "the",
        "ship",
        "sails",
        "north",
        "past",
        "rocky",
        "islands",
        "while",
        "gulls",
        "circle",
    ]

    def text():
        return " ".join(draw.choices(words, k=draw.choice([1, 2, 5, 9, 24])))

    return [{"prompt": f"{text()}?", "completion": f" {text()}."} for _ in range(count)]


ROWS = {"prompts": prompts(37), "chats": read_rows(CHATS)[:13]}


def tokens_and_mask(tokenizer, row):
    if "messages" in row:
        chat = tokenizer.apply_chat_template(
            row["messages"], chat_template=TEMPLATE_TO_END_TOKEN, return_assistant_tokens_mask=True
        )
        return chat["input_ids"], chat["assistant_masks"]
    prompt = tokenizer(row["prompt"]).input_ids
    tokens = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token).input_ids
    assert tokens[: len(prompt)] == prompt
    return tokens, [at >= len(prompt) for at in range(len(tokens))]


@torch.no_grad()
def one_at_a_time(folder, rows, length):
    """Returns the mean loss and the number of tokens that it is over. Long rows are cut."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    losses = []
    for row in rows:
        tokens, mask = (torch.tensor(one[: length + 1]) for one in tokens_and_mask(tokenizer, row))
        supervised = mask[1:].bool()
        logits = model(tokens[None, :-1]).logits[0, supervised]
        losses += torch.nn.functional.cross_entropy(
            logits, tokens[1:][supervised], reduction="none"
        )
    return torch.stack(losses).double().mean().item(), len(losses)


def assert_eval_agrees(tmp_path, folder, rows, length, settings=()):
    data = str(write_rows(tmp_path / "rows.jsonl", rows))
    job = {
        "model": {"from": str(folder)},
        "data": {"train": data, "validation": data, "sequence_length": length},
        "batch": {"global": 2},
        "steps": 1,
        "precision": "fp32",
        "device": "cpu",
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    ours = json.loads(
        lockstep("eval", tmp_path / "job.json", "--json", *set_flags(settings)).stdout
    )
    loss, tokens = one_at_a_time(folder, rows, length)
    print(f"\n{loss:.4f} over {tokens} tokens, off by {abs(ours['loss'] - loss):.1e}")
    assert ours["tokens"] == tokens
    assert abs(ours["loss"] - loss) < 1e-5


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    """Random weights, with the chat model's tokenizer and template."""
    tokenizer = AutoTokenizer.from_pretrained(download_chat_model())
    vocabulary = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    folders = {}
    for family, shape in FAMILIES.items():
        torch.manual_seed(0)
        folders[family] = tmp_path_factory.mktemp(family)
        config = AutoConfig.for_model(family, **SMALL, **shape, **vocabulary)
        AutoModelForCausalLM.from_config(config).save_pretrained(folders[family])
        tokenizer.save_pretrained(folders[family])
    return folders


# The shortest length of each kind of row cuts many rows, and leaves some with nothing to train on.
@pytest.mark.parametrize(
    ("family", "kind", "length", "settings"),
    [
        ("llama", "prompts", 17, []),
        ("llama", "prompts", 64, ["parallel.tensor=2"]),
        ("llama", "prompts", 131, ["parallel.data=3", "batch.global=6", "batch.micro=1"]),
        ("gpt2", "prompts", 64, ["parallel.pipeline=2", "batch.global=3", "batch.micro=1"]),
        ("llama", "chats", 40, ["parallel.data=2", "parallel.zero=2"]),
        ("llama", "chats", 200, ["parallel.tensor=2", "parallel.pipeline=2"]),
        ("llama", "chats", 512, ["batch.global=8"]),
        ("gpt2", "chats", 256, ["parallel.tensor=2"]),
    ],
)
def test_eval_is_the_loss_of_the_rows_one_at_a_time(
    small_models, tmp_path, family, kind, length, settings
):
    assert_eval_agrees(tmp_path, small_models[family], ROWS[kind], length, settings)


@pytest.mark.parametrize(("kind", "length"), [("prompts", 64), ("chats", 256)])
def test_it_is_for_the_published_model_too(tmp_path, kind, length):
    assert_eval_agrees(tmp_path, download_chat_model(), ROWS[kind][:8], length)


def test_a_toy_that_has_learned_its_rows_answers_each_prompt_alone(tmp_path):
    export = Run(tmp_path / "run", TOY / "job.yaml").train().export()
    model = AutoModelForCausalLM.from_pretrained(export)
    tokenizer = AutoTokenizer.from_pretrained(export)
    rows = read_rows(TOY / "rows.jsonl")
    answers = []
    for row in rows:
        prompt = tokenizer(row["prompt"], return_tensors="pt").input_ids
        output = model.generate(prompt, max_new_tokens=16, do_sample=False)
        answers.append(tokenizer.decode(output[0, prompt.shape[1] :]))
    assert len(rows) == 40
    assert answers == [row["completion"] + tokenizer.eos_token for row in rows]
