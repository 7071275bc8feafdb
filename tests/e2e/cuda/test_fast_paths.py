"""Fused attention and GELU's epilogues: when a run takes them, and what it does when it cannot."""

import re

import pytest

from tests.harness import REFERENCE, assert_matches_case

TOP = REFERENCE.parents[1]
HALF = ["precision=bf16", "batch.micro=4"]


def test_the_demos_model_learns_real_text_with_fused_attention(train, tmp_path):
    settings = [
        "steps=30",
        "parallel={tensor: 1, data: 1}",
        "batch.global=4",
        "loss_scale.initial=1024",
    ]
    run = train(*settings, "attention=fused", job=TOP / "examples/demo/job.yaml", trace=tmp_path)
    losses = [row["loss"] for row in run.history()]
    assert losses[0] > 5.4
    assert max(losses[-3:]) < 4
    last_step = (tmp_path / "gpu-0.trace").read_text().split("upload")[-1]
    # Whatever goes forward through cuDNN also comes back through it.
    assert last_step.count("cudnn-forward") == last_step.count("cudnn-backward") > 0


@pytest.mark.parametrize(
    ("scene", "reason"),
    [
        ({"cudnn": "absent"}, "on rank 0 cuDNN cannot be loaded"),
        ({"cudnn": "old"}, "on rank 0 cuDNN is 9.10.2, which is older than 9.19.0"),
        ({"cudnn": "refuses"}, "on rank 0 cuDNN: "),
        ({"cudnn": "balks"}, "on rank 0 cuDNN: "),
        ({"cudnn": "greedy"}, "on rank 0 cuDNN asks for 107"),
        ({"cudnn": "wrong"}, "on rank 0 cuDNN's gradient of the queries was wrong in the probe"),
        ({"cudnn": "unsteady"}, "on rank 0 cuDNN did not repeat its bits in the probe"),
        ({"cudnn": "hides"}, "on rank 0 cuDNN hid an overflow in the probe"),
        ({"architecture": 75}, "cuDNN's attention needs sm_80"),
    ],
)
def test_auto_falls_back_and_says_why_and_fused_fails(train, scene, reason):
    settings = ["precision=fp16", "loss_scale.initial=1024", "batch.micro=4", "steps=1"]
    run = train(*settings, **scene)
    assert f"with chunked attention, since {reason}" in run.result.stderr
    assert run.bits() == train(*settings, "attention=chunked", name="chunked", **scene).bits()
    refused = train(*settings, "attention=fused", name="fused", expect=2, **scene)
    assert f"attention is fused, but {reason}" in refused.result.stderr


def test_one_worker_without_cudnn_makes_every_rank_chunk(train):
    run = train(*HALF, "parallel.data=2", cudnn="absent", cudnn_gpu=1)
    assert "this worker cannot fuse attention: cuDNN cannot be loaded" in run.result.stderr
    assert run.bits() == train(*HALF, "parallel.data=2", "attention=chunked", name="chunked").bits()
    assert_matches_case(run, REFERENCE / "gpt2", "bf16")


def test_a_run_that_began_chunked_stays_so_until_it_is_told_otherwise(train):
    train(*HALF, "steps=1", cudnn="absent")
    assert (
        "with chunked attention, since the run's steps so far"
        in train(*HALF, "steps=2").result.stderr
    )
    assert "with fused attention" in train(*HALF, "steps=3", "attention=fused").result.stderr


@pytest.mark.parametrize("setting", ["device=cpu", "precision=fp32"])
def test_fused_is_refused_where_there_is_none(run, setting):
    stderr = run.train(
        "device=auto", "precision=bf16", "attention=fused", setting, expect=2
    ).result.stderr
    assert re.search(r"attention is fused, which .*\. Use auto", stderr)


@pytest.mark.parametrize(("zero", "heals"), [(0, True), (1, False)])
def test_fused_attention_keeps_its_bits_through_a_lost_worker(train, tmp_path, zero, heals):
    settings = [
        "precision=fp16",
        "loss_scale.initial=1024",
        "batch.micro=auto",
        f"parallel={{tensor: 2, data: 2, zero: {zero}}}",
        "checkpoint.every_steps=4",
    ]
    calm = train(*settings, case="llama", name="calm")
    hit = train(
        *settings, case="llama", fault="sticky", fault_after=600, fault_once=tmp_path / "once"
    )
    [(_, redone)] = hit.recoveries()
    assert (redone == 0) == heals
    assert hit.bits() == calm.bits()


def test_without_deterministic_a_run_is_right_but_its_bits_differ(train):
    settings = ["precision=fp16", "loss_scale.initial=1024", "batch.micro=4", "deterministic=false"]
    first, second = train(*settings), train(*settings, name="second")
    assert_matches_case(first, REFERENCE / "gpt2", "fp16")
    assert first.bits() != second.bits()


@pytest.mark.parametrize(
    ("scene", "reason"),
    [
        ("erf", "cuBLASLt's GELU was wrong"),
        ("none", "cuBLASLt could not run"),
        ("balks", "cuBLASLt could not run"),
    ],
)
def test_a_gelu_epilogue_that_fails_its_probe_is_left_out_for_the_rest_of_the_run(
    train, scene, reason
):
    settings = [*HALF, "optimizer.schedule=constant"]
    assert (
        f"with a separate GELU, since on rank 0 {reason}"
        in train(*settings, "steps=1", gelu=scene).result.stderr
    )
    resumed = train(*settings, "steps=2").bits()
    assert resumed == train(*settings, "steps=2", "gelu=separate", name="separate").bits()
    assert resumed != train(*settings, "steps=2", name="fused").bits()


def test_gpt2_124m_stays_within_its_budget_of_launches(step_cost):
    """At 4 microseconds each, the budget is about a tenth of this small step's time on an H100."""
    cost = step_cost(TOP / "bench/gpt2-124m-gpu.json", "batch.global=8")
    assert cost["total"]["launches"] <= 450


def test_the_counted_bytes_and_flops_agree_with_arithmetic(step_cost):
    cost = step_cost(TOP / "bench/gpt2-124m-gpu.json", "batch.global=8")
    # The update reads 16 bytes of each parameter, and writes 14.
    assert cost["by_op"]["Update"]["bytes"] == pytest.approx(30 * 124.5e6, rel=0.05)
    assert cost["by_op"]["Attention"]["flops"] == 12 * 4 * 8 * 1024**2 * 768


@pytest.mark.parametrize(
    ("job", "least"), [("gpt2-124m-gpu.json", 0.45), ("llama-1b-gpu.json", 0.55)]
)
def test_the_cost_model_gives_the_mfu_that_the_manual_promises(step_cost, job, least):
    assert least <= step_cost(TOP / "bench" / job)["estimated_mfu"] < 0.75


def test_layers_with_a_window_and_without_are_all_fused(train, tmp_path):
    train(*HALF, "steps=1", "batch.global=4", case="gemma3", trace=tmp_path)
    last_step = (tmp_path / "gpu-0.trace").read_text().split("upload")[-1]
    assert last_step.count("cudnn-forward") == last_step.count("cudnn-backward") == 4


def test_an_adapter_on_gpt2s_mlp_trains_as_on_the_cpu(train):
    """The GELU leaves the GEMMs' epilogues, since the adapter comes between the two."""
    settings = [
        "lora.rank=3",
        "precision=fp16",
        "loss_scale.initial=1024",
        "batch.micro=4",
        "steps=4",
    ]
    on_gpu, on_cpu = train(*settings), train(*settings, "device=cpu", name="cpu")
    for key, tolerance in (("loss", 5e-4), ("grad_norm", 5e-3)):
        expected = [row[key] for row in on_cpu.history()]
        assert [row[key] for row in on_gpu.history()] == pytest.approx(expected, rel=tolerance)
