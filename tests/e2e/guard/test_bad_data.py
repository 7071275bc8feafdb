"""What the guard makes of data that goes wrong, and of data that does not."""

import json
import math
import random
import statistics

import pytest

from tests.guarded import (
    BATCH,
    LENGTH,
    PROTECT,
    SAMPLES,
    TEXT,
    ask,
    course,
    diagnoses,
    drill,
    weight_bytes,
)
from tests.harness import lockstep

FP16 = ["precision=fp16", "loss_scale={initial: 4096, growth_interval: 20}"]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [*FP16, "parallel={tensor: 2, data: 2}"],
        ["precision=bf16", "parallel={data: 3, zero: 3}", "batch.micro=2"],
    ],
    ids=["alone", "fp16-tensor", "bf16-zero3"],
)
def test_garbage_is_skipped_as_if_the_corpus_never_had_it(lab, settings):
    run = lab.run().train(PROTECT, lab.with_garbage(100, 12), "steps=132", *settings)
    skipped = [row for row in run.history() if row.get("reason") == "spike"]
    assert [(row["batch"], row["diagnosis"], row["suspicious"]) for row in skipped] == [
        (batch, "data", True) for batch in range(101, 113)
    ]
    assert weight_bytes(run) == weight_bytes(lab.run("clean").train("steps=120", *settings))

    text = (lab.folder / "dirty.txt").read_bytes()
    samples = ask(run, "explain", 105)["samples"]
    starts = range(104 * BATCH, 105 * BATCH, LENGTH)
    assert [(one["file"], one["row"], one["text"].encode()) for one in samples] == [
        (str(lab.folder / "dirty.txt"), text.count(b"\n", 0, at) + 1, text[at : at + LENGTH])
        for at in starts
    ]
    assert statistics.mean(one["loss"] for one in samples) == pytest.approx(skipped[4]["loss"])


def test_a_lasting_change_of_data_is_accepted_after_patience(lab):
    run = lab.run().train(PROTECT, "guard.patience=5", lab.with_garbage(100, 60), "steps=150")
    rows = run.history()
    assert [row["step"] for row in rows if not row["applied"]] == [101, 102, 103, 104, 105]
    assert diagnoses(run) == [(step, "data", None) for step in range(101, 107)]
    assert "Warning" not in run.result.stderr


def test_ordinary_data_after_an_easy_stretch_is_no_divergence(lab):
    easy = b"0,0,0,1\n" * (60 * BATCH // 8)
    (lab.folder / "easy.txt").write_bytes(TEXT[: 300 * BATCH] + easy + TEXT[300 * BATCH :])
    run = lab.run().train(PROTECT, "data.train=easy.txt", "guard.window=128", "steps=480")
    assert run.events("rollback") == []
    assert "Warning" not in run.result.stderr


def test_watching_flags_what_the_rule_flags_and_changes_no_bit(lab):
    settings = [
        lab.with_garbage(100, 3),
        "guard={sigma: 2, patience: 99, probe_every_steps: 7}",
        *FP16,
    ]
    run = lab.run().train(*settings)
    window, flagged = [], []
    for row in run.history():
        values = (row["loss"], math.log(row["grad_norm"]) if row["applied"] else -math.inf)
        if len(window) >= 24 and any(
            value > statistics.mean(past) + 2 * statistics.stdev(past)
            for value, past in zip(values, zip(*window[-48:], strict=True), strict=True)
        ):
            flagged.append(row["step"])
        elif row["applied"]:
            window.append(values)
    assert {101, 102, 103} < set(flagged)
    assert [row["step"] for row in run.history() if row.get("suspicious")] == flagged
    assert f"step {flagged[0]} is suspicious" in run.result.stderr

    unwatched = lab.run("off").train(*settings, "guard.action=off")
    assert not any("suspicious" in row for row in unwatched.history())
    assert (course(run), weight_bytes(run)) == (course(unwatched), weight_bytes(unwatched))


def test_fewer_than_one_clean_step_in_2000_is_flagged(lab):
    settings = ["steps=4200", "guard.window=128", "data.shuffle=true", "checkpoint.every_steps=0"]
    rows = lab.run().train(*settings).history()
    assert sum(row.get("suspicious", False) for row in rows) < len(rows) / 2000


def test_an_inf_that_belongs_to_its_step_blames_no_device(lab):
    run = lab.run().train(PROTECT, drill("inf", 60, rank=1), "parallel.data=3", "steps=62")
    assert diagnoses(run) == [(60, "data", None)]


def test_data_skip_leaves_out_its_batches(lab):
    run = lab.run().train(lab.with_garbage(5, 4), "data.skip=[[8, 9], [6, 8]]", "steps=10")
    assert [row["batch"] for row in run.history()] == [1, 2, 3, 4, 5, 10, 11, 12, 13, 14]
    assert ask(run, "explain", 6)["samples"][0]["first_token"] == 9 * BATCH
    assert weight_bytes(run) == weight_bytes(lab.run("clean").train("steps=10"))


def test_the_rows_of_tokenized_data_are_named_in_the_users_file(lab, case, tokenized):
    rng = random.Random(0)
    rows = [{"text": "ab " * 9 + rng.choice("cd")} for _ in range(2000)]
    rows[1200] = {"text": "".join(rng.choices("efghijklmnopqrstuvwxyz", k=LENGTH * SAMPLES))}
    path = lab.folder / "rows.jsonl"
    path.write_text("\n" + "".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"model.from={tokenized}", f"data.train={path}", "data.sequence_length=24"]
    run = lab.run().train(PROTECT, *settings, "steps=100")
    step = diagnoses(run)[0][0]
    worst = max(ask(run, "explain", step)["samples"], key=lambda one: one["loss"])
    assert (worst["file"], worst["last_row"]) == (str(path), 1202)
    assert f"{path}:120" in lockstep("explain", str(step), "--run-dir", run.folder).stdout
