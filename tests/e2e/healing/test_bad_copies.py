"""No rank goes on with a state that was spoilt, on its way or in a survivor's memory."""

import json
import signal
import time

from tests.faults.aimed import AimedCluster
from tests.faults.healing import spoil_copies
from tests.harness import REFERENCE, assert_matches_case

FLIP = {"rank": 1, "tensor": "transformer.h.1.mlp.c_fc.weight", "value": "flip"}


def test_a_spoilt_copy_is_sent_again_and_after_two_it_goes_through_storage(tmp_path):
    with AimedCluster(tmp_path, {"data": 2}) as cluster:
        cluster.begin()
        assert spoil_copies(cluster, times=1)["source"] == "peer"
        recovery = spoil_copies(cluster, times=2)
        assert recovery["source"] == "checkpoint"
        assert "No heal from a peer, since " in recovery["message"]
        # The failures of one recovery do not count against the next.
        assert spoil_copies(cluster, times=1)["source"] == "peer"
        cluster.stop()
        cluster.assert_undisturbed()


def test_after_a_failed_audit_no_rank_is_a_source(run):
    """Three of the four copies agree, and still none is trusted."""
    drills = json.dumps([{"step": 5}, FLIP | {"step": 7}])
    run.train(
        "parallel.data=4", "audit.every_steps=4", "checkpoint.every_steps=0", f"inject={drills}"
    )
    [recovery] = run.events("recovery")
    assert (recovery["cause"], recovery["source"]) == ("audit_failed", "initial")
    assert "audit" in recovery["message"].partition("No heal from a peer, since ")[2]
    assert [event["step"] for event in run.events("checkpoint")] == [14]
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


def test_survivors_whose_copies_differ_fail_an_audit_and_heal_nobody(tmp_path):
    drill = f"inject={json.dumps(FLIP | {'step': 2})}"
    with AimedCluster(
        tmp_path, {"data": 3}, "precision=fp32", "audit.every_steps=1000000", drill
    ) as cluster:
        *_, victim = cluster.begin()
        cluster.hold_last_vote(victim)
        cluster.join()
        assert not cluster.run.events("audit_failed")
        victim.kill()
        recovery = cluster.await_recovery()
        assert len(cluster.run.events("audit_failed")) == 1
        assert recovery["source"] == "initial"
        assert "audit" in recovery["message"].partition("No heal from a peer, since ")[2]
        cluster.stop()
        assert cluster.run.bits() == cluster.undisturbed().bits()


def test_a_new_coordinator_waits_for_the_survivor_that_shows_a_copy_to_be_spoilt(tmp_path):
    drill = f"inject={json.dumps(FLIP | {'step': 2})}"
    with AimedCluster(
        tmp_path, {"data": 3}, "precision=fp32", "audit.every_steps=1000000", drill
    ) as cluster:
        sound, _, victim = cluster.begin()
        cluster.join(2)
        cluster.hold(victim, "send", nth=2)
        for daemon in (cluster.coordinator, victim):
            daemon.kill()
            daemon.process.wait()
        sound.process.send_signal(signal.SIGSTOP)
        cluster.restart_coordinator()
        cluster.await_loss(victim)
        time.sleep(1)  # Long enough for a heal or a rescue that did not wait.
        sound.release()
        assert cluster.await_recovery()["source"] == "initial"
        cluster.stop()
        assert cluster.run.bits() == cluster.undisturbed().bits()
