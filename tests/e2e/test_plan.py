"""lockstep plan, against the ZeRO paper and against what workers really use."""

import json
import shutil

import pytest

from tests.harness import REFERENCE, Run, children_of, lockstep, peak_bytes, set_flags, wait_until

# 7.5B parameters, as in figure 1 of the ZeRO paper.
LARGE = {"model_type": "gpt2", "n_layer": 36, "n_embd": 4096, "n_head": 32, "vocab_size": 60000}


MEDIUM = {
    "model_type": "gpt2",
    "n_layer": 8,
    "n_embd": 1024,
    "n_head": 16,
    "vocab_size": 256,
    "n_positions": 32,
}


def model(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return f"model.from={tmp_path}"


def plan(settings, *flags, expect=0):
    done = lockstep(
        "plan", REFERENCE / "gpt2/job.json", "--json", *set_flags(settings), *flags, expect=expect
    )
    return done.stderr if expect else json.loads(done.stdout)


@pytest.mark.parametrize(("zero", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.88)])
def test_the_zero_papers_figures(tmp_path, zero, gigabytes):
    job = [
        model(tmp_path, LARGE),
        "precision=fp16",
        "gradient_dtype=model",
        "batch.global=64",
        "data.train=none-yet",
    ]
    found = plan([*job, f"parallel={{data: 64, zero: {zero}}}"])
    assert (found["parameters"], found["model_state_bytes"]) == pytest.approx(
        (7.5e9, gigabytes * 1e9), rel=0.01
    )


def test_layouts_fit_and_come_with_the_least_communication_first(tmp_path):
    job = [
        model(tmp_path, LARGE),
        "precision=bf16",
        "batch={global: 64, micro: auto}",
        "data.sequence_length=1024",
    ]
    layouts = plan(job, "--devices=8", "--memory=24GB")
    sent = [layout["communication_bytes"] for layout in layouts]
    assert sent == sorted(sent)
    assert {layout["zero"] for layout in layouts if layout["data"] == 8} == {3}
    for layout in layouts:
        parallel = {key: layout[key] for key in ("tensor", "pipeline", "data", "zero", "recompute")}
        alone = plan([*job, f"parallel={json.dumps(parallel)}"], "--memory=24gb")
        assert (alone["micro"], alone["total_bytes"] - alone["host_bytes"]) == (
            layout["micro"],
            layout["memory_bytes"],
        )
        assert layout["memory_bytes"] <= 24e9
    table = lockstep(
        "plan", REFERENCE / "gpt2/job.json", *set_flags(job), "--devices=8", "--memory=24GB"
    ).stdout
    assert [row.split()[0] for row in table.splitlines()[1:]] == [
        str(one["tensor"]) for one in layouts
    ]
    assert "The smallest needs" in plan(job, "--devices=2", "--memory=1GiB", expect=2)
    assert "with its unit" in plan(job, "--memory=80", expect=2)


def test_recompute_saves_activations_and_the_fullest_rank_may_be_any(tmp_path):
    job = [model(tmp_path, LARGE), "data.sequence_length=1024"]
    assert (
        plan([*job, "parallel.recompute=true"])["activation_bytes"]
        < plan(job)["activation_bytes"] / 5
    )
    # Replicas take turns to write the units, and the second gets two blocks.
    job = [model(tmp_path, MEDIUM | {"n_layer": 5}), "parallel.data=4", "checkpoint.copy=true"]
    assert plan(job)["rank"] == 1
    assert "is rank 1" in lockstep("plan", REFERENCE / "gpt2/job.json", *set_flags(job)).stdout


def test_a_zero_3_rank_loads_only_its_shards(run, tmp_path, spawn):
    job = [model(tmp_path, MEDIUM), "device=cpu", "precision=bf16", "parallel={data: 4, zero: 3}"]
    spawn("lockstep-coordinator", *run.coordinator_arguments("127.0.0.1:0", *job))
    address = run.endpoints()["listen"]
    lockstep("pause", "--coordinator", address)
    workers = [spawn("lockstep-worker", "--coordinator", address) for _ in range(5)]
    wait_until(lambda: run.events("start") and len(run.events("join")) == 5)
    idle, *peaks = sorted(peak_bytes(worker.pid) for worker in workers)
    planned = plan(job)
    assert max(peaks) - idle < 1.1 * (planned["model_state_bytes"] - planned["gradient_bytes"])


@pytest.mark.parametrize(
    ("zero", "copy"), [(0, False), (1, False), (2, False), (3, False), (1, True)]
)
def test_workers_use_what_the_plan_says(tmp_path, spawn, zero, copy):
    """A model of 101M parameters on 4 ranks. The idle worker is a standby."""
    job = [
        model(tmp_path, MEDIUM),
        "device=cpu",
        "precision=bf16",
        "batch.global=4",
        "steps=99",
        "inject=[]",
    ]
    job += [
        "faults.heartbeat_timeout=1m",
        "audit.every_steps=0",
        f"checkpoint.copy={copy}",
        f"parallel={{data: 4, zero: {zero}}}",
    ]
    run = Run(tmp_path / "run")
    train = spawn("lockstep", *run.arguments(*job), "--standbys=1")
    run.wait_for_step(1)
    lockstep("pause", "--run-dir", run.folder)
    idle, *peaks = sorted(
        peak_bytes(pid) for pid, name in children_of(train).items() if name.endswith("worker")
    )
    planned = plan(job)
    used = [peak - idle for peak in peaks]
    print(
        f"\nzero {zero}, copy {copy}: planned {planned['total_bytes'] >> 20} MiB,"
        f" used {[size >> 20 for size in used]}, idle {idle >> 20}"
    )
    assert used == pytest.approx([planned["total_bytes"]] * 4, rel=0.1)
    train.kill()
    shutil.rmtree(run.folder)
