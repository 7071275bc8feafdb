"""LoRA through a run's life. test_families.py compares the `lora` case with peft in each layout."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.faults.aimed import AimedCluster
from tests.faults.healing import (
    LAYOUTS,
    RESIZABLE,
    Deaths,
    assert_within_rounding,
    shrink_and_grow_back,
)
from tests.guarded import PROTECT, Lab, course, diagnoses, drill, weight_bytes
from tests.harness import REFERENCE, Run, assert_matches_case, lockstep, set_flags

CASE = REFERENCE / "lora"
LORA = "lora={rank: 3, alpha: 5}"
NEW_ADAPTER = ["lora=null", LORA]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", CASE / "job.json")


def export_adapter(run):
    lockstep("export", run.folder, run.folder / "adapter", "--adapter")
    return run.folder / "adapter"


def loss_of(job, *settings):
    flags = set_flags(["device=cpu", f"data.validation={REFERENCE}/words.txt", *settings])
    return json.loads(lockstep("eval", job, "--json", *flags).stdout)["loss"]


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_a_merged_export_is_the_model_with_the_exported_adapter(tmp_path, family):
    """GPT-2 has [in, out] weights, and a rank holds three pieces of c_attn's B."""
    job = REFERENCE / family / "job.json"
    run = Run(tmp_path / "run", job).train(LORA, "parallel.tensor=2", "optimizer.lr=0.03")
    merged = loss_of(job, f"model.from={run.export()}")
    assert merged == pytest.approx(loss_of(job, f"lora.from={export_adapter(run)}"), abs=1e-5)
    assert merged < loss_of(job) - 0.05


def test_gpt2_trains_alike_in_every_layout_even_if_a_stage_has_no_target(tmp_path):
    lora = "lora={rank: 2, targets: [h.0.attn.c_attn, h.0.mlp.c_fc, h.0.mlp.c_proj]}"
    alone = Run(tmp_path / "alone").train(lora)
    split = Run(tmp_path / "split").train(
        lora, "parallel={tensor: 2, pipeline: 2, data: 2, zero: 1}", "audit.every_steps=2"
    )
    assert not split.recoveries()
    weights = alone.weights()
    for name, values in split.weights().items():
        np.testing.assert_allclose(values, weights[name], atol=1e-5, err_msg=name)


def test_a_new_adapter_starts_as_pefts_does(run):
    run.train(*NEW_ADAPTER, "steps=1", "optimizer={lr: 0, min_lr: 0}")
    folder = export_adapter(run)
    tensors = load_file(folder / "adapter_model.safetensors")
    assert len(tensors) == 2 * 7 * 2
    for name, values in tensors.items():
        bound = 0 if "lora_B" in name else values.shape[1] ** -0.5
        assert 0.8 * bound <= min(values.max(), -values.min()) <= abs(values).max() <= bound, name
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (3, 5, 7)
    assert config["base_model_name_or_path"] == str((CASE / "model").resolve())


def test_frozen_weights_have_no_state_and_are_in_no_checkpoint(run):
    def plan(*settings):
        flags = set_flags(["precision=bf16", *settings])
        return json.loads(lockstep("plan", run.job, "--json", *flags).stdout)

    adapter = sum(
        one.size for one in load_file(CASE / "adapter/adapter_model.safetensors").values()
    )
    full, adapted = plan("lora=null"), plan()
    assert adapted["trained_parameters"] == adapted["parameters"] - full["parameters"] == adapter
    for key in ("gradient_bytes", "master_bytes", "moment_bytes"):
        assert adapted[key] < full[key] / 8
    [checkpoint] = run.train("precision=bf16", "steps=1").checkpoints()
    stored = sum(one.nbytes for one in load_file(checkpoint / "rank-00000.safetensors").values())
    assert stored == adapted["checkpoint_bytes"] == 12 * adapter


def test_a_fork_goes_on_in_another_layout_but_only_on_its_parents_weights(run, tmp_path):
    run.train("checkpoint={every_steps: 7, keep: 2}")
    lockstep("fork", run.folder, tmp_path / "fork", "--step=7")
    fork = Run(tmp_path / "fork", run.job)
    assert "is not the file" in fork.train(f"model.from={run.export()}", expect=2).result.stderr
    assert_matches_case(fork.train("parallel={tensor: 2, data: 2, zero: 2}"), CASE, "fp32")


def test_an_export_never_spoils_a_model_with_an_adapter(run, tmp_path):
    model = shutil.copytree(CASE / "model", tmp_path / "model")
    run.train(f"model.from={model}", "steps=1")

    def refusal(*flags):
        return lockstep("export", run.folder, *flags, expect=2).stderr

    assert "is the run's model.from" in refusal(model, "--force")
    assert "on top of it" in refusal(model, "--adapter", "--force")
    adapter = export_adapter(run)
    assert "already holds an adapter" in refusal(adapter)
    lockstep("export", run.folder, adapter, "--force")
    assert not list(adapter.glob("adapter_*"))

    (model / "model.safetensors").unlink()
    assert "export the adapter alone with --adapter" in refusal(tmp_path / "out")
    lockstep("export", run.folder, tmp_path / "out", "--adapter")


def test_a_run_without_lora_has_no_adapter_to_export(run, tmp_path):
    run.train("lora=null", "steps=1")
    done = lockstep("export", run.folder, tmp_path / "out", "--adapter", expect=2)
    assert "Leave out --adapter" in done.stderr


def test_deaths_in_every_phase_change_no_bit(tmp_path):
    with AimedCluster(tmp_path, LAYOUTS["zero3"], "precision=bf16", LORA) as cluster:
        Deaths(cluster, LAYOUTS["zero3"]).in_every_phase()


def test_a_run_shrinks_and_grows_back(tmp_path):
    with AimedCluster(tmp_path, {"data": 3, "min_data": 2}, *RESIZABLE, LORA) as cluster:
        cluster.begin()
        shrink_and_grow_back(cluster, full=3, shrunk=2)
        assert_within_rounding(cluster)


def test_a_glitch_in_the_adapters_gradient_is_named_and_changes_no_bit(tmp_path):
    lab, settings = Lab(tmp_path), [LORA, "steps=66", "parallel.tensor=2"]
    hit = lab.run().train(*settings, PROTECT, drill("glitch", 60, rank=1))
    assert diagnoses(hit) == [(60, "glitch", 1)]
    calm = lab.run("calm").train(*settings)
    assert (course(hit), weight_bytes(hit)) == (course(calm), weight_bytes(calm))


def test_an_audit_finds_a_flipped_bit_in_the_adapter(run):
    drills = "inject=[{step: 5, value: inf}, {step: 8, rank: 1, value: flip}]"
    run.train("parallel.data=2", "audit.every_steps=1", drills)
    [failure] = run.events("audit_failed")
    assert ".lora_" in failure["message"]
    assert_matches_case(run, CASE, "fp32")
