"""Adapters of odd shapes on every family, against peft: trained, merged and loaded back."""

import json
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.crosscheck.odd_cases import ODD_LLAMA, check_config
from tests.harness import lockstep

GPT2 = {"model_type": "gpt2", "n_layer": 3, "n_head": 3, "n_embd": 21, "n_inner": 11}
GPT2 |= {"vocab_size": 131, "n_positions": 40}
ALL = {"target_modules": "all-linear"}
CASES = {
    "gpt2": (GPT2, ALL | {"fan_in_fan_out": True}, {"tensor": 3, "data": 2, "zero": 3}),
    "gpt2-one-block": (
        GPT2,
        {"target_modules": ["c_attn", "c_proj"], "layers_to_transform": 1, "layers_pattern": "h"}
        | {"fan_in_fan_out": True, "r": 1},
        {"pipeline": 3},
    ),
    "llama-patterns": (
        ODD_LLAMA | {"attention_bias": True, "mlp_bias": True},
        ALL
        | {"rank_pattern": {"layers.1.*v_proj": 7, "[kv]_proj": 2}, "use_rslora": True}
        | {"alpha_pattern": {"up_proj": 1.5, "^model.layers.0.mlp.*": 9}},
        {"tensor": 6},
    ),
    "qwen2-expression": (
        ODD_LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
        {"target_modules": r".*\.(k|up|o)_proj", "exclude_modules": r".*\.0\.self_attn\.o.*"},
        {"tensor": 2, "pipeline": 2, "data": 2, "zero": 1},
    ),
    "qwen3": (
        ODD_LLAMA | {"model_type": "qwen3", "head_dim": 14},
        {"target_modules": ["v_proj", "model.layers.0.mlp.down_proj"], "layers_to_transform": [1]},
        {"data": 3, "zero": 2},
    ),
    "mistral": (
        ODD_LLAMA | {"model_type": "mistral", "sliding_window": 6},
        ALL | {"r": 70},
        {"recompute": True},
    ),
    "smollm3": (
        ODD_LLAMA | {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
        ALL | {"exclude_modules": ["gate_proj"]},
        {"tensor": 2},
    ),
    "gemma3": (
        ODD_LLAMA
        | {"model_type": "gemma3_text", "head_dim": 18, "num_key_value_heads": 1}
        | {"sliding_window": 5, "sliding_window_pattern": 2},
        ALL,
        {"tensor": 3, "data": 2, "zero": 3, "recompute": True},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_training_matches_and_peft_loads_the_adapter(tmp_path, name):
    config, adapter, parallel = CASES[name]
    (tmp_path / "adapter").mkdir()
    plain = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(plain | adapter))
    check_config(tmp_path, config, 33, parallel, 2, lora={"from": "adapter"})

    lockstep("export", tmp_path / "fp32", tmp_path / "out", "--adapter")
    tokens = torch.arange(33)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "fp32/export")(tokens).logits
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # peft only warns of missing tensors.
        by_peft = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    by_transformers = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for model in (by_peft, by_transformers):
        torch.testing.assert_close(model(tokens).logits, merged, atol=1e-5, rtol=0)
