"""parallel.zero_group shards within a group of replicas, and keeps a copy in each group."""

import json
import shutil

import pytest

from tests.harness import REFERENCE, assert_matches_case, lockstep, set_flags


def plan(*settings, flags=()):
    job = REFERENCE / "gpt2/job.json"
    return json.loads(lockstep("plan", job, "--json", *set_flags(settings), *flags).stdout)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("{data: 4, zero: 2, zero_group: 2}", "fp16"),
        ("{data: 8, zero: 3, zero_group: 2}", "fp32"),
        ("{data: 2, zero: 3, zero_group: 1}", "bf16"),
        ("{tensor: 2, data: 4, zero: 3, zero_group: 2, recompute: true}", "fp32"),
        ("{pipeline: 2, data: 4, zero: 1, zero_group: 2}", "fp32"),
    ],
)
def test_the_layout_matches_pytorch(run, layout, precision):
    run.train(
        f"parallel={layout}",
        f"precision={precision}",
        "loss_scale.initial=1024",
        "audit.every_steps=3",
    )
    assert_matches_case(run, REFERENCE / "gpt2", precision)
    assert not run.recoveries()


def test_a_checkpoint_passes_into_and_out_of_groups(run):
    layouts = [
        "{data: 4, zero: 3, zero_group: 2}",
        "{tensor: 2, data: 2, zero: 1}",
        "{data: 4, zero: 1, zero_group: 2}",
        "{data: 4, zero: 2}",
    ]
    for index, layout in enumerate(layouts):
        run.train(f"parallel={layout}", "checkpoint={every_steps: 4, keep: 9}")
        assert_matches_case(run, REFERENCE / "gpt2", "fp32")
        assert index == 0 or f"from the checkpoint of step {4 * index}," in run.result.stderr
        for folder in run.checkpoints()[index + 1 :]:
            shutil.rmtree(folder)


def test_an_audit_compares_the_shards_of_two_groups(run):
    """In a single group, ZeRO 3 has no copy to compare with."""
    flip = {"step": 7, "rank": 2, "tensor": "transformer.wte.weight", "value": "flip"}
    run.train(
        "parallel={data: 4, zero: 3, zero_group: 2}",
        "audit.every_steps=7",
        f"inject={json.dumps([{'step': 5}, flip])}",
    )
    [audit] = run.events("audit_failed")
    assert "wte.weight on rank 0 differs from its copy on rank 2" in audit["message"]
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


@pytest.mark.parametrize(
    ("good", "key", "value"),
    [
        ("zero_group: 2", "parallel.zero_group", "3"),
        ("zero_group: 4", "parallel.zero_group", "8"),
        ("zero_group: auto", "parallel.zero_group", "0"),
        ("zero_group: auto", "parallel.zero_group", "half"),
        ("zero_group: 1, min_data: 1", "parallel.min_data", "0"),
        ("zero_group: 1, min_data: 3", "parallel.min_data", "5"),
        ("zero_group: 2, min_data: 2", "parallel.min_data", "3"),
        ("zero_group: auto, min_data: null", "parallel.min_data", "2"),
        ("zero_group: 2, min_data: 2", "faults.shrink_after", "-1s"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(run, good, key, value):
    layout = f"parallel={{data: 4, zero: 1, {good}}}"
    assert plan(layout)["fits"]
    assert key in run.train(layout, f"{key}={value}", expect=2).result.stderr


@pytest.mark.parametrize(
    ("layout", "copies"),
    [
        ("{tensor: 2, pipeline: 2}", 1),
        ("{tensor: 2, data: 4}", 4),
        ("{data: 4, zero: 1}", 1),
        ("{data: 8, zero: 3, zero_group: 4}", 2),
        ("{data: 4, zero: 2, zero_group: 1}", 4),
    ],
)
def test_the_plan_counts_the_copies(layout, copies):
    found = plan(f"parallel={layout}")
    assert (found["copies"], found["heals"]) == (copies, copies > 1)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_ranks_state_depends_on_its_group_and_not_on_the_other_groups(zero):
    def state_bytes(data, group):
        layout = f"parallel={{data: {data}, zero: {zero}, zero_group: {group}}}"
        return plan(layout)["model_state_bytes"]

    assert state_bytes(8, 2) == state_bytes(2, "auto") > state_bytes(8, "auto")


def test_the_plan_offers_groups_and_says_which_layouts_heal():
    layouts = plan(flags=["--devices=4"])
    kinds = {(one["zero"], one["zero_group"]) for one in layouts if one["data"] == 4}
    assert kinds >= {(0, 1), (1, 2), (1, 4), (3, 2), (3, 4)}
    for one in layouts:
        assert one["heals"] == (one["zero_group"] < one["data"])
        assert one["zero"] > 0 or one["zero_group"] == 1
