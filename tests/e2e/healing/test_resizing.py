"""A run goes on with fewer replicas and grows back, and trains on every sample once."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.faults.aimed import AimedCluster
from tests.faults.healing import (
    LAYOUTS,
    RESIZABLE,
    assert_healed,
    assert_rows_stand,
    assert_within_rounding,
    await_replicas,
    shrink_and_grow_back,
    sizes_of,
    without,
)
from tests.harness import lockstep
from tests.token_files import llmc, mask

FOUR_OR_THREE = {"data": 4, "min_data": 3}


def samples_of(run, step):
    answer = lockstep("explain", str(step), "--run-dir", run.folder, "--json")
    return json.loads(answer.stdout)["samples"]


@pytest.mark.parametrize(
    ("layout", "shares"),
    [
        (FOUR_OR_THREE, [2, 3, 3]),
        (LAYOUTS["zero2"] | {"min_data": 1}, [4, 4]),
        ({"pipeline": 2, "data": 3, "min_data": 2}, [3, 3]),
    ],
    ids=["replicas", "zero-groups", "pipeline"],
)
def test_a_run_shrinks_and_grows_back_with_every_sample(tmp_path, layout, shares):
    """A micro-batch of two does not divide a share of three."""
    with AimedCluster(tmp_path, layout, *RESIZABLE, "batch.micro=2") as cluster:
        cluster.begin()
        step = shrink_and_grow_back(cluster, layout["data"], len(shares))
        calm = assert_within_rounding(cluster)
        ours, theirs = samples_of(cluster.run, step + 1), samples_of(calm, step + 1)
        assert sorted(Counter(sample.pop("data_rank") for sample in ours).values()) == shares
        assert len({sample.pop("data_rank") for sample in theirs}) == layout["data"]
        assert ours == theirs


def test_uneven_shares_count_each_supervised_token_once_in_training_and_validation(tmp_path):
    random, tokens = np.random.default_rng(0), 1000
    (tmp_path / "rows.bin").write_bytes(llmc(random.integers(256, size=tokens), np.uint16))
    (tmp_path / "rows.mask").write_bytes(mask(random.integers(2, size=tokens).tolist()))
    data = [f"data.{key}={tmp_path}/rows.bin" for key in ("train", "validation")]
    settings = [*RESIZABLE, *data, "validation.every_steps=2", "batch.micro=2"]
    with AimedCluster(tmp_path, FOUR_OR_THREE, *settings) as cluster:
        cluster.kill_while_computing(cluster.begin()[0])
        await_replicas(cluster, 3)
        cluster.stop()
        calm = assert_within_rounding(cluster)
        ours, theirs = (
            [row["validation_loss"] for row in run.history()[1:-1:2]] for run in (cluster.run, calm)
        )
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_replay_across_resizes_repeats_every_bit(tmp_path):
    with AimedCluster(tmp_path, FOUR_OR_THREE, *RESIZABLE, "checkpoint.keep=9") as cluster:
        cluster.begin()
        saved = cluster.ask("checkpoint")["last_checkpoint"]["step"]
        shrink_and_grow_back(cluster, full=4, shrunk=3)
        bits = cluster.run.bits()
        for folder in sorted((tmp_path / "shared").glob("step-*"))[1:]:
            shutil.rmtree(folder)
        steps = len(bits[0])
        cluster.run.train(*cluster.settings, "faults.shrink_after=1h", f"steps={steps}")
        assert cluster.run.recoveries()[-1][1] == steps - saved
        assert not cluster.run.events("mismatch")
        assert cluster.run.bits() == bits


@pytest.mark.parametrize("returning", [3, 4])
def test_a_shrunk_run_resumes_after_all_die(tmp_path, returning):
    """Three workers have to replay steps that four computed."""
    with AimedCluster(
        tmp_path, FOUR_OR_THREE, *RESIZABLE, "faults.heartbeat_timeout=3s"
    ) as cluster:
        run = cluster.run
        cluster.begin()
        await_replicas(cluster, 4)
        cluster.kill_while_computing(cluster.holders()[0])
        await_replicas(cluster, 3)
        cluster.kill_all()
        rows = run.history()
        saved = max((event["step"] for event in run.events("checkpoint")), default=0)
        if returning == 4:
            run.train(*cluster.settings, "faults.shrink_after=1h", f"steps={len(rows) + 20}")
        else:
            cluster.restart_coordinator()
            cluster.join(3)
            cluster.advance(1)
            cluster.join()
            await_replicas(cluster, 4)
            cluster.stop()
        assert run.recoveries()[-1][1] == len(rows) - saved
        assert_rows_stand(run, rows)
        assert sizes_of(run.history())[-3:] == [4, 3, 4]
        assert_within_rounding(cluster)


def test_a_successor_within_shrink_after_keeps_the_size_and_the_bits(tmp_path):
    with AimedCluster(tmp_path, {"data": 2, "min_data": 1}, "faults.shrink_after=1h") as cluster:
        holders = cluster.begin()
        step = cluster.kill_while_computing(holders[0])
        cluster.wait_for(lambda: cluster.run.events("checkpoint"))
        cluster.join()
        assert_healed(cluster, step, without(holders, holders[0]))
        cluster.stop()
        assert not cluster.run.events("resize")
        cluster.assert_undisturbed()


def test_a_run_waits_rather_than_go_below_min_data(tmp_path):
    with AimedCluster(tmp_path, {"data": 3, "min_data": 2}, *RESIZABLE) as cluster:
        first, second, _ = cluster.begin()
        cluster.kill_while_computing(first)
        await_replicas(cluster, 2)
        step = cluster.kill_while_computing(second)
        cluster.wait_for(lambda: step in [one["step"] for one in cluster.run.events("checkpoint")])
        assert (cluster.ask("status")["state"], cluster.step()) == ("waiting", step)
        cluster.join()
        cluster.advance(2)
        cluster.stop()
        assert sizes_of(cluster.run.history())[-2:] == [3, 2]
        assert cluster.run.recoveries()[cluster.recoveries_seen :] == [("worker_lost", 0)] * 2
        assert_within_rounding(cluster)
