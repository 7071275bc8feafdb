"""What each kind of failure costs."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.harness import PROGRAMS, Run, children_of, free_address, lockstep, wait_until

JOB = ["steps=1000000", "parallel.data=2", "precision=fp16", "loss_scale.growth_interval=7"]
JOB += ["optimizer.schedule=constant", "faults.heartbeat_timeout=1s", "checkpoint.every_steps=0"]


def wait_for_progress(run):
    run.wait_for_step(len(run.history()) + 5)


def assert_ends_as_if_undisturbed(run, tmp_path, *settings):
    job = [*JOB, *settings, f"steps={len(run.history()) + 3}"]
    assert run.train(*job).bits() == Run(tmp_path / "calm").train(*job).bits()


@pytest.mark.parametrize(
    ("victims", "number", "cause"),
    [
        ([0], signal.SIGKILL, "coordinator_restart"),
        ([0], signal.SIGTERM, "coordinator_restart"),
        ([1], signal.SIGTERM, "drain"),
        ([1, 2], signal.SIGTERM, "drain"),
        ([0, 1, 2], signal.SIGTERM, "drain"),
    ],
)
def test_a_killed_coordinator_and_any_sigterm_redo_no_step(run, spawn, victims, number, cause):
    train = spawn("lockstep", *run.arguments(*JOB))
    run.wait_for_step(10)
    before = list(children_of(train))
    for victim in victims:
        os.kill(before[victim], number)
    assert wait_until(run.recoveries) == [(cause, 0)]
    wait_for_progress(run)
    assert set(before) - set(children_of(train)) == {before[victim] for victim in victims}
    metrics = run.metrics()
    assert (metrics[f'recoveries_total{{cause="{cause}"}}'], metrics["steps_redone_total"]) == (
        1,
        0,
    )
    skipped = metrics['steps_skipped_total{reason="gradient_overflow"}']
    assert metrics["steps_applied_total"] + skipped == metrics["step"]


def test_a_restart_under_train_keeps_the_job_whatever_its_file_says_now(tmp_path, case, spawn):
    run = Run(tmp_path / "run", case / "job.json")
    train = spawn("lockstep", *run.arguments(*JOB))
    run.wait_for_step(5)
    run.job.write_text("the next experiment")
    os.kill(next(iter(children_of(train))), signal.SIGKILL)
    assert wait_until(run.recoveries) == [("coordinator_restart", 0)]


@pytest.mark.parametrize(("zero", "source"), [(0, "peer"), (1, "initial")])
def test_a_standby_takes_a_killed_workers_rank_and_the_survivor_stays(
    run, spawn, tmp_path, zero, source
):
    layout = f"parallel.zero={zero}"
    train = spawn("lockstep", *run.arguments(*JOB, layout), "--standbys", "1")
    run.wait_for_step(10)
    wait_until(lambda: len(run.events("join")) == 3)
    status = json.loads(lockstep("status", "--json", "--run-dir", run.folder).stdout)
    victim, survivor = (rank["pid"] for rank in status["ranks"])
    (standby,) = {event["worker"]["pid"] for event in run.events("join")} - {victim, survivor}
    os.kill(victim, signal.SIGKILL)
    (recovery,) = wait_until(lambda: run.events("recovery"))
    wait_for_progress(run)
    (loss,) = run.events("loss")
    assert (loss["worker"]["pid"], loss["cause"], recovery["cause"]) == (
        victim,
        *["worker_lost"] * 2,
    )
    updates = sum(row["applied"] for row in run.history()[: recovery["step"]])
    assert recovery["source"] == source
    assert recovery["steps_redone"] == run.metrics()["steps_redone_total"]
    assert recovery["steps_redone"] == (0 if source == "peer" else updates)
    assert {survivor, standby} < set(children_of(train))
    train.terminate()
    assert train.wait(30) == 1
    assert_ends_as_if_undisturbed(run, tmp_path, layout)


def test_a_thawed_zombie_and_a_second_coordinator_are_refused(run, spawn, tmp_path):
    address = free_address()
    coordinator = spawn("lockstep-coordinator", *run.coordinator_arguments(address, *JOB))
    zombie, _ = (spawn("lockstep-worker", "--coordinator", address) for _ in range(2))
    run.wait_for_step(10)
    zombie.send_signal(signal.SIGSTOP)
    spawn("lockstep-worker", "--coordinator", address)
    assert wait_until(run.recoveries)[0][0] == "worker_hung"
    zombie.send_signal(signal.SIGCONT)
    assert "fenced" in zombie.communicate(timeout=30)[1]
    assert zombie.returncode == 1

    second = spawn("lockstep-coordinator", *run.coordinator_arguments("127.0.0.1:0", *JOB))
    assert "another coordinator is using this run folder" in second.communicate(timeout=30)[1]
    assert second.returncode == 2
    assert run.endpoints()["pid"] == coordinator.pid
    wait_for_progress(run)
    assert len(run.recoveries()) == 1
    coordinator.terminate()
    assert coordinator.wait(30) == 1
    assert_ends_as_if_undisturbed(run, tmp_path)


def test_both_daemons_drain_as_pid_1(run):
    as_init = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*as_init, "true"], check=False).returncode:
        pytest.skip("this host allows no PID namespace")
    address = free_address()
    commands = [["lockstep-coordinator", *run.coordinator_arguments(address, *JOB)]]
    commands += [["lockstep-worker", "--coordinator", address]] * 2
    parents = [subprocess.Popen([*as_init, PROGRAMS / name, *flags]) for name, *flags in commands]
    try:
        run.wait_for_step(5)
        assert {event["worker"]["pid"] for event in run.events("join")} == {1}
        for parent in parents:
            os.kill(*children_of(parent), signal.SIGTERM)
        assert [parent.wait(30) for parent in parents] == [1, 1, 1]
    finally:
        for parent in parents:
            parent.kill()
    assert [event["step"] for event in run.events("checkpoint")] == [len(run.history())]
