"""Whole rows in a sample, epochs, and a held-out share."""

import os
import re
import signal
from collections import Counter

import pytest

from tests.harness import REFERENCE, Run, children_of, lockstep
from tests.rows import (
    assert_trains_as_padded,
    evaluate,
    flags_of,
    random_rows,
    samples_of,
    write_padded,
    write_rows,
)

GPT2, LLAMA = REFERENCE / "gpt2/job.json", REFERENCE / "llama/job.json"


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        (GPT2, "{}"),
        (GPT2, "{tensor: 2, pipeline: 2, recompute: true}"),
        (LLAMA, "{data: 2, zero: 3}"),
        (REFERENCE / "gemma3/job.json", "{tensor: 2, data: 3}"),
    ],
)
def test_packed_rows_train_as_rows_taken_one_at_a_time(tmp_path, job, layout):
    def train(name, *settings):
        return Run(tmp_path / name, job).train(*settings)

    assert_trains_as_padded(train, tmp_path, (1e-5, 1e-5), f"parallel={layout}")


@pytest.mark.parametrize(
    ("length", "layout"), [(7, "{}"), (19, "{data: 2}"), (31, "{pipeline: 2}")]
)
def test_eval_counts_each_row_once_and_cuts_a_long_one_at_its_end(tmp_path, length, layout):
    rows = random_rows(41, longest=30)
    cut = [(tokens[: length + 1], prompt) for tokens, prompt in rows]
    settings = [f"data.sequence_length={length}", f"parallel={layout}"]
    ours = evaluate(GPT2, f"data.validation={write_rows(tmp_path / 'rows', rows)}", *settings)
    alone = write_padded(tmp_path / "alone", cut, 32)
    theirs = evaluate(GPT2, f"data.validation={alone}", "data.sequence_length=32")
    assert ours["tokens"] == theirs["tokens"] == sum(sum(flags_of(row)) for row in cut)
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)


def rows_by_step(run):
    steps = [samples_of(run, row["step"]) for row in run.history()]
    return [[[row["first_token"] for row in one["rows"]] for one in step] for step in steps]


def test_each_epoch_has_every_row_once_and_is_packed_anew(run, tmp_path):
    rows = random_rows(60, longest=30)
    data = f"data.train={write_rows(tmp_path / 'rows', rows)}"
    run.train(data, "data.shuffle=true", "epochs=2", "inject=[]")
    long = sum(len(tokens) > 25 for tokens, _ in rows)
    assert f"notice: {long} of 60 rows in {tmp_path}/rows.bin are cut after 25" in run.result.stderr
    assert re.search(r"step (\d+)/\1  epoch 2.00  loss", run.result.stdout)

    steps = rows_by_step(run)
    half = len(steps) // 2
    epochs = [[one for step in part for one in step] for part in (steps[:half], steps[half:])]
    for samples in epochs:
        times = Counter(row for sample in samples for row in sample)
        assert list(times.values()) == [1] * 60
    assert sorted(epochs[0]) != sorted(epochs[1])

    lockstep("set", "epochs=3", "--run-dir", run.folder)
    assert len(run.train(data, "data.shuffle=true", "epochs=2", "inject=[]").history()) == 3 * half
    lockstep("rollback", "1", "--set", "epochs=2", "--run-dir", run.folder)
    assert len(run.train(data, "data.shuffle=true", "epochs=2", "inject=[]").history()) == 2 * half


def test_a_held_out_share_is_never_trained_on_and_is_what_eval_takes(run, tmp_path):
    rows = random_rows(40, longest=12)
    settings = [f"data.train={write_rows(tmp_path / 'rows', rows)}", "data.validation_share=0.25"]
    run.train(*settings, "epochs=1", "inject=[]")
    trained = {row for step in rows_by_step(run) for sample in step for row in sample}
    starts = [sum(len(tokens) for tokens, _ in rows[:i]) for i in range(40)]
    held = [row for row, start in zip(rows, starts, strict=True) if start not in trained]
    assert len(held) == 10

    of_the_run = ["--run-dir", run.folder]
    named = f"data.validation={write_rows(tmp_path / 'held', held)}"
    wanted = evaluate(run.job, named, flags=of_the_run)
    assert evaluate(run.job, *settings, flags=of_the_run) == pytest.approx(wanted, abs=1e-5)
    assert evaluate(run.job, *settings, "seed=5", flags=of_the_run)["tokens"] == wanted["tokens"]
    assert run.history()[-1]["validation_loss"] == pytest.approx(wanted["loss"], abs=1e-5)


def test_a_stream_holds_out_samples_and_counts_epochs(run, tmp_path):
    (tmp_path / "a.txt").write_text("x" * (24 * 20 + 1))
    run.train(f"data.train={tmp_path / 'a.txt'}", "data.validation_share=0.2", "epochs=1")
    assert len({one["index"] for step in (1, 2) for one in samples_of(run, step)}) == 16
    assert len(run.history()) == 2
    assert "over 96 tokens" in run.events("validation")[0]["message"]


def test_text_among_rows_with_prompts_is_not_cut(tmp_path):
    rows = [*random_rows(5, longest=12), (list(range(1, 101)), 0)]
    supervised = sum(sum(flags_of(row)[1:]) for row in rows)
    data = f"data.validation={write_rows(tmp_path / 'rows', rows)}"
    assert evaluate(GPT2, data)["tokens"] == supervised
    assert evaluate(GPT2, data, "data.packing=rows")["tokens"] == supervised - 99 + 24


def test_of_a_long_text_among_rows_the_share_is_held_out_and_not_all_or_nothing(tmp_path):
    rows = write_rows(tmp_path / "rows", [([7] * 5000, 0), *random_rows(4, longest=5)])
    held = evaluate(GPT2, f"data.train={rows}", "data.validation_share=0.2")["tokens"]
    assert 999 <= held <= 999 + 4


def test_rows_and_a_blend_keep_their_bits_through_kills(run, tmp_path, spawn):
    rows = write_rows(tmp_path / "rows", random_rows(50, longest=20))
    settings = [
        f"data.train=[{{path: {rows}, weight: 2}}, {{path: {REFERENCE / 'words.txt'}, weight: 1}}]",
        *["data.shuffle=true", "data.validation_share=0.1", "steps=200", "parallel.data=2"],
        *["checkpoint.every_steps=7", "validation={every_steps: 30, batches: 2}"],
    ]
    train = spawn("lockstep", *run.arguments(*settings))
    for step, program in ((10, "lockstep-worker"), (40, "lockstep-coordinator")):
        run.wait_for_step(step)
        victim = next(pid for pid, name in children_of(train).items() if name == program)
        os.kill(victim, signal.SIGKILL)
    assert train.wait() == 0
    assert run.bits() == Run(tmp_path / "calm").train(*settings).bits()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["data.packing=rows"], "words.txt, whose rows cannot be packed"),
        (["data.validation_share=5"], "such as 0.05 for 5%"),
        (["epochs=0"], "epochs is 0"),
        (["epochs=1e30"], "epochs comes to"),
        (["data.weights=[1]", "epochs=1"], "epochs has no meaning in a blend"),
        (["data.weights=[1, 2]"], "has 2 weights, and data.train has 1 entries"),
        (["data.train=[{path: a, weight: 1}, b]"], "gives no weight to b"),
        (["data.train_entries=[]"], "unknown key"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(run, settings, complaint):
    assert complaint in run.train(*settings, expect=2).result.stderr


def test_a_resume_refuses_other_packing_and_a_fork_takes_it(run, tmp_path):
    data = f"data.train={write_rows(tmp_path / 'rows', random_rows(50, longest=20))}"
    run.train(data, "steps=2")
    for other in ("data.packing=stream", "data.validation_share=0.1"):
        said = run.train(data, "steps=4", other, expect=2).result.stderr
        assert other.split("=")[0] in said
        assert "`lockstep fork`" in said
    fork = Run(tmp_path / "fork")
    lockstep("fork", run.folder, fork.folder)
    fork.train(data, "data.packing=stream", "epochs=1")
    assert [one["index"] for one in samples_of(fork, 3)] == list(range(8))
    assert fork.history()[-1]["batch"] == 3
