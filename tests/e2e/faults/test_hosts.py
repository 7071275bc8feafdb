"""One host loses its data or its storage, or never had them."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

from tests.faults.disk import emptied
from tests.faults.job import assert_undisturbed
from tests.faults.storm import Storm
from tests.harness import lockstep, wait_until


def test_data_that_one_host_lacks_for_a_moment_costs_nothing(start, network, endless, tmp_path):
    a, b = network.add("a"), network.add("b")
    cluster = start("faults.heartbeat_timeout=10s", network=network, hosts=[a, b])
    cluster.advance(30)
    with b.without(tmp_path / "data"):
        stood_at = cluster.step()
        time.sleep(0.5)
        assert cluster.step() <= stood_at + 5
    cluster.advance(30)
    cluster.stop()
    assert cluster.lost_hosts() == []
    assert_undisturbed(endless)


def test_a_host_that_loses_its_data_for_good_is_replaced(start, network, endless, tmp_path):
    a, b, c = (network.add(name) for name in "abc")
    cluster = start(network=network, hosts=[a, b])
    cluster.advance(30)
    with b.without(tmp_path / "data"):
        cluster.wait_for(lambda: cluster.workers[1].exits)
        assert str(tmp_path / "data") in cluster.ask("status")["detail"]
        cluster.add_worker(c)
        cluster.advance(30)
        cluster.stop()
    assert set(cluster.lost_hosts()) == {"b"}
    assert set(cluster.workers[1].exits) == {1}
    assert_undisturbed(endless)


def test_storage_that_a_host_does_not_share_is_found_before_step_1(
    start, network, endless, tmp_path
):
    a, b = network.add("a"), network.add("b")
    with b.without(tmp_path / "shared"):
        cluster = start(
            "faults={heartbeat_timeout: 1s, max_restarts: 1}", network=network, hosts=[a, b]
        )
        last_line = cluster.wait_for_exit(2)
    assert f"on b) cannot run the job: {tmp_path}/shared: is not the storage" in last_line
    assert endless.history() == []


def test_a_host_whose_writes_stay_local_is_found_before_step_1(start, network, endless, tmp_path):
    a, b = network.add("a"), network.add("b")
    cluster = start("faults.heartbeat_timeout=1s", network=network, hosts=[a])
    wait_until(lambda: list((tmp_path / "shared").glob(".mark-*")))
    b.keep_writes_local(tmp_path / "shared", tmp_path / "layers")
    worker = cluster.add_worker(b)
    cluster.wait_for(lambda: worker.exits)
    assert "what that host writes there does not reach the coordinator" in worker.said()
    assert endless.history() == []


def test_a_host_with_all_ranks_is_left_when_its_disk_turns_read_only(
    start, network, endless, tmp_path
):
    a, b = network.add("a"), network.add("b")
    cluster = start(network=network, hosts=[a, a])
    cluster.advance(30)
    cluster.add_worker(b)
    cluster.add_worker(b)
    a.make_read_only(tmp_path / "shared")
    cluster.wait_for(endless.recoveries)
    cluster.stop()
    assert set(cluster.lost_hosts()) == {"a"}
    assert_undisturbed(endless)


def test_a_host_with_a_stale_view_gets_no_checkpoint_called_damaged(
    start, network, endless, tmp_path
):
    a, b, stale = (network.add(name) for name in ("a", "b", "stale"))
    cluster = start("checkpoint.every_steps=0", network=network, hosts=[a, b])
    cluster.advance(10)
    cluster.add_worker(stale)
    cluster.wait_for(lambda: cluster.ask("status")["workers_connected"] == 3)
    cluster.ask("checkpoint")
    [checkpoint] = (tmp_path / "shared").glob("step-*")
    with stale.without(checkpoint):
        cluster.advance(200)
        cluster.workers[1].kill()
        cluster.wait_for(endless.recoveries)
        cluster.stop()
    assert "which the coordinator finds whole" in cluster.workers[2].said()
    assert_undisturbed(endless)


def test_a_run_that_is_done_says_so_on_read_only_storage(start, network, endless, tmp_path):
    endless.train("steps=2")
    network.hub.make_read_only(tmp_path / "shared")
    start("steps=2", network=network, hosts=[]).wait_for_exit(0)


def test_a_host_whose_mount_falls_away_costs_no_checkpoint(start, network, endless, tmp_path):
    a, b, c = (network.add(name) for name in "abc")
    cluster = start(network=network, hosts=[a, b])
    cluster.wait_for(lambda: cluster.step() > 50)
    with b.without(tmp_path / "shared"):
        cluster.wait_for(lambda: cluster.workers[1].exits)
        lockstep("export", endless.folder, tmp_path / "meanwhile")
        cluster.add_worker(c)
        cluster.advance(50)
        cluster.stop()
    assert (
        "rank 1: " + str(tmp_path / "shared") in endless.events("checkpoint_failed")[0]["message"]
    )
    assert set(cluster.lost_hosts()) == {"b"}
    assert_undisturbed(endless)


def test_a_mount_that_every_host_loses_gets_no_checkpoint_and_costs_no_step(
    start, network, endless, tmp_path
):
    a, b = network.add("a"), network.add("b")
    shared = tmp_path / "shared"
    cluster = start(network=network, hosts=[a, b])
    cluster.wait_for(lambda: cluster.step() > 50)
    with network.hub.without(shared), a.without(shared), b.without(shared):
        cluster.wait_for(lambda: f"{shared}: holds nothing" in cluster.coordinator.said())
        committed = len(endless.events("checkpoint"))
        cluster.coordinator.kill()
        cluster.wait_for(endless.recoveries)
        failed = len(endless.events("checkpoint_failed"))
        cluster.wait_for(lambda: len(endless.events("checkpoint_failed")) > failed + 4)
        assert len(endless.events("checkpoint")) == committed
    cluster.wait_for(lambda: len(endless.events("checkpoint")) > committed)
    cluster.stop()
    assert cluster.lost_hosts() == []
    assert_undisturbed(endless)


def test_train_waits_for_a_lost_mount_that_a_new_worker_needs(endless, spawn, tmp_path):
    train = spawn("lockstep", *endless.arguments("faults={heartbeat_timeout: 1s, max_restarts: 1}"))
    endless.wait_for_step(50)
    with emptied(tmp_path / "shared"):
        os.kill(endless.events("join")[0]["worker"]["pid"], signal.SIGKILL)
        wait_until(lambda: len(endless.events("loss")) > 5 or train.poll() is not None)
    assert train.poll() is None
    wait_until(endless.recoveries)


def test_a_run_without_a_checkpoint_does_not_resume_under_a_lost_mount(start, endless, tmp_path):
    cluster = start("checkpoint.every_steps=0")
    cluster.advance(10)
    cluster.close()
    steps = f"steps={len(endless.history()) + 2}"
    with emptied(tmp_path / "shared"):
        refused = endless.train(steps, expect=2).result.stderr
        Path(re.search(r"create an empty file (\S+)", refused)[1]).touch()
        endless.train(steps)


def test_a_stale_record_is_refused_however_late_the_mount_comes(start, endless, tmp_path):
    cluster = start()
    cluster.advance(30)
    cluster.close()
    copy = shutil.copytree(endless.folder, tmp_path / "copy")
    endless.train(f"steps={len(endless.history()) + 30}")
    endless.folder = copy
    with emptied(tmp_path / "shared"):
        cluster = start("faults.heartbeat_timeout=1s", hosts=[])
        time.sleep(4)  # Longer than the deadline of a storage call.
    assert "is older than the checkpoint" in cluster.wait_for_exit(2)


def test_ctrl_c_in_a_pause_tries_its_checkpoint_until_the_step_timeout(start, endless, tmp_path):
    cluster = start("faults={heartbeat_timeout: 1s, step_timeout: 4s}")
    cluster.advance(10)
    with emptied(tmp_path / "shared"):
        cluster.advance(30)
        cluster.ask("pause", "--wait=0s")
        cluster.coordinator.process.send_signal(signal.SIGINT)
        assert "gave up after 4s" in cluster.wait_for_exit(1)


def test_a_mark_that_is_deleted_is_put_back(start, endless, tmp_path):
    cluster = start("checkpoint.every_steps=0")
    cluster.advance(10)
    [mark] = (tmp_path / "shared").glob(".mark-*")
    mark.unlink()
    cluster.workers[0].kill()
    cluster.wait_for(endless.recoveries)
    assert cluster.workers[1].exits == []


def test_a_checkpoint_that_one_host_cannot_see_is_not_called_damaged(
    start, network, endless, tmp_path
):
    a, b = network.add("a"), network.add("b")
    cluster = start("checkpoint.every_steps=0", network=network, hosts=[a, b])
    cluster.advance(10)
    cluster.ask("checkpoint")
    # The survivor on b takes no new checkup, so it meets the empty folder as it loads.
    with b.without(tmp_path / "shared"):
        cluster.workers[0].kill()
        cluster.wait_for(lambda: cluster.workers[1].exits)
    cluster.advance(10)
    cluster.stop()
    assert_undisturbed(endless)


def test_data_that_every_host_lacks_is_the_jobs_fault(start, tmp_path):
    cluster = start("faults.heartbeat_timeout=1s")
    cluster.advance(10)
    (tmp_path / "data/2.txt").unlink()
    assert f"{tmp_path}/data/2.txt: cannot be read" in cluster.wait_for_exit(2)


def test_a_short_storm_changes_no_bit(start, network, endless, tmp_path):
    """`./dev chaos` makes a long one."""
    Storm(start, network, tmp_path, seed=1).rage(12)
    assert_undisturbed(endless)
