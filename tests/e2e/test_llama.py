"""The Llama family, and model folders as they are published."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import REFERENCE, Run, assert_matches_case, lockstep

CASE = REFERENCE / "llama"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", CASE / "job.json")


def test_the_padding_token_learns_nothing_as_an_input(run, tmp_path):
    file = shutil.copytree(CASE / "model", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token_id": ord(" ")}))
    name = "model.embed_tokens.weight"
    after = run.train(f"model.from={file.parent}", "optimizer.weight_decay=0").weights()[name]
    moved = (after != load_file(CASE / "model/model.safetensors")[name]).any(axis=1)
    assert (moved[ord(" ")], moved[ord("a")]) == (False, True)


def test_weights_in_many_files_with_leftovers_and_no_prefix(run, tmp_path):
    folder = shutil.copytree(
        CASE / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    weights = {
        name.removeprefix("model."): value
        for name, value in load_file(CASE / "model/model.safetensors").items()
    }
    weights["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_matches_case(run.train(f"model.from={folder}", "parallel.tensor=2"), CASE, "fp32")


def test_weights_saved_from_torch_compile_give_the_loss_of_the_plain_ones(tmp_path):
    case = REFERENCE.parent / "inputs/compiled-prefix"
    file = shutil.copytree(case / "model", tmp_path / "model") / "model.safetensors"
    compiled = load_file(file)
    assert all(name.startswith("_orig_mod.") for name in compiled)
    save_file({name.removeprefix("_orig_mod."): value for name, value in compiled.items()}, file)
    plain = lockstep("eval", case / "job.yaml", "--json", f"--set=model.from={file.parent}")
    assert lockstep("eval", case / "job.yaml", "--json").stdout == plain.stdout


@pytest.mark.parametrize(
    ("pattern", "wrapped"),
    [
        ("^", "module._orig_mod."),
        ("^", "_forward_module.model."),
        (r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_the_names_of_wrappers_are_passed_over(run, tmp_path, pattern, wrapped):
    file = shutil.copytree(CASE / "model", tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    save_file({re.sub(pattern, wrapped, name): value for name, value in weights.items()}, file)
    assert_matches_case(run.train(f"model.from={file.parent}"), CASE, "fp32")


def test_a_large_export_is_split_and_replaces_a_whole_one(run, tmp_path):
    folder = shutil.copytree(CASE / "model", tmp_path / "model")
    (folder / "generation_config.json").write_text("{}")
    weights = run.train(f"model.from={folder}", "steps=1").weights()
    out = run.folder / "export"
    (out / "model_best.safetensors").write_text("mine")
    lockstep("export", run.folder, out, "--force", "--file-size=100kB")
    (out / "model_best.safetensors").unlink()
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert {file.name for file in out.glob("*.safetensors")} == set(index.values())
    assert len(set(index.values())) == 3
    assert all(
        np.array_equal(load_file(out / index[name])[name], value) for name, value in weights.items()
    )
    assert (out / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
            'rope_type is "dynamic", which Lockstep does not',
        ),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2, "mscale": 1}},
            "mscale is 1, which Lockstep does not",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"num_key_value_heads": 3}, "do not divide the 4 heads"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"sliding_window": 8}, "sliding_window is 8, which Lockstep does not"),
        (
            {"model_type": "qwen2", "architectures": None},
            "has no tensor model.layers.0.self_attn.k_proj.bias",
        ),
    ],
)
def test_a_setting_that_we_do_not_implement_is_refused_by_name(run, tmp_path, changes, message):
    file = shutil.copytree(CASE / "model", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert message in run.train(f"model.from={file.parent}", expect=2).result.stderr
