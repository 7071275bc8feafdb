"""A model folder's tokenizer is what transformers makes of all its files."""

import hashlib
import json
import shutil

import pytest

from tests.preparing import INPUTS, Workshop, run_python

SENTENCEPIECE = INPUTS / "sentencepiece-chat-double-eos"
BYTE_LEVEL = INPUTS / "rows-read-as-raw-text/model"
TEXT = "the cat <tool> and<x>the boat"
AS_TRANSFORMERS = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
print([*tokenizer(sys.argv[1]).input_ids, tokenizer.eos_token_id])
"""
TRAIN_SENTENCEPIECE = """
import sentencepiece
with open("model/tokenizer.model", "wb") as file:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat and the boat <tool> x"] * 9), model_writer=file,
        vocab_size=25, model_type="bpe", minloglevel=2)
"""


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path, shutil.copytree(BYTE_LEVEL, tmp_path / "model"))


def change(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def assert_as_transformers(shop):
    dataset = shop.rows({"text": TEXT})
    assert dataset.documents == [json.loads(run_python(shop.folder, AS_TRANSFORMERS, TEXT))]
    return dataset


def test_the_double_end_token_case(tmp_path):
    shop = Workshop(tmp_path, SENTENCEPIECE / "model")
    vocabulary = json.loads((shop.model / "tokenizer.json").read_text())["model"]["vocab"]
    dataset = shop.prepare(SENTENCEPIECE / "a.jsonl", SENTENCEPIECE / "a.txt")
    row, text = ([list(vocabulary)[id] for id in ids] for ids in dataset.documents)
    assert row == ["<s>", "▁h", "i", "</s>", "<0x0A>", "y", "o", "</s>", "<0x0A>"]
    assert dataset.masks[0] == [0] * 5 + [1] * 4
    assert text == ["<s>", "h", "i", "</s>", "<0x0A>"]


def test_only_an_end_token_at_the_end_of_the_completion_counts(tmp_path):
    dataset = Workshop(tmp_path).rows(
        {"text": "<s>a</s> \n\n"},
        {"text": "a</s>b"},
        {"prompt": "a</s>", "completion": "\n"},
    )
    assert dataset.texts() == ["«<s>a</s> \n\n»", "«<s>a</s>b</s>»", "<s>a</s>«\n</s>»"]


def test_a_completion_begins_where_the_tokens_of_the_prompt_alone_end(shop):
    """Alone, "the ca" has other tokens than at the start of "the cat"."""
    alone, whole = shop.rows({"text": "the ca"}, {"text": "the cat"}).documents
    assert alone[:2] == whole[:2]
    assert alone[2] != whole[2]
    dataset = shop.rows({"prompt": "the ca", "completion": "t"})
    assert (dataset.documents, dataset.masks) == ([whole], [[0, 0, 1, 1]])


def test_a_bare_tokenizer_json_is_used_as_it_is_written(tokenized, tmp_path):
    """Its config.json says GPT-2, whose class has other rules. It lists no added tokens."""
    change(
        tokenized / "tokenizer_config.json",
        chat_template="{% for m in messages %}{{ m.content + eos_token }}{% endfor %}",
    )
    dataset = Workshop(tmp_path, tokenized).rows(
        {"text": "x y</s>"}, {"instruction": "x", "output": "y"}
    )
    assert dataset.texts() == ["«<s>x y</s>»", "x</s>«y</s>»"]


def test_tokens_that_only_the_settings_add_are_used(shop):
    plain = assert_as_transformers(shop)
    first = plain.meta["tokenizer_tokens"]
    added = {str(first): {"content": "<tool>", "special": True}}
    change(shop.model / "tokenizer_config.json", added_tokens_decoder=added)
    dataset = assert_as_transformers(shop)
    assert first in dataset.documents[0]
    assert dataset.meta["tokenizer_tokens"] == first + 1
    assert shop.locate(dataset)[0]["text"] == TEXT + "</s>"


def test_the_older_files_of_special_and_added_tokens_are_used(shop):
    first = shop.rows({"text": TEXT}).meta["tokenizer_tokens"]
    (shop.model / "config.json").unlink()
    change(shop.model / "added_tokens.json", **{"<tool>": first, "<x>": first + 1})
    change(shop.model / "special_tokens_map.json", eos_token="<x>")
    dataset = assert_as_transformers(shop)
    assert first in dataset.documents[0]
    assert dataset.meta["end_tokens"] == dataset.documents[0][-1:] == [first + 1]


def test_a_vocabulary_and_merges_do_without_tokenizer_json(shop):
    expected = shop.rows({"text": TEXT})
    model = json.loads((shop.model / "tokenizer.json").read_text())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    lines = "".join(f"{id} {token}\n" for token, id in model["vocab"].items()) + merges
    assert expected.meta["tokenizer"] == hashlib.sha256(lines.encode()).hexdigest()
    (shop.model / "tokenizer.json").unlink()
    shop.write("model/vocab.json", json.dumps(model["vocab"]))
    shop.write("model/merges.txt", "#version: 0.2\n" + merges)
    change(shop.model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    dataset = assert_as_transformers(shop)
    assert dataset.documents == expected.documents
    files = b"".join((shop.model / name).read_bytes() for name in ("vocab.json", "merges.txt"))
    assert dataset.meta["tokenizer"] == hashlib.sha256(files).hexdigest()


def test_a_sentencepiece_model_does_without_tokenizer_json(shop):
    (shop.model / "tokenizer.json").unlink()
    run_python(shop.folder, TRAIN_SENTENCEPIECE)
    change(shop.model / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert TEXT in shop.locate(assert_as_transformers(shop))[0]["text"]
    change(shop.model / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    assert "tokenizer.model" in shop.row_refusal({"text": TEXT})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_map": {"AutoTokenizer": ["own.Own", None]}}, '"auto_map" asks for the model'),
        ({"tokenizer_class": "ByT5Tokenizer"}, "has a ByT5Tokenizer"),
        ({"split_special_tokens": True}, 'sets "split_special_tokens"'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(shop, settings, message):
    shop.write("model/own.py", "open('ran', 'w')")
    change(shop.model / "tokenizer_config.json", chat_template="{{ 1 }}", **settings)
    assert message in shop.row_refusal({"instruction": "Q", "output": "A"})
    assert not (shop.folder / "ran").exists()


def test_a_link_to_a_missing_file_is_not_passed_over(shop):
    (shop.model / "special_tokens_map.json").symlink_to("gone")
    assert "special_tokens_map.json: is a link" in shop.row_refusal({"text": TEXT})
