"""GPUs, peers and hosts that fail under NCCL, on the doubles."""

import os
import re
import subprocess
import sys

import pytest

from tests.harness import REFERENCE, Run, assert_matches_case, free_address

BOTH = "parallel={tensor: 2, data: 2}"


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
    trace = (tmp_path / "gpu-1.trace").read_text()
    # The double traces each communicator's algorithm when it is created.
    assert trace.count("abort") == trace.count("ring-only") > 0


def test_survivors_of_a_gpu_fault_regroup_and_the_run_still_matches(train):
    """Each new worker on that GPU fails again, a few steps further on."""
    run = train(BOTH, "checkpoint.every_steps=1", fault="sticky", fault_after=1500)
    assert {cause for cause, _ in run.recoveries()} == {"worker_failed"}
    assert len(run.events("join")) == 4 + len(run.events("loss"))
    assert "violation" not in run.result.stderr
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_survivor_keeps_its_device_memory_and_its_bits(train, tmp_path, precision):
    """In bf16 it also keeps the fused attention that passed its probe."""
    settings = ["parallel.data=2", f"precision={precision}", "checkpoint.every_steps=2", "steps=6"]
    runs, allocations = [], []
    fault = {"fault": "sticky", "fault_after": 1500, "fault_once": tmp_path / "once"}
    for name, scene in (("undisturbed", {}), ("struck", fault)):
        traces = tmp_path / f"{name}-traces"
        traces.mkdir()
        runs.append(train(*settings, name=name, trace=traces, **scene))
        allocations.append((traces / "gpu-0.trace").read_text().count("allocate-device-memory"))
    assert [cause for cause, _ in runs[1].recoveries()] == ["worker_failed"]
    assert allocations[1] == allocations[0] > 0
    assert runs[1].bits() == runs[0].bits()


def test_a_peer_that_dies_while_nccl_connects_holds_no_survivor_up(train, tmp_path):
    """Nothing but the end of the generation could end their wait within the test's own limit."""
    run = train(
        BOTH, "steps=2", "faults.step_timeout=1h", fault="death", fault_once=tmp_path / "once"
    )
    [loss] = run.events("loss")
    assert (loss["rank"], loss["cause"]) == (1, "worker_lost")
    assert len(run.events("join")) == 5
    assert "violation" not in run.result.stderr


@pytest.mark.parametrize("layout", ["{tensor: 2, data: 2}", "{pipeline: 3}", "{data: 4, zero: 3}"])
def test_the_rank_whose_gpu_hangs_is_the_one_named(train, layout):
    limits = "faults={step_timeout: 4s, max_restarts: 0}"
    run = train(f"parallel={layout}", limits, fault="hang", fault_after=100, expect=1)
    assert re.search(r"worker rank 1 \(.*\) is furthest behind", run.events("loss")[0]["message"])
    assert "violation" not in run.result.stderr


def test_the_rank_whose_gpu_hangs_in_its_probe_is_the_one_named(train):
    limits = "faults={step_timeout: 4s, max_restarts: 0}"
    run = train("parallel.data=2", "precision=bf16", limits, fault="hang", fault_after=3, expect=1)
    assert re.search(r"worker rank 1 .* last seen loading", run.events("loss")[0]["message"])


def test_a_system_error_is_the_hosts_and_is_tried_only_once_more(train):
    run = train("parallel.data=2", "faults.heartbeat_timeout=2s", fault="system", expect=2)
    assert [loss["cause"] for loss in run.events("loss")] == ["worker_failed"] * 2
    assert re.search(r"rank 1 .*system error.*NCCL_SOCKET_IFNAME.*/dev/shm", run.result.stderr)


def test_a_system_error_on_one_worker_costs_only_that_worker(train, tmp_path):
    settings = ["parallel.data=2", "faults.heartbeat_timeout=2s", "steps=2"]
    run = train(*settings, fault="system", fault_once=tmp_path / "once")
    assert [(loss["rank"], loss["cause"]) for loss in run.events("loss")] == [(1, "worker_failed")]


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ({"DOUBLE_GPUS": "0"}, "GPU"),
        ({"DOUBLE_DRIVER_ERROR": "803"}, "803"),
        ({"DOUBLE_TAKEN": str(2**32 - 1000)}, "memory"),
    ],
    ids=["no GPU", "a driver that does not match", "memory held by another process"],
)
def test_a_host_with_a_bad_gpu_costs_only_its_worker(
    start, network, endless, doubled, scene, message
):
    # A worker without a rank is recorded as gone when it redials a coordinator that is slow.
    patient = "faults.heartbeat_timeout=20s"
    cluster = start("device=cuda", "steps=3", patient, network=network, hosts=[])
    cluster.add_worker(network.add("bad"), scene, programs=doubled)
    cluster.add_worker(network.add("a"), programs=doubled)
    endless.endpoints()  # Until then there may be no record to read.
    [loss, *_] = cluster.wait_for(lambda: endless.events("loss"))
    cluster.add_worker(network.add("b"), programs=doubled)
    cluster.wait_for_exit(0)
    assert message in loss["message"]
    assert set(cluster.lost_hosts()) == {"bad"}
    assert len(endless.history()) == 3


@pytest.mark.parametrize(
    ("deterministic", "algorithms"), [("true", "ring-only"), ("false", "any-algorithm")]
)
def test_deterministic_decides_whether_nccl_may_choose(train, tmp_path, deterministic, algorithms):
    train("parallel.data=2", f"deterministic={deterministic}", "steps=1", trace=tmp_path)
    assert f"{algorithms} 0" in (tmp_path / "gpu-0.trace").read_text().splitlines()


def test_containers_that_each_see_every_gpu_take_one_each(tmp_path, doubled, spawn):
    """Each has a host name of its own, so each is the first worker of its host."""
    contain = ["unshare", "--user", "--map-root-user", "--uts"]
    if subprocess.run([*contain, "true"], check=False).returncode != 0:
        pytest.skip("no user namespaces")
    run, address = Run(tmp_path / "run"), free_address()
    settings = ["device=cuda", "parallel.data=2", "steps=1"]
    coordinator = spawn("lockstep-coordinator", *run.coordinator_arguments(address, *settings))
    rename = "import os, socket, sys; socket.sethostname(sys.argv[1]); "
    rename += "os.execv(sys.argv[2], sys.argv[2:])"
    for host in ("pod-a", "pod-b"):
        worker = [doubled / "lockstep-worker", "--coordinator", address]
        spawn(
            "/usr/bin/env",
            *contain,
            sys.executable,
            "-c",
            rename,
            host,
            *worker,
            env=os.environ | {"DOUBLE_TRACE": str(tmp_path)},
        )
    assert coordinator.wait(60) == 0
    assert {join["worker"]["host"] for join in run.events("join")} == {"pod-a", "pod-b"}
    assert "staged" not in run.events("start")[0]["message"]
    assert {trace.name for trace in tmp_path.glob("*.trace")} == {"gpu-0.trace", "gpu-1.trace"}
