"""The CUDA worker's real source, on the host harness and the doubles. No GPU is involved."""

import itertools
import os
import re
import shutil
import subprocess

import pytest

from tests.harness import PROGRAMS, REFERENCE, Run, assert_matches_case

DOUBLED_WORKER = PROGRAMS.parent / "tests/cuda/lockstep-worker"
BOTH = "parallel={tensor: 2, data: 2}"

needs_toolkit = pytest.mark.skipif(
    not os.environ.get("LOCKSTEP_CUDA_ROOT"), reason="no CUDA toolkit"
)


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    """The three programs, with the worker that is linked against the doubles."""
    folder = tmp_path_factory.mktemp("doubled")
    for program in (PROGRAMS / "lockstep", PROGRAMS / "lockstep-coordinator", DOUBLED_WORKER):
        shutil.copy(program, folder)
    return folder


@pytest.fixture
def train(tmp_path, doubled, monkeypatch):
    def start(*settings, case="gpt2", expect=0, **scene):
        for name, value in scene.items():
            monkeypatch.setenv(f"DOUBLE_{name.upper()}", str(value))
        run = Run(tmp_path / "run", REFERENCE / case / "job.json", doubled)
        return run.train("device=cuda", *settings, expect=expect)

    return start


@needs_toolkit
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("layout", ["parallel={}", BOTH])
def test_the_reference_case_matches(train, precision, layout):
    run = train(f"precision={precision}", layout, "loss_scale.initial=1024", "batch.micro=2")
    assert "ready on cuda (a test double, sm_90)\n" in run.result.stderr
    assert_matches_case(run, REFERENCE / "gpt2", precision)


@needs_toolkit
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
    assert "staged" not in run.result.stderr
    assert not run.events("audit_failed")
    assert_matches_case(run, REFERENCE / "gpt2", "fp16")


@needs_toolkit
@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("fp32", "{}"),
        ("fp16", "{tensor: 4}"),
        ("bf16", "{tensor: 2, pipeline: 2, data: 2, zero: 1}"),
    ],
)
def test_llama_matches(train, precision, layout):
    settings = [
        f"precision={precision}",
        f"parallel={layout}",
        "loss_scale.initial=1024",
        "batch.micro=2",
        "data.validation=../words.txt",
        "validation.batches=1",
    ]
    run = train(*settings, case="llama", gpus=8)
    assert_matches_case(run, REFERENCE / "llama", precision)
    assert run.history()[-1]["validation_loss"] < run.history()[0]["loss"]


@needs_toolkit
def test_an_automatic_micro_batch_shrinks_to_fit(train):
    run = train("batch={global: 64, micro: auto}", "steps=1", memory=(2**30 + 40 * 2**20) * 10 // 9)
    assert re.search(r"batch.micro lowered to (8|16|32) to fit", run.result.stderr)


@needs_toolkit
def test_ranks_that_share_a_gpu_stage_through_the_host_and_say_so(train):
    settings = ["precision=fp16", "gradient_dtype=model", "parallel={tensor: 3, data: 2}"]
    run = train(*settings, case="odd", gpus=1)
    assert "staged through the host" in run.result.stderr
    assert_matches_case(run, REFERENCE / "odd", "fp16")


@needs_toolkit
def test_a_steady_step_allocates_nothing_waits_twice_and_reduces_during_backward(train, tmp_path):
    train(BOTH, "steps=4", "precision=bf16", "batch.micro=2", trace=tmp_path)
    for gpu in range(4):
        # Each step begins with the upload of its tokens. Streams are 1 to compute and 2 to reduce.
        *_, second, third, _ = (tmp_path / f"gpu-{gpu}.trace").read_text().split("upload 1\n")
        assert second == third
        calls = third.splitlines()
        assert not {"allocate 0", "plan 0"} & set(calls)
        assert [call for call in calls if call.startswith("wait")] == ["wait 1"] * 2
        reductions = [index for index, call in enumerate(calls) if call == "all-reduce 2"]
        assert len(reductions) == 6  # The head, four blocks and the embedding.
        for earlier, later in itertools.pairwise(reductions[:5]):
            assert "matmul 1" in calls[earlier:later]


@needs_toolkit
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("silent", r"no progress in 3s|did not finish its work in time"),
        ("nccl", r"worker rank 1 .*NCCL: remote process exited"),
        ("sticky", r"worker rank 1 .*CUDA error 700"),
    ],
)
def test_a_fault_ends_the_run_and_every_communicator(train, tmp_path, fault, message):
    limit = "faults.step_timeout=" + ("3s" if fault == "silent" else "1h")
    run = train(
        BOTH, limit, "faults.max_restarts=0", fault=fault, fault_after=100, trace=tmp_path, expect=1
    )
    assert re.search(message, run.result.stderr), run.result.stderr
    assert "violation" not in run.result.stderr
    assert (tmp_path / "gpu-1.trace").read_text().count("abort") == 2


@needs_toolkit
def test_survivors_of_a_gpu_fault_regroup_and_the_run_still_matches(train):
    """Each new worker on that GPU fails again, a few steps further on."""
    run = train(BOTH, "checkpoint.every_steps=1", fault="sticky", fault_after=1500)
    assert {cause for cause, _ in run.recoveries()} == {"worker_failed"}
    assert len(run.events("join")) == 4 + len(run.events("loss"))
    assert "violation" not in run.result.stderr
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


@needs_toolkit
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


@needs_toolkit
def test_only_the_worker_links_cuda_and_it_links_the_real_libraries():
    def libraries(program):
        return re.findall(
            r"libcublasLt|libnccl", subprocess.check_output(["ldd", PROGRAMS / program], text=True)
        )

    assert set(libraries("lockstep-worker")) == {"libcublasLt", "libnccl"}
    assert libraries("lockstep-coordinator") == libraries("lockstep") == []
    assert b"a test double" not in (PROGRAMS / "lockstep-worker").read_bytes()
