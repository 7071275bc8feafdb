"""Checkpoints on storage that hangs or fails, beside readers, and of large corpora."""

import json
import os
import signal
import subprocess
import time
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from tests.faults.disk import FaultyDisk
from tests.faults.every_call import Scenario
from tests.faults.job import assert_undisturbed
from tests.harness import PROGRAMS, lockstep, wait_until


@pytest.mark.parametrize("copy", ["true", "false"])
def test_hung_storage_stops_neither_training_nor_a_new_coordinator(start, endless, tmp_path, copy):
    disk = FaultyDisk(tmp_path, tmp_path / "shared")
    settings = ["faults.step_timeout=4s", f"checkpoint.copy={copy}"]
    cluster = start(*settings, hosts=[], variables=disk.variables)
    for _ in range(2):
        cluster.add_worker(variables=disk.variables)
    cluster.advance(50)
    with disk.does("hang"):
        failed = cluster.wait_for(lambda: endless.events("checkpoint_failed"))
        cluster.coordinator.kill()
        cluster.wait_for(endless.recoveries)
        cluster.advance(100)
    cluster.stop()
    assert str(tmp_path / "shared") in failed[0]["message"]
    assert "has not answered" in failed[0]["message"]
    assert endless.recoveries() == [("coordinator_restart", 0)]
    assert_undisturbed(endless)


def test_a_sample_of_single_storage_faults_changes_no_bit(tmp_path):
    """`./dev chaos` strikes every call."""
    scenario = Scenario(tmp_path)
    for fault in scenario.sample(seed=1, of_each_kind=1):
        scenario.suffer(*fault)


def test_export_holds_its_checkpoint_while_the_run_prunes(start, endless, tmp_path):
    cluster = start("checkpoint={every_steps: 2, keep: 1}")
    cluster.advance(10)
    slow = FaultyDisk(tmp_path, "rank-00000.safetensors")
    with slow.does("delay"):
        exported = lockstep("export", endless.folder, tmp_path / "out", env=slow.environment())
    step = int(exported.stdout.split()[2])
    assert endless.events("checkpoint")[-1]["step"] > step + 4
    cluster.stop()
    assert len(list((tmp_path / "shared").glob("step-*"))) == 1
    assert not list((tmp_path / "shared").glob(".hold-*"))


def test_a_manifest_stays_small_and_still_knows_its_data(endless, tmp_path):
    for number in range(3000):
        (tmp_path / f"data/more-{number}.txt").write_text(f"{number}\n")
    endless.train("steps=2")
    (manifest,) = (tmp_path / "shared").glob("*/manifest.json")
    assert manifest.stat().st_size < 8000
    assert json.loads(manifest.read_text())["job"]["train_digest"]["files"] == "3004"
    (endless.folder / "record.sqlite").unlink()
    adopt = [*endless.arguments("steps=4"), "--adopt-checkpoint"]
    (tmp_path / "data/more-7.txt").write_text("8\n")
    assert "not the 3004 that the run began with" in lockstep(*adopt, expect=2).stderr
    (tmp_path / "data/more-7.txt").write_text("7\n")
    lockstep(*adopt)


def test_checkpoints_by_time(start, endless):
    cluster = start("checkpoint={every_steps: 0, every: 300ms}")
    cluster.advance(1)
    cluster.wait_for(lambda: len(endless.events("checkpoint")) >= 3)
    times = [datetime.fromisoformat(event["time"]) for event in endless.events("checkpoint")]
    assert min(later - earlier for earlier, later in pairwise(times)) >= timedelta(seconds=0.299)


def test_ctrl_c_waits_for_a_checkpoint_that_outlasts_the_grace_period(endless, spawn, tmp_path):
    disk = FaultyDisk(tmp_path, "rank-00000.safetensors")
    settings = ["faults={grace_period: 100ms, heartbeat_timeout: 10s}", "checkpoint.every_steps=0"]
    train = spawn("lockstep", *endless.arguments(*settings), env=disk.environment())
    endless.wait_for_step(5)
    with disk.does("hang"):
        os.killpg(train.pid, signal.SIGINT)  # As a terminal does.
        wait_until(disk.struck)
        time.sleep(6)  # After SIGTERM, the launcher would wait five seconds more than the period.
    assert f"with step {len(endless.history())} saved" in train.communicate(timeout=60)[1]


def test_a_checkpoint_that_cannot_be_removed_does_not_stop_the_pruning(start, endless, tmp_path):
    stuck = FaultyDisk(tmp_path, "/step-00000020-")
    cluster = start("checkpoint.keep=20", variables=stuck.variables)
    cluster.advance(1)
    cluster.wait_for(lambda: endless.events("checkpoint"))
    with stuck.does("fail"):
        cluster.advance(600)
        cluster.stop()
    assert "cannot remove an old checkpoint" in cluster.coordinator.said()
    assert len(list((tmp_path / "shared").glob("step-*"))) == 21


def test_an_answer_that_a_full_disk_loses_is_a_failure(endless):
    def into_a_full_disk(*words):
        with open("/dev/full", "w") as full:
            command = [PROGRAMS / "lockstep", *words]
            done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, check=False)
        return done.returncode, b"cannot write the output" in done.stderr

    assert into_a_full_disk(*endless.arguments("steps=2")) == (0, False)
    assert into_a_full_disk("export", endless.folder, endless.folder / "export") == (0, False)
    for question in (
        ["history", endless.folder],
        ["explain", "--run-dir", endless.folder, "1"],
        ["status", "--run-dir", endless.folder],
        ["doctor", "--run-dir", endless.folder],
        ["plan", endless.job],
        ["eval", endless.job, "--set=device=cpu", "--set=data.validation=data/0.txt"],
    ):
        assert into_a_full_disk(*question) == (1, True), question
