"""The numerical contract, through real processes."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import REFERENCE, Run, assert_matches_case

PRECISIONS = ["fp32", "fp16", "bf16"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("tensor", "data", "micro"),
    [(1, 1, 1), (1, 1, 8), (2, 1, 2), (4, 1, 4), (1, 2, 2), (2, 2, 4), (4, 2, 1), (1, 4, 2)],
)
def test_every_layout_matches_pytorch(run, precision, tensor, data, micro):
    layout = f"parallel={{tensor: {tensor}, data: {data}}}"
    run.train(f"precision={precision}", layout, f"batch.micro={micro}", "loss_scale.initial=1024")
    assert_matches_case(run, REFERENCE / "gpt2", precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sixteen_bit_gradients_match_pytorch(run, precision):
    settings = ["gradient_dtype=model", "parallel={tensor: 2, data: 2}", "loss_scale.initial=1024"]
    run.train(f"precision={precision}", *settings)
    assert_matches_case(run, REFERENCE / "gpt2", precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("tensor", "data"), [(1, 1), (3, 2)])
def test_odd_sizes_match_pytorch_while_the_scale_grows(tmp_path, precision, tensor, data):
    """With clipping off and a large eps, unscaling by the wrong scale would show."""
    run = Run(tmp_path, REFERENCE / "odd/job.json")
    run.train(f"precision={precision}", f"parallel={{tensor: {tensor}, data: {data}}}")
    assert_matches_case(run, REFERENCE / "odd", precision)
    assert [row["loss_scale"] for row in run.history()[:5]] == [64, 64, 128, 128, 256]


def test_a_drill_on_each_rank_is_named_and_changes_no_bit(run):
    name = "transformer.h.2.mlp.c_fc.weight"
    drills = [{"step": 3 + rank, "rank": rank, "tensor": name} for rank in range(4)]
    layout = "parallel={tensor: 2, data: 2}"
    run.train(layout, "steps=6", "checkpoint.every_steps=2", f"inject={json.dumps(drills)}")
    for rank, row in enumerate(run.history()[2:]):
        assert (row["applied"], row["reason"], row["grad_norm"]) == (
            False,
            "gradient_overflow",
            None,
        )
        assert row["origins"] == [{"rank": rank, "tensor": name}]
    before, _, after = run.checkpoints()
    shards = sorted(before.glob("*.safetensors"))
    assert len(shards) == 4
    for shard in shards:
        assert shard.read_bytes() == (after / shard.name).read_bytes()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_thread_count_changes_no_bit(tmp_path, precision):
    """The model is large enough for every op to have several tasks."""
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 200, "n_head": 4, "vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = [f"model.from={tmp_path}", f"precision={precision}", "steps=3", "batch.micro=4"]
    settings += ["data={sequence_length: 130, shuffle: true}", "loss_scale.initial=1024"]
    one, two, three = (Run(tmp_path / str(n)).train(*settings, f"threads={n}") for n in (1, 2, 3))
    assert one.bits() == two.bits() == three.bits()


def test_random_weights_and_shuffling_depend_on_the_seed_and_not_the_layout(tmp_path, case):
    (case / "model/model.safetensors").unlink()
    settings = [f"model.from={case / 'model'}", "data.shuffle=true", "optimizer={lr: 0, min_lr: 0}"]
    alone = Run(tmp_path / "alone").train(*settings)
    split = Run(tmp_path / "split").train(*settings, "parallel={tensor: 4, data: 2}")
    other = Run(tmp_path / "other").train(*settings, "seed=1")
    assert alone.bits()[1] == split.bits()[1] != other.bits()[1]
    losses = [[row["loss"] for row in run.history()] for run in (alone, split)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    words = alone.weights()["transformer.wte.weight"]
    assert (words.mean(), words.std()) == pytest.approx((0, 0.02), abs=1e-3)


def test_fp16_really_overflows_until_the_scale_has_fallen(run):
    rows = run.train("precision=fp16", "loss_scale.initial=16777216", "inject=[]").history()
    skips = next(index for index, row in enumerate(rows) if row["applied"])
    assert skips >= 2
    assert [row["loss_scale"] for row in rows[: skips + 1]] == [
        2**24 >> i for i in range(skips + 1)
    ]
    assert {row["reason"] for row in rows[:skips]} == {"gradient_overflow"}


def test_fp16_really_underflows_without_a_scale(run):
    tiny = "loss_scale={policy: static, initial: 1e-8, min: 1e-8}"
    assert run.train("precision=fp16", tiny, "steps=1").history()[0]["grad_norm"] == 0


def test_a_forward_overflow_halts_the_run_and_keeps_its_checkpoints(run, case):
    file = case / "model/model.safetensors"
    weights = load_file(file)
    weights["transformer.h.1.mlp.c_proj.bias"][3] = np.float32(1e6)
    save_file(weights, file)
    settings = [
        "precision=fp16",
        "loss_scale={initial: 2, halt_after: 3}",
        "checkpoint.every_steps=2",
    ]
    run.train(f"model.from={case / 'model'}", *settings, expect=3)
    assert "nonfinite_loss, first seen on rank 0 in transformer." in run.result.stderr
    assert "bf16" in run.result.stderr
    assert "initial transformer.h.1.mlp.c_proj.bias holds 1e+06" in run.result.stderr
    assert [(row["reason"], row["loss"]) for row in run.history()] == [("nonfinite_loss", None)] * 4
    assert len(run.checkpoints()) == 1
