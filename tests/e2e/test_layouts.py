"""Sharding changes who owns a number, never the number. LOCKSTEP_LAYOUTS=all tries every layout."""

import itertools
import json
import os
import shutil

import pytest

from tests.harness import REFERENCE, Run, assert_matches_case

EVERY = [
    (tensor, pipeline, data, zero, recompute)
    for tensor, pipeline, data, zero, recompute in itertools.product(
        [1, 2, 4], [1, 2, 3, 4], [1, 2, 4, 8], range(4), [False, True]
    )
    if tensor * pipeline * data <= 8 and (zero < 2 or pipeline == 1)
]
COVERING = [
    (1, 2, 1, 0, False),
    (1, 3, 2, 1, True),
    (2, 4, 1, 0, True),
    (2, 2, 2, 0, False),
    (2, 2, 2, 1, False),
    (1, 2, 4, 1, False),
    (1, 1, 8, 1, False),
    (1, 1, 2, 2, True),
    (4, 1, 2, 2, False),
    (1, 1, 4, 3, False),
    (2, 1, 2, 3, True),
    (1, 1, 1, 3, False),
]
LAYOUTS = EVERY if os.environ.get("LOCKSTEP_LAYOUTS") == "all" else COVERING
CUBE = "parallel={tensor: 2, pipeline: 2, data: 2, zero: 1}"


def parallel(*values):
    return "parallel=" + json.dumps(
        dict(zip(["tensor", "pipeline", "data", "zero", "recompute"], values, strict=False))
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_layout_matches_pytorch(run, layout):
    precision = ["fp32", "fp16", "bf16"][LAYOUTS.index(layout) % 3]
    run.train(
        parallel(*layout),
        f"precision={precision}",
        "loss_scale.initial=1024",
        "audit.every_steps=3",
    )
    assert_matches_case(run, REFERENCE / "gpt2", precision)
    assert not run.recoveries()


@pytest.mark.parametrize("layout", [(3, 2, 1), (3, 1, 5, 3)], ids=str)
def test_odd_sizes_and_an_untied_head_match_pytorch(tmp_path, layout):
    run = Run(tmp_path, REFERENCE / "odd/job.json").train(
        parallel(*layout), "precision=fp16", "gradient_dtype=model", "batch.micro=1"
    )
    assert_matches_case(run, REFERENCE / "odd", "fp16")


@pytest.mark.parametrize("layout", [(2, 2, 1, 0), (1, 1, 2, 3)], ids=str)
def test_recompute_changes_no_bit(tmp_path, layout):
    plain, recomputed = (
        Run(tmp_path / str(on)).train(parallel(*layout, on), "precision=bf16")
        for on in (False, True)
    )
    assert plain.bits() == recomputed.bits()


@pytest.mark.parametrize(("layout", "ranks"), [(CUBE, 8), (parallel(1, 1, 4, 3), 4)])
def test_an_inf_on_each_rank_in_turn_skips_all(run, layout, ranks):
    """Under ZeRO most ranks own nothing of the tensor that they spoil."""
    drills = [{"step": 2 + rank, "rank": rank} for rank in range(ranks)]
    run.train(
        layout,
        f"steps={ranks + 1}",
        "checkpoint={every_steps: 1, keep: 9}",
        f"inject={json.dumps(drills)}",
    )
    assert [[origin["rank"] for origin in row["origins"]] for row in run.history()[1:]] == [
        [rank] for rank in range(ranks)
    ]
    before, *_, after = run.checkpoints()
    shards = sorted(before.glob("*.safetensors"))
    assert len(shards) == ranks
    assert all(shard.read_bytes() == (after / shard.name).read_bytes() for shard in shards)


def test_a_rank_whose_shards_are_all_padding_still_votes(tmp_path):
    config = {
        "model_type": "gpt2",
        "n_layer": 1,
        "n_embd": 1,
        "n_head": 1,
        "vocab_size": 128,
        "n_positions": 24,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = [f"model.from={tmp_path}", "batch.global=14", "steps=3", "inject={step: 2, rank: 13}"]
    rows = Run(tmp_path / "run").train(*job, parallel(1, 1, 14, 3)).history()
    assert [(row["applied"], row.get("origins", [{}])[0].get("rank")) for row in rows] == [
        (True, None),
        (False, 13),
        (True, None),
    ]


@pytest.mark.parametrize(
    ("layout", "rank", "tensor", "step", "message"),
    [
        (
            (1, 1, 4),
            2,
            "h.1.mlp.c_fc.weight",
            7,
            "on rank 2 differs from its copy on ranks 0, 1, 3",
        ),
        ((2, 1, 1), 1, "h.0.ln_2.weight", 7, "on rank 0 differs from its copy on rank 1"),
        ((1, 3, 1), 2, "wte.weight", 7, "on rank 0 differs from its copy on rank 2"),
        ((1, 1, 2, 2), 1, "wpe.weight", 7, "on rank 0 differs from its copy on rank 1"),
    ],
)
def test_an_audit_finds_one_flipped_bit_and_the_run_recovers(
    run, layout, rank, tensor, step, message
):
    drills = [
        {"step": 5},
        {"step": step, "rank": rank, "tensor": f"transformer.{tensor}", "value": "flip"},
    ]
    run.train(
        parallel(*layout),
        "audit.every_steps=4",
        "checkpoint.every_steps=6",
        f"inject={json.dumps(drills)}",
    )
    assert (
        f"the audit of step {7 if layout[3:] else 8} failed: transformer.{tensor} {message}"
        in run.result.stderr
    )
    assert [cause for cause, _ in run.recoveries()] == ["audit_failed"]
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


def test_a_checkpoint_passes_through_every_kind_of_layout(run):
    layouts = [
        (2, 2, 2, 1),
        (1, 1, 4, 3),
        (1, 3, 1),
        (4, 1, 2, 2),
        (1, 1, 1),
        (2, 1, 2, 3),
        (1, 4, 2, 1),
    ]
    for index, layout in enumerate(layouts):
        run.train(parallel(*layout), "checkpoint={every_steps: 2, keep: 9}")
        assert_matches_case(run, REFERENCE / "gpt2", "fp32")
        assert index == 0 or f"from the checkpoint of step {2 * index}," in run.result.stderr
        for folder in run.checkpoints()[index + 1 :]:
            shutil.rmtree(folder)
