"""Glitches and faulty devices: who is named, who is fenced, and when nobody is."""

import pytest

from tests.guarded import (
    PROTECT,
    ask,
    course,
    diagnoses,
    drill,
    fenced,
    wait_for_state,
    weight_bytes,
)
from tests.harness import lockstep

SHORT = ["steps=66", PROTECT]
NO_SPIKE = "guard.sigma=1e9"


def assert_undisturbed(lab, run, *settings):
    calm = lab.run("calm").train("steps=66", *settings)
    assert (course(run), weight_bytes(run)) == (course(calm), weight_bytes(calm))


@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        (0, []),
        (
            1,
            ["parallel.data=2", "precision=fp16", "gradient_dtype=model", "loss_scale.initial=256"],
        ),
        (2, ["parallel={data: 4, zero: 2}", "batch.micro=1", "precision=bf16"]),
        (3, ["parallel={tensor: 2, pipeline: 2}", "precision=fp16"]),
    ],
    ids=["alone", "two", "zero2", "tensor-pipeline"],
)
def test_a_glitch_is_named_and_changes_no_bit(lab, rank, settings):
    run = lab.run().train(*SHORT, drill("glitch", 60, rank), *settings)
    assert diagnoses(run) == [(60, "glitch", rank)]
    assert run.history()[59]["diagnosis"] == "glitch"
    assert not run.recoveries()
    assert_undisturbed(lab, run, *settings)


def test_a_gross_fault_is_found_before_the_window_is_half_full(lab):
    run = lab.run().train(*SHORT, drill("faulty", 10, rank=1), "parallel.data=3")
    assert diagnoses(run) == [(10, "faulty_device", 1)]
    assert_undisturbed(lab, run, "parallel.data=3")


@pytest.mark.parametrize(
    ("rank", "layout", "source"),
    [
        (2, "{data: 4}", "peer"),
        (0, "{data: 4, zero: 3}", "checkpoint"),
        (3, "{tensor: 2, data: 3}", "peer"),
    ],
)
def test_a_faulty_rank_is_fenced_and_no_bit_changes(lab, rank, layout, source):
    settings = [f"parallel={layout}", "precision=fp16"]
    run = lab.run().train(*SHORT, drill("faulty", 60, rank), *settings)
    assert diagnoses(run) == [(60, "faulty_device", rank)]
    assert [one["rank"] for one in fenced(run)] == [rank]
    assert [one["source"] for one in run.events("recovery")] == [source]
    assert_undisturbed(lab, run, *settings)


def test_a_fault_with_no_spike_is_caught_by_a_sampled_replay_and_its_steps_are_redone(lab):
    faulty = [drill("faulty", 53, 1), NO_SPIKE, "guard.replay_every_steps=10"]
    run = lab.run().train(*SHORT, *faulty, "parallel.data=3")
    assert diagnoses(run) == [(60, "faulty_device", 1)]
    assert [one["step"] for one in run.events("rollback")] == [50]
    assert not any(row.get("suspicious") for row in run.history())
    assert_undisturbed(lab, run, "parallel.data=3")


@pytest.mark.parametrize(("replicas", "rank"), [(1, 0), (2, 0), (2, 1)])
def test_with_no_majority_a_standby_settles_it(lab, replicas, rank):
    layout = f"parallel.data={replicas}"
    run = lab.run()
    lockstep(*run.arguments(*SHORT, drill("faulty", 60, rank), layout), "--standbys", "1")
    assert diagnoses(run) == [(60, "faulty_device", rank)]
    assert len(fenced(run)) == 1
    assert_undisturbed(lab, run, layout)


@pytest.mark.parametrize("replicas", [1, 2])
def test_with_nobody_to_ask_the_run_pauses_until_a_worker_is_added(lab, spawn, replicas):
    layout = f"parallel.data={replicas}"
    run = lab.run()
    train = spawn("lockstep", *run.arguments(*SHORT, drill("faulty", 60, replicas - 1), layout))
    status = wait_for_state(run, "paused")
    assert all(
        f"rank {one['rank']} (pid {one['pid']}" in status["detail"] for one in status["ranks"]
    )
    assert (status["step"], diagnoses(run), fenced(run)) == (59, [(60, "undecided", None)], [])

    spawn("lockstep-worker", "--coordinator", run.endpoints()["listen"])
    while train.poll() is None and not fenced(run):
        if (status := ask(run, "status"))["state"] == "paused" and status[
            "workers_connected"
        ] > replicas:
            ask(run, "resume")
    assert train.wait(60) == 0
    assert diagnoses(run)[-1] == (60, "faulty_device", replicas - 1)
    assert_undisturbed(lab, run, layout)


def test_without_repeatable_bits_no_device_is_tested(lab):
    run = lab.run().train(*SHORT, drill("glitch", 60), "deterministic=false")
    assert "cannot test for a glitch" in run.result.stderr
    assert diagnoses(run) == [(60, "data", None)]
