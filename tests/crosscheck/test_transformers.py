"""Checks that need PyTorch and transformers: `./dev crosscheck`."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.crosscheck.odd_cases import ODD_LLAMA, check_config
from tests.harness import REFERENCE, Run, lockstep


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match(tmp_path, seed):
    draw = random.Random(seed)
    tensor, data, micro = draw.choice([1, 2, 3, 5]), draw.choice([1, 2, 3]), draw.choice([1, 3])
    heads, length = tensor * draw.choice([1, 2]), draw.choice([2, 17, 70, 131])
    config = {
        "model_type": "gpt2",
        "n_layer": draw.choice([1, 3]),
        "n_head": heads,
        "n_embd": heads * draw.choice([5, 7, 24, 43]),
        "n_inner": draw.choice([None, 11, 401]),
        "vocab_size": draw.choice([123, 256, 1009]),
        "n_positions": length + draw.choice([0, 3]),
        "tie_word_embeddings": draw.choice([True, False]),
    }
    check_config(tmp_path, config, length, {"tensor": tensor, "data": data}, micro)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("changes", "parallel"),
    [
        (
            {"rope_scaling": LLAMA3, "rope_theta": 500.0, "tie_word_embeddings": True},
            {"pipeline": 2},
        ),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "head_dim": 22}, {"tensor": 6}),
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}, "num_key_value_heads": 6},
            {"tensor": 3},
        ),
        (
            {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
            {"tensor": 2, "data": 3, "zero": 2},
        ),
        ({"model_type": "qwen2", "tie_word_embeddings": True}, {"tensor": 2}),
        ({"model_type": "qwen3"}, {"tensor": 6}),
        (
            {"model_type": "qwen3", "head_dim": 14, "attention_bias": True},
            {"tensor": 2, "data": 3, "zero": 3},
        ),
        ({"model_type": "mistral", "sliding_window": 70, "pad_token_id": 32}, {}),
    ],
)
def test_the_llama_family_matches(tmp_path, changes, parallel):
    check_config(tmp_path, ODD_LLAMA | changes, 70, parallel, 1)
    report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp32/export", output_loading_info=True
    )[1]
    assert not any(report.values()), report


@pytest.mark.parametrize("name", ["gpt2", "odd", "llama"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_an_export_loads_whole(tmp_path, name, dtype):
    run = Run(tmp_path / "run", REFERENCE / name / "job.json").train()
    lockstep("export", run.folder, tmp_path / "out", "--dtype", dtype, "--file-size=100kB")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert (
        model.dtype == {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    )
    for key, tensor in run.weights().items():
        assert torch.equal(model.get_parameter(key), torch.from_numpy(tensor).to(model.dtype))
