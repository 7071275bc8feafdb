"""The guard on the CUDA kernels, over the doubles."""

import json

import pytest

from tests.guarded import PROTECT, ask, course, diagnoses, weight_bytes
from tests.harness import Run

SHORT = ["data.sequence_length=4", "batch.global=6", "inject=[]", "steps=9"]


def test_a_glitch_a_faulty_rank_and_a_kick_are_each_named(train):
    settings = [*SHORT, "precision=bf16", "parallel={data: 3}", "optimizer.clip_norm=0"]
    drills = [
        {"step": 5, "rank": 1, "value": "glitch"},
        {"step": 6, "rank": 2, "value": "faulty"},
        {"step": 7, "value": "kick"},
    ]
    run = train(*settings, PROTECT, "guard={window: 8, sigma: 12}", f"inject={json.dumps(drills)}")
    assert diagnoses(run) == [(5, "glitch", 1), (6, "faulty_device", 2), (8, "weights", None)]
    calm = train(*settings, "data.skip=[[7, 8]]", "guard.action=off", name="calm")
    assert (course(run), weight_bytes(run)) == (course(calm), weight_bytes(calm))


def test_probes_and_the_update_norm_are_those_of_the_cpu(train, tmp_path):
    settings = [*SHORT, "steps=2", "guard.probe_every_steps=1", "parallel.pipeline=2"]
    on_gpus, on_cpus = (
        ask(run, "explain", 2) for run in (train(*settings), Run(tmp_path / "cpu").train(*settings))
    )
    assert on_gpus["update_norm"] == pytest.approx(on_cpus["update_norm"], rel=1e-4)
    assert on_gpus["units"] == [pytest.approx(unit, rel=1e-3) for unit in on_cpus["units"]]
