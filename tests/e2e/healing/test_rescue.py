"""While a rank is empty, survivors that hold the whole state write it to a checkpoint."""

import json
import signal
import subprocess

import pytest

from tests.faults.aimed import AimedCluster
from tests.faults.healing import LAYOUTS, assert_healed


def saved_steps(cluster):
    return [event["step"] for event in cluster.run.events("checkpoint")]


def assert_resumes_with_nothing_to_redo(cluster, step):
    cluster.run.train(*cluster.settings, f"steps={step + 2}")
    recovery = cluster.run.events("recovery")[-1]
    assert (recovery["source"], recovery["step"], recovery["steps_redone"]) == (
        "checkpoint",
        step,
        0,
    )
    cluster.assert_undisturbed()


def lose_a_rank_and_arm_a_writer(cluster):
    """Returns the last decided step, and a survivor that will be held before it writes."""
    writer, victim = cluster.begin()
    writer.arm("rescue")
    step = cluster.kill_while_computing(victim)
    cluster.await_loss(victim)
    return step, writer


@pytest.mark.parametrize("name", ["tensor", "pipeline", "zero3"])
def test_survivors_save_the_last_decided_step_unasked(tmp_path, name):
    """One part of the state has two holders left, and the other has one."""
    with AimedCluster(tmp_path, LAYOUTS[name]) as cluster:
        step = cluster.kill_while_computing(cluster.begin()[0])
        assert cluster.wait_for(lambda: saved_steps(cluster)) == [step]
        rescued = cluster.run.bits()
        cluster.kill_all()
        assert rescued == cluster.undisturbed().bits()
        assert_resumes_with_nothing_to_redo(cluster, step)


@pytest.mark.parametrize("command", ["checkpoint", "stop"])
def test_a_command_waits_for_the_rescue(tmp_path, spawn, command):
    with AimedCluster(tmp_path, {"data": 2}) as cluster:
        step, writer = lose_a_rank_and_arm_a_writer(cluster)
        flags = ["--run-dir", cluster.run.folder, "--json"]
        asking = spawn("lockstep", command, *flags, stdout=subprocess.PIPE)
        cluster.wait_for(lambda: cluster.run.events("command") and writer.is_held())
        assert cluster.ask("status")["state"] != "stopped"
        assert (asking.poll(), saved_steps(cluster)) == (None, [])
        writer.release()
        answer, errors = asking.communicate(timeout=60)
        assert asking.returncode == 0, errors
        assert json.loads(answer)["last_checkpoint"]["step"] == step
        if command == "stop":
            assert f"step {step} saved" in cluster.wait_for_exit(0)
            assert_resumes_with_nothing_to_redo(cluster, step)
        else:
            # A successor that comes late is still healed from memory.
            cluster.join()
            assert_healed(cluster, step, [writer, None])
            cluster.stop()
            cluster.assert_undisturbed()


def test_a_run_that_gives_up_saves_its_last_step_first(tmp_path):
    with AimedCluster(tmp_path, {"data": 2}, "faults.max_restarts=0") as cluster:
        step = cluster.kill_while_computing(cluster.begin()[0])
        assert "faults.max_restarts" in cluster.wait_for_exit(1)
        assert saved_steps(cluster) == [step]
        assert_resumes_with_nothing_to_redo(cluster, step)


def test_sigterm_saves_after_a_death_that_broke_no_collective(tmp_path):
    """The grace period ends before the dead worker's heartbeat_timeout does."""
    with AimedCluster(tmp_path, {"data": 2}) as cluster:
        survivor, victim = cluster.begin()
        step = cluster.hold_last_vote(victim)
        victim.kill()
        processes = [cluster.coordinator.process, survivor.process]
        for process in processes:
            process.send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in processes] == [1, 1]
        assert saved_steps(cluster) == [step]
        assert_resumes_with_nothing_to_redo(cluster, step)


def test_sigterm_to_all_waits_for_the_rescue(tmp_path):
    with AimedCluster(tmp_path, {"data": 2}) as cluster:
        step, writer = lose_a_rank_and_arm_a_writer(cluster)
        processes = [cluster.coordinator.process, writer.process]
        for process in processes:
            process.send_signal(signal.SIGTERM)
        cluster.wait_for(lambda: writer.is_held() or writer.process.poll() is not None)
        assert saved_steps(cluster) == []
        writer.release()
        assert [process.wait(60) for process in processes] == [1, 1]
        assert saved_steps(cluster) == [step]
        assert_resumes_with_nothing_to_redo(cluster, step)
