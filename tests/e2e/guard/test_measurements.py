"""The update norm, the probes, retries, the checkpoints that are kept, and the plot."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.guarded import PROTECT, TEXT, ask, course, drill, saved_steps, weight_bytes
from tests.harness import lockstep


@pytest.mark.parametrize(
    "layout", ["{data: 1}", "{tensor: 2, pipeline: 2}", "{data: 4, zero: 3, zero_group: 2}"]
)
def test_the_update_norm_is_how_far_the_weights_moved(lab, layout):
    settings = [f"parallel={layout}", "precision=bf16", "optimizer.weight_decay=5"]
    run = lab.run()
    before = run.train(*settings, "steps=3").weights()
    after = run.train(*settings, "steps=4").weights()
    moved = math.sqrt(sum(np.sum((after[name] - before[name]) ** 2.0) for name in before))
    assert run.history()[3]["update_norm"] == pytest.approx(moved, rel=1e-5)


def test_a_probe_shows_underflow_and_headroom_as_the_scale_moves(lab):
    def probed(scale):
        static = f"loss_scale={{policy: static, initial: {scale}}}"
        run = lab.run(f"scale-{scale}")
        run.train("precision=fp16", static, "guard.probe_every_steps=1", "steps=1")
        return ask(run, "status"), ask(run, "explain", 1)["units"]

    (low, _), (middle, _), (high, units) = map(probed, (1, 2**10, 2**14))
    assert low["gradient_underflow_ratio"] > 0.01 > 0.0001 > high["gradient_underflow_ratio"]
    bits = middle["overflow_headroom_bits"] - high["overflow_headroom_bits"]
    assert bits == pytest.approx(4, abs=0.01)

    weights = lab.run("still").train("steps=1", "optimizer.lr=0").weights()
    tokens = np.frombuffer(TEXT[: 12 * 32], np.uint8).reshape(12, 32)
    embedded = weights["transformer.wte.weight"][tokens] + weights["transformer.wpe.weight"][:32]
    assert units[0]["largest_activation"] == pytest.approx(np.abs(embedded).max(), rel=2e-3)


@pytest.mark.parametrize("policy", ["dynamic", "megatron"])
def test_a_retry_loses_no_batch(lab, policy):
    settings = ["precision=fp16", "steps=8", "parallel.data=2"]
    scale = f"loss_scale={{policy: {policy}, initial: {2**26}, on_overflow: retry}}"
    run = lab.run().train(*settings, scale)
    first, *later = run.history()
    assert all(row["applied"] for row in [first, *later])
    assert first["loss_scale"] == 2 ** (26 - first["retries"])
    lower = lab.run("lower").train(*settings, scale, f"loss_scale.initial={first['loss_scale']}")
    assert "retries" not in lower.history()[0]
    assert (course(run)[1:], weight_bytes(run)) == (course(lower)[1:], weight_bytes(lower))


def test_an_overflow_that_no_scale_cures_does_not_take_the_scale_with_it(lab):
    scale = "loss_scale={initial: 1024, on_overflow: retry}"
    rows = lab.run().train("precision=fp16", "steps=4", scale, drill("inf", 3)).history()
    assert (rows[2]["applied"], rows[2]["retries"], rows[3]["loss_scale"]) == (False, 10, 512)


def test_the_best_checkpoints_and_the_milestones_are_kept(lab):
    (lab.folder / "few.txt").write_bytes(TEXT[:800])  # The model soon knows these by heart.
    (lab.folder / "held.txt").write_bytes(TEXT[-4000:])
    run = lab.run().train(
        "data={train: few.txt, validation: held.txt}",
        "validation.every_steps=7",
        "checkpoint={every_steps: 20, keep: 1, keep_best: 2, keep_every_steps: 110}",
        "steps=240",
    )
    rows = [row for row in run.history() if "validation_loss" in row]
    best = [row["step"] for row in sorted(rows, key=lambda row: row["validation_loss"])[:2]]
    assert max(best) < 200
    assert saved_steps(run) == sorted({*best, 110, 220, 240})
    said = lockstep("export", run.folder, lab.folder / "best", "--step", "best").stdout
    assert f"exported step {best[0]} " in said


def test_the_plot_marks_what_the_guard_found_and_overlays_runs(lab):
    drills = json.dumps([{"step": 60, "value": "glitch"}, {"step": 100, "value": "kick"}])
    run = lab.run("<one> & only").train(PROTECT, f"inject={drills}", "data.validation=clean.txt")
    other = lab.run("other").train("steps=20")
    lockstep("history", run.folder, other.folder, "--plot", lab.folder / "both.svg")
    svg = ElementTree.parse(lab.folder / "both.svg")

    def marks(kind):
        return svg.findall(f".//*[@class='{kind}']")

    assert (len(marks("spike")), len(marks("rollback"))) == (1, 1)
    assert [mark.text for mark in marks("diagnosis")] == ["glitch", "weights"]
    assert len(svg.findall("{*}polyline")) == 6
    words = " ".join(svg.getroot().itertext())
    assert all(word in words for word in ["Learning rate", "validation", str(run.folder)])
