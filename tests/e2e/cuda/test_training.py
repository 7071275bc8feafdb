"""Training on the doubles under each layout, and what the shipped worker is made of."""

import itertools
import json
import re
import struct
import subprocess

import pytest

from tests.harness import FAMILIES, PROGRAMS, REFERENCE, assert_matches_case, lockstep

BOTH = "parallel={tensor: 2, data: 2}"
GPT2_BLOCKS = json.loads((REFERENCE / "gpt2/model/config.json").read_text())["n_layer"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("layout", ["parallel={}", BOTH])
def test_the_reference_case_matches(train, precision, layout):
    run = train(f"precision={precision}", layout, "loss_scale.initial=1024", "batch.micro=2")
    attention = "chunked" if precision == "fp32" else "fused"
    assert f"ready on cuda (a test double, sm_90), with {attention} attention" in run.result.stderr
    assert_matches_case(run, REFERENCE / "gpt2", precision)


@pytest.mark.parametrize(
    "layout",
    [
        "{tensor: 2, pipeline: 2, data: 2}",
        "{pipeline: 3, data: 2, zero: 1, recompute: true}",
        "{data: 2, zero: 2}",
        "{tensor: 2, data: 4, zero: 3}",
    ],
)
def test_sharded_layouts_match(train, layout):
    run = train(
        "precision=fp16", f"parallel={layout}", "loss_scale.initial=1024", "batch.micro=2", gpus=8
    )
    assert "with fused attention\n" in run.result.stderr
    assert not run.events("audit_failed")
    assert_matches_case(run, REFERENCE / "gpt2", "fp16")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("fp32", "{}"),
        ("fp16", "{}"),
        ("bf16", "{}"),
        ("fp16", "{tensor: 4}"),
        ("bf16", "{tensor: 2, pipeline: 2, data: 2, zero: 1}"),
    ],
)
def test_each_family_matches(train, family, precision, layout):
    settings = [
        f"precision={precision}",
        f"parallel={layout}",
        "loss_scale.initial=1024",
        "batch.micro=2",
        "data.validation=../words.txt",
        "validation.batches=1",
    ]
    run = train(*settings, case=family, gpus=8)
    assert ("with fused attention" in run.result.stderr) == (precision != "fp32")
    assert_matches_case(run, REFERENCE / family, precision)
    assert run.history()[-1]["validation_loss"] < run.history()[0]["loss"]


def test_an_automatic_micro_batch_shrinks_to_fit(train):
    run = train("batch={global: 64, micro: auto}", "steps=1", memory=(2**30 + 40 * 2**20) * 10 // 9)
    assert re.search(r"batch.micro lowered to (8|16|32) to fit", run.result.stderr)


def test_an_automatic_micro_batch_leaves_other_processes_their_memory(train):
    run = train("batch={global: 64, micro: auto}", "steps=1", taken=2**32 * 9 // 10 - 40 * 2**20)
    assert re.search(r"batch.micro lowered to (8|16|32) to fit", run.result.stderr)


def test_an_automatic_micro_batch_fills_a_gpu_and_a_cpus_stays_small():
    def micro(device):
        job = REFERENCE.parents[1] / "bench/gpt2-124m-gpu.json"
        flags = ["--set=batch.global=512", f"--set=device={device}", "--memory=72GB", "--json"]
        return json.loads(lockstep("plan", job, *flags).stdout)["micro"]

    assert (micro("cuda"), micro("cpu")) == (64, 4)


def test_a_resumed_run_keeps_its_micro_batch_on_a_larger_gpu(train):
    settings = ["batch={global: 64, micro: auto}", "precision=bf16"]
    first = train(*settings, "steps=1", memory=(2**30 + 38 * 2**20) * 10 // 9)
    micro = re.search(r"batch.micro lowered to (\d+)", first.result.stderr)[1]
    assert f"with batch.micro {micro}," in train(*settings, "steps=2").result.stderr
    assert "with batch.micro 64\n" in train(*settings, "steps=1", name="new").result.stderr


def test_a_checkpoint_is_larger_than_what_may_be_pinned(train, tmp_path, case):
    """The state is 26 MB, and the embedding alone takes three of the pieces that it travels in."""
    config = json.loads((case / "model/config.json").read_text()) | {"n_positions": 66_000}
    (case / "model/config.json").write_text(json.dumps(config))
    (case / "model/model.safetensors").unlink()
    job, frozen = case / "job.json", "optimizer={lr: 0, min_lr: 0}"
    on_gpu = train("steps=1", frozen, job=job, pinnable=12 << 20)
    on_cpu = train("steps=1", frozen, "device=cpu", job=job, name="cpu")
    assert on_gpu.bits()[1] == on_cpu.bits()[1]


def test_a_step_has_no_pass_that_zeroes_gradients_or_adds_a_residual(step_cost):
    by_op = step_cost(REFERENCE / "gpt2/job.json", "precision=bf16", "batch.micro=8")["by_op"]
    assert "Fill" not in by_op
    assert "Add" not in by_op
    # Every residual sum shares the launch of a norm: a block has two, and the head one.
    assert by_op["ResidualNorm"]["launches"] <= 2 * GPT2_BLOCKS + 1


def test_ranks_that_share_a_gpu_stage_through_the_host_and_say_so(train):
    settings = ["precision=fp16", "gradient_dtype=model", "parallel={tensor: 3, data: 2}"]
    run = train(*settings, case="odd", gpus=1)
    assert "staged through the host" in run.result.stderr
    assert_matches_case(run, REFERENCE / "odd", "fp16")


def test_a_steady_step_allocates_nothing_runs_ahead_and_reduces_during_backward(train, tmp_path):
    train(BOTH, "steps=4", "precision=bf16", "batch.micro=2", trace=tmp_path)
    for gpu in range(4):
        trace = (tmp_path / f"gpu-{gpu}.trace").read_text()
        # Each step begins with the upload of its tokens. The stream after that one reduces.
        compute = int(re.findall(r"upload (\d+)", trace)[-1])
        *_, second, third, _ = trace.split(f"upload {compute}\n")
        assert second == third
        calls = third.splitlines()
        assert not [call for call in calls if call.startswith(("allocate", "plan"))]

        # The host queues both passes without waiting, and never waits block by block.
        waits = [index for index, call in enumerate(calls) if call.startswith("wait")]
        assert f"matmul {compute}" not in calls[waits[0] :]
        assert len(waits) < GPT2_BLOCKS
        assert {calls[index] for index in waits} == {f"wait {compute}"}

        reductions = [
            index for index, call in enumerate(calls) if call == f"all-reduce {compute + 1}"
        ]
        gaps = [calls[earlier:later] for earlier, later in itertools.pairwise(reductions)]
        # A reduction overlaps each block's backward pass, and none is cut into several calls.
        assert sum(f"matmul {compute}" in gap for gap in gaps) >= GPT2_BLOCKS
        assert all({f"matmul {compute}", f"launch {compute}"} & set(gap) for gap in gaps)


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ({"gpus": 0}, "device is cuda, but no GPU is visible"),
        ({"driver_error": 34}, "device is cuda, but there is no NVIDIA driver"),
        ({"driver_error": 803}, "CUDA error 803.*Repair this host's NVIDIA driver"),
        ({"architecture": 70}, "the oldest that Lockstep runs on is sm_75"),
        ({"architecture": 75}, r"bf16 needs sm_80\. Use fp16"),
        (
            {"memory": 20 << 20},
            r"needs 0\.03 GiB .* only 0\.02 of its 0\.02 GiB are free\. Lower batch",
        ),
    ],
)
def test_a_gpu_that_cannot_do_the_job_is_refused(train, scene, message):
    assert re.search(message, train("precision=bf16", expect=2, **scene).result.stderr)


def test_the_shipped_worker_never_falls_back_in_silence(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "device is cuda, but" in run.train("device=cuda", expect=2).result.stderr
    assert re.search(
        r"ready on cpu \(.*\), since ", run.train("device=auto", "steps=1").result.stderr
    )


def test_only_the_worker_links_cuda_and_it_links_the_real_libraries(toolkit):
    def libraries(program):
        return re.findall(
            r"libcublasLt|libnccl|libcudnn",
            subprocess.check_output(["ldd", PROGRAMS / program], text=True),
        )

    assert set(libraries("lockstep-worker")) == {"libcublasLt", "libnccl"}
    assert libraries("lockstep-coordinator") == libraries("lockstep") == []
    assert b"a test double" not in (PROGRAMS / "lockstep-worker").read_bytes()


def test_the_worker_has_machine_code_for_every_card_from_turing_to_blackwell(toolkit):
    program = (PROGRAMS / "lockstep-worker").read_bytes()
    fatbin, machine_code = struct.pack("<IHH", 0xBA55ED50, 1, 16), 2
    found = set()
    for header in re.finditer(re.escape(fatbin), program):
        at = header.end() + 8
        end = at + struct.unpack_from("<Q", program, header.end())[0]
        while at < end:
            kind, _, header_bytes, size = struct.unpack_from("<HHIQ", program, at)
            if kind == machine_code:
                found.add(struct.unpack_from("<I", program, at + 28)[0])
            at += header_bytes + size
    assert found == {75, 80, 90, 100}
