"""Weighted sources for training, and several sources for validation."""

import json

import pytest

from tests.harness import REFERENCE, Run, lockstep
from tests.rows import evaluate, random_rows, samples_of, write_rows
from tests.token_files import mask

WORDS = REFERENCE / "words.txt"


@pytest.fixture
def blend(tmp_path):
    """Returns the setting that blends two texts with these weights."""
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 5000)

    def setting(a, b):
        entries = [
            {"path": f"{tmp_path}/a.txt", "weight": a},
            {"path": f"{tmp_path}/b.txt", "weight": b},
        ]
        return f"data.train={json.dumps(entries)}"

    return setting


def taken(run, steps):
    """The samples of those steps, by the letter of their file."""
    samples = [one for step in steps for one in samples_of(run, step)]
    return {
        name: [s["index"] for s in samples if s["file"].endswith(f"{name}.txt")] for name in "ab"
    }


def test_each_source_goes_on_from_its_place_when_the_weights_change(run, blend, tmp_path):
    run.train(blend(3, 1), "steps=2")
    first = {"a": list(range(12)), "b": list(range(4))}
    assert taken(run, [1, 2]) == first

    fork = Run(tmp_path / "fork")
    lockstep("fork", run.folder, fork.folder)
    lockstep("set", "data.weights=[1, 7]", "--run-dir", run.folder)
    for later in (run.train(blend(3, 1), "steps=3"), fork.train(blend(1, 7), "steps=3")):
        assert taken(later, [1, 2]) == first
        assert taken(later, [3]) == {"a": [12], "b": list(range(4, 11))}
    assert run.history()[2]["loss"] == fork.history()[2]["loss"]

    assert taken(run.train(blend(1, 0), "steps=4"), [4]) == {"a": list(range(13, 21)), "b": []}
    lockstep("rollback", "2", "--run-dir", run.folder)
    assert taken(run.train(blend(1, 0), "steps=4"), [3]) == {"a": list(range(12, 20)), "b": []}
    refused = lockstep("set", "data.weights=[1]", "--run-dir", run.folder, expect=2)
    assert "the run blends 2 sources" in refused.stderr


def test_validation_draws_from_every_source_and_gives_each_a_loss(run, tmp_path):
    rows = write_rows(tmp_path / "rows", random_rows(9, longest=20))
    (tmp_path / "short.txt").write_text("Less than a sample.")
    sources = [str(WORDS), str(rows), str(tmp_path / "short.txt")]
    listed = f"data.validation={json.dumps(sources)}"
    run.train(listed, "steps=2", "validation.batches=2", "parallel={data: 2, pipeline: 2}")
    recorded = run.history()[-1]["validation_sources"]
    assert [one["name"] for one in recorded] == sources
    assert [recorded[0]["tokens"], recorded[2]["tokens"]] == [8 * 24, 18]
    status = json.loads(lockstep("status", "--run-dir", run.folder, "--json").stdout)
    assert status["validation"]["sources"] == recorded

    of_the_run = ["--run-dir", run.folder]
    together = evaluate(run.job, listed, flags=of_the_run)
    assert together["tokens"] == sum(one["tokens"] for one in together["sources"])
    for index in (0, 1):
        alone = evaluate(run.job, f"data.validation={sources[index]}", flags=of_the_run)
        assert together["sources"][index]["loss"] == pytest.approx(alone["loss"], abs=1e-6)
    assert recorded[1]["loss"] == pytest.approx(together["sources"][1]["loss"], abs=1e-5)


def test_validation_may_list_files_with_nothing_to_predict_unless_all_are_so(run, tmp_path):
    (tmp_path / "one.txt").write_text("x")
    (tmp_path / "masked.bin").write_bytes(bytes(2 * 500))
    (tmp_path / "masked.mask").write_bytes(mask([0] * 500))
    barren = [f"{tmp_path}/one.txt", f"{tmp_path}/masked.bin"]
    run.train("steps=1", f"data.validation={json.dumps(barren)}", expect=2)
    run.train("steps=1", f"data.validation={json.dumps([*barren, str(WORDS)])}")
    (row,) = run.history()
    assert [source["tokens"] > 0 for source in row["validation_sources"]] == [False, False, True]
    assert row["validation_loss"] == row["validation_sources"][2]["loss"]
