"""Sliding windows, YaRN, SmolLM3 and Gemma 3 in odd shapes, against transformers."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.crosscheck.odd_cases import ODD_LLAMA, check_config
from tests.harness import REFERENCE, Run

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
QWEN2, QWEN3 = {"model_type": "qwen2"}, {"model_type": "qwen3", "head_dim": 14}
MISTRAL = {"model_type": "mistral", "head_dim": 10, "sliding_window": 9}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 18, "sliding_window": 5}
CASES = {
    "mistral": (MISTRAL, {"tensor": 2}),
    "mistral-types": (MISTRAL | {"layer_types": [FULL, SLIDING]}, {"pipeline": 2}),
    "mistral-none-slides": (MISTRAL | {"layer_types": [FULL, FULL]}, {}),
    "mistral-yarn": (MISTRAL | {"rope_scaling": YARN}, {}),
    "qwen2-window": (
        QWEN2 | {"use_sliding_window": True, "sliding_window": 65, "max_window_layers": 1},
        {},
    ),
    "qwen3-types": (
        QWEN3 | {"use_sliding_window": True, "sliding_window": 2, "layer_types": [SLIDING, FULL]},
        {"tensor": 6},
    ),
    "yarn-defaults": (QWEN2 | {"rope_scaling": {"type": "yarn", "factor": 4.0}}, {}),
    "yarn-bounds": (
        QWEN3 | {"rope_parameters": YARN | {"rope_theta": 90.0, "beta_fast": 4, "beta_slow": 0.5}},
        {},
    ),
    "yarn-untruncated": (
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 3, "attention_factor": 1.5}},
        {},
    ),
    "yarn-mscale": (
        {
            "rope_scaling": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5},
            "original_max_position_embeddings": 64,
        },
        {},
    ),
    "smollm3": (SMOLLM3, {"pipeline": 3}),
    "smollm3-window": (
        SMOLLM3
        | {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": 11}
        | {"rope_scaling": YARN, "mlp_bias": True, "tie_word_embeddings": False},
        {"tensor": 2, "data": 2, "zero": 3},
    ),
    "smollm3-types": (
        SMOLLM3 | {"sliding_window": 3, "layer_types": [SLIDING, FULL, FULL, FULL]},
        {},
    ),
    "gemma3-defaults": (GEMMA3 | {"num_hidden_layers": 6}, {"pipeline": 2, "recompute": True}),
    "gemma3-old": (
        GEMMA3
        | {"sliding_window_pattern": 2, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "query_pre_attn_scalar": 3}
        | {"attention_bias": True, "pad_token_id": 32},
        {"tensor": 2, "data": 2, "zero": 3},
    ),
    "gemma3-new": (
        GEMMA3
        | {"layer_types": [FULL, SLIDING], "tie_word_embeddings": False}
        | {"rope_parameters": {FULL: YARN, SLIDING: {"rope_type": "linear", "factor": 2.0}}}
        | {"query_pre_attn_scalar": 7},
        {"tensor": 6},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_training_matches_and_the_export_loads_whole(tmp_path, name):
    changes, parallel = CASES[name]
    # With larger weights than the usual, a wrong position or window changes the loss by more.
    check_config(tmp_path, ODD_LLAMA | {"initializer_range": 0.08} | changes, 70, parallel, 1)
    _, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp32/export", output_loading_info=True
    )
    assert not any(report.values()), report


def test_the_remedy_for_a_multimodal_gemma_works(tmp_path):
    text = json.loads((REFERENCE / "gemma3/model/config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    whole = AutoModelForCausalLM.from_config(config).eval()
    whole.save_pretrained(tmp_path / "whole")
    run = Run(tmp_path / "run", REFERENCE / "gemma3/job.json")
    remedy = "AutoModel.from_pretrained(FOLDER).language_model.save_pretrained(NEW)"
    assert remedy in run.train(f"model.from={tmp_path}/whole", expect=2).result.stderr

    AutoModel.from_pretrained(tmp_path / "whole").language_model.save_pretrained(tmp_path / "text")
    [row] = run.train(f"model.from={tmp_path}/text", "steps=1", "batch.global=1").history()
    tokens = torch.tensor(list((REFERENCE / "words.txt").read_bytes()[:25]))
    loss = torch.nn.functional.cross_entropy(whole(tokens[None, :-1]).logits[0], tokens[1:])
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
