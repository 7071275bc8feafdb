"""Each fault gets exit 2, with its place and cause, before anything is started or written."""

import json
import lzma
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import REFERENCE, Run, assert_matches_case, lockstep


@pytest.fixture
def refusal(tmp_path, case):
    def train(*settings):
        run = Run(tmp_path / "run", case / "job.json").train(*settings, expect=2)
        assert not run.folder.exists()
        return run.result.stderr

    return train


def edit_config(case, **changes):
    file = case / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=2))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimiser.lr=1", 'unknown key "optimiser". Did you mean optimizer?'),
        ("steps=ten", 'steps is "ten", but must be a whole number'),
        ("parallel.tensor=3", "is 3, but the model has 4 attention heads. Use 1, 2 or 4."),
        ("parallel.pipeline=5", "the model has 4 layers, and each stage needs one"),
        ("data.sequence_length=33", "the model has 32 positions"),
        ("data.train=gone.txt", "gone.txt, and there is no such file"),
        ("data.train=model", "model: is a folder"),
        ("model.from=gone", "not a folder with a config.json"),
        ("inject={step: 1, tensor: head}", "inject[0].tensor is head"),
    ],
)
def test_a_bad_setting(refusal, setting, message):
    assert message in refusal(setting)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "words.txt: is empty"), ("x" * 24, "24 tokens, and one sample takes 25")],
)
def test_too_little_data(refusal, tmp_path, text, message):
    (tmp_path / "words.txt").write_text(text)
    assert message in refusal()


def test_a_token_outside_the_vocabulary(refusal, case):
    (case / "model/model.safetensors").unlink()
    edit_config(case, vocab_size=110)
    assert "words.txt:1: token 0 is the byte 110, which is outside" in refusal()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, 'config.json:2: model_type is "t5", which Lockstep does not'),
        ({"activation_function": "relu"}, 'activation_function is "relu"'),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is true"),
        ({"n_layers": 3}, "n_layers is 3, but GPT-2 has no such size"),
        ({"rope_theta": 1e4}, "rope_theta is 10000"),
        ({"n_head": 5}, "do not divide the width"),
        ({"n_layer": "4"}, 'n_layer is "4". Use a whole number'),
        ({"n_layer": 5}, "has no tensor transformer.h.4."),
        ({"n_layer": 3}, "is no part of the model"),
        ({"vocab_size": 260}, "wte.weight has shape [259, 32], but config.json gives [260, 32]"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
    ],
)
def test_a_config_that_we_cannot_honour(refusal, case, changes, message):
    edit_config(case, **changes)
    assert message in refusal()


def test_an_archive_is_not_mistaken_for_text(refusal, tmp_path):
    (tmp_path / "words.txt").write_bytes(lzma.compress(bytes(range(256))))
    assert "words.txt: is an xz archive" in refusal()


def test_a_tied_head_may_have_either_name_but_not_other_values(refusal, run, case):
    file = case / "model/model.safetensors"
    weights = load_file(file)
    save_file(weights | {"lm_head.weight": weights["transformer.wte.weight"] + 1}, file)
    assert "lm_head.weight differs from transformer.wte.weight" in refusal()
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    save_file(weights, file)
    assert_matches_case(run.train(f"model.from={case / 'model'}"), REFERENCE / "gpt2", "fp32")


def test_a_model_too_large_for_the_machine(run, case):
    (case / "model/model.safetensors").unlink()
    edit_config(case, n_layer=1000, n_embd=16384)
    errors = run.train(f"model.from={case / 'model'}", expect=2).result.stderr
    assert re.search(r"needs [\d.]+ GiB .* Lower batch.micro", errors)


def test_cut_weights(refusal, case):
    file = case / "model/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert "model.safetensors: is cut short" in refusal()


def test_weights_in_another_format_are_not_mistaken_for_none(refusal, case):
    (case / "model/model.safetensors").rename(case / "model/pytorch_model.bin")
    assert "pytorch_model.bin: Lockstep reads weights only from safetensors" in refusal()


def test_files_as_they_are_really_saved_train_as_clean_ones(tmp_path, case):
    for file in (tmp_path / "words.txt", case / "job.json", case / "model/config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    file = case / "model/model.safetensors"
    clean = file.read_bytes()
    weights = {name.removeprefix("transformer."): value for name, value in load_file(file).items()}
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 32, 32), dtype=np.uint8)}, file)
    run = Run(tmp_path / "run 'x' #1?", case / "job.json").train()
    file.write_bytes(clean)
    assert_matches_case(run, case, "fp32")


def test_dropout_gets_one_notice(run, case):
    edit_config(case, resid_pdrop=0.1)
    run.train(f"model.from={case / 'model'}", "steps=1", "parallel.data=2")
    assert run.result.stderr.count("asks for dropout") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "the command is missing"),
        (["trian"], "unknown command trian"),
        (["train", "job.yaml"], "--run-dir DIR is missing"),
        (["history", ".", "--jsonl"], "unknown flag --jsonl"),
        (["history", "nowhere"], "nowhere: holds no run"),
        (["export", ".", "out", "--dtype", "int8"], "Use fp32, fp16 or bf16"),
    ],
)
def test_bad_usage(arguments, message):
    assert message in lockstep(*arguments, expect=2).stderr
