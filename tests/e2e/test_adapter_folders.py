"""peft's adapter folders as input. tests/crosscheck/test_peft.py compares them with peft itself."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import REFERENCE, Run, assert_matches_case

CASE = REFERENCE / "lora"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", CASE / "job.json")


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(CASE / "adapter", tmp_path / "adapter")


def with_config(adapter, changes):
    """Returns the settings for a job that says nothing of the adapter but where it is."""
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return ["lora=null", f"lora.from={adapter}"]


@pytest.mark.parametrize(
    "changes",
    [
        {"use_rslora": True, "lora_alpha": 4},
        {"r": 9, "rank_pattern": {"[a-z]+_proj": 4}},
        {"lora_alpha": 1, "alpha_pattern": {"layers.*": 8, ".*_proj": 3}},
        {"target_modules": r"(?!.*\.up_).*\.(\w{2,}|[qvo])_proj"},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj", "mlp.up_proj"]},
        {"layers_to_transform": [0, 1], "layers_pattern": "layers", "some_later_variant": None},
    ],
)
def test_other_words_for_the_same_adapter_train_the_same(run, adapter, changes):
    assert_matches_case(run.train(*with_config(adapter, changes)), CASE, "fp32")


def test_dropout_gets_a_notice(run, adapter):
    run.train(*with_config(adapter, {"lora_dropout": 0.05}), "steps=1")
    assert "(lora_dropout), and Lockstep trains without it" in run.result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is true, which Lockstep does not implement"),
        ({"bias": "all"}, 'bias is "all"'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
        ({"some_later_variant": {"on": 1}}, "some_later_variant is"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"task_type": "SEQ_CLS"}, 'task_type is "SEQ_CLS"'),
        ({"target_modules": ["q_proj", "lm_head"]}, "takes in lm_head"),
        ({"target_modules": ["c_attn"]}, "leaves no linear layer"),
        ({"target_modules": "(?i).*_PROJ"}, "that Lockstep cannot follow"),
        ({"layers_to_transform": 0, "layers_pattern": "h"}, 'layers_pattern is "h"'),
        ({"layers_to_transform": 0}, "layers.1.mlp.down_proj.lora_A.weight is no part of"),
        ({"target_modules": "all-linear"}, "has no tensor"),
        ({"r": 5}, "but its rank and the model give [5, 88]"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(run, adapter, changes, message):
    stderr = run.train(*with_config(adapter, changes), expect=2).result.stderr
    assert message in stderr
    assert str(adapter) in stderr


def test_weights_that_are_no_low_rank_matrices_are_refused(run, adapter):
    file = adapter / "adapter_model.safetensors"
    head = {"base_model.model.lm_head.weight": np.zeros((259, 32), np.float32)}
    save_file(load_file(file) | head, file)
    assert "replaces a weight" in run.train(f"lora.from={adapter}", expect=2).result.stderr
    file.rename(adapter / "adapter_model.bin")
    assert "has no adapter_model.safetensors" in (
        run.train(f"lora.from={adapter}", expect=2).result.stderr
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=0", "lora.rank is 0. Use 1 to"),
        ("lora.alpha=-1", "lora.alpha is -1. Use a number above 0"),
        ("lora.rank=8", "adapter_config.json has 4. Remove the key"),
        ("lora.alpha=16", "adapter_config.json has 8. Remove the key"),
        ("lora.targets=q_proj", "has down_proj, gate_proj, o_proj, q_proj, v_proj"),
        ("lora.targets=[q_proj, lm_head]", "has lm_head, which is no linear layer in a block"),
        ("lora.from=model", "not a folder with an adapter_config.json"),
        ("model.from=adapter", "holds an adapter and no model. Name it in lora.from"),
    ],
)
def test_a_bad_key_of_the_job_is_refused(run, setting, message):
    assert message in run.train(setting, expect=2).result.stderr


def test_an_adapter_in_the_model_folder_is_never_passed_over(run, adapter):
    model = f"model.from={adapter}"
    shutil.copy(CASE / "model/config.json", adapter)
    both = [model, f"lora.from={adapter}"]
    assert "none of the model's" in run.train(*both, expect=2).result.stderr
    shutil.copy(CASE / "model/model.safetensors", adapter)
    assert "in lora.from too" in run.train(model, "lora=null", expect=2).result.stderr
    assert_matches_case(run.train(*both), CASE, "fp32")
    assert not list(run.export().glob("adapter_*"))
