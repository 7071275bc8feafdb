"""status and the metrics say where the run's time went."""

import time

import pytest

from tests.faults.aimed import AimedCluster

USES = ["training", "redoing", "waiting", "loading", "saving", "paused"]


def seconds(cluster):
    return cluster.ask("status")["time_seconds"]


def counted(cluster, use):
    return cluster.run.metrics()[f'time_seconds_total{{use="{use}"}}']


def growing(cluster):
    """The uses that gain time just now."""
    before = seconds(cluster)
    after = cluster.wait_for(lambda: (now := seconds(cluster)) != before and now)
    return [use for use in USES if after[use] != before[use]]


def test_each_second_goes_to_what_the_run_is_doing(tmp_path):
    """The layout has no copies, so a death costs a load and a replay."""
    begun = time.monotonic()
    with AimedCluster(tmp_path, {"data": 2, "zero": 1}, "precision=fp32") as cluster:
        assert growing(cluster) == ["waiting"]
        survivor, victim = cluster.begin()
        assert growing(cluster) == ["training"]
        assert [seconds(cluster)[use] for use in ("redoing", "saving", "paused")] == [0, 0, 0]

        cluster.kill_while_computing(victim)
        cluster.await_loss(victim)
        assert growing(cluster) == ["waiting"]
        status = cluster.ask("status")
        spent = status["time_seconds"]
        assert sorted(spent) == sorted(USES)
        share = spent["training"] / sum(spent.values())
        assert status["training_share"] == pytest.approx(share, abs=0.01)

        survivor.arm("vote", nth=3)
        cluster.join()
        cluster.wait_for(survivor.is_held)
        replaying = seconds(cluster)
        gained = [use for use in USES if replaying[use] > spent[use]]
        assert gained == ["redoing", "waiting", "loading"]
        survivor.release()
        cluster.await_recovery()

        cluster.ask("pause")
        assert growing(cluster) == ["paused"]
        spent = seconds(cluster)
        assert all(spent.values())
        assert sum(spent.values()) <= time.monotonic() - begun
        # The metrics follow the status by up to a quarter of a second.
        cluster.wait_for(lambda: counted(cluster, "paused") >= spent["paused"])
        for use in USES[:-1]:
            assert counted(cluster, use) == pytest.approx(spent[use], abs=0.01)

        cluster.restart_coordinator()
        cluster.wait_for(lambda: len(cluster.run.events("recovery")) == 2)
        kept = seconds(cluster)
        for use in ("training", "redoing", "loading"):
            assert kept[use] == pytest.approx(spent[use], abs=0.01)
