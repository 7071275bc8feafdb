"""A run that the first release began on prompts goes on as one stream, with the tokens it had.

Today those rows give other tokens, and a new run packs them.
"""

import shutil
from pathlib import Path

import pytest

from tests.harness import Run, json_lines, lockstep

STORED = Path(__file__).parent / "1ade06b/rows"
RELEASED = json_lines((STORED / "history.jsonl").read_text())


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "rows")
    return Run(folder / "run", folder / "job.yaml")


def assert_ends_as_released(run):
    rows = run.history()[-4:]
    assert [row["step"] for row in rows] == [5, 6, 7, 8]
    for row, released in zip(rows, RELEASED[-4:], strict=True):
        for key in ("loss", "grad_norm"):
            assert row[key] == pytest.approx(released[key], rel=1e-5)
    assert rows[-1]["validation_loss"] == pytest.approx(RELEASED[-1]["validation_loss"], rel=1e-5)


def test_it_resumes_twice(stored):
    assert_ends_as_released(stored.train("steps=6").train("steps=8"))
    assert not stored.events("mismatch")


def test_its_fork_and_its_adopted_checkpoint_go_on_alike(stored, tmp_path):
    fork = Run(tmp_path / "fork", stored.job)
    lockstep("fork", stored.folder, fork.folder)
    assert_ends_as_released(fork.train("steps=8"))
    (stored.folder / "record.sqlite").unlink()
    lockstep(*stored.arguments("steps=8"), "--adopt-checkpoint")
    assert_ends_as_released(stored)


def test_other_validation_data_leaves_its_dataset_alone(stored):
    stored.train("steps=5", "data.validation=[rows.jsonl, a.jsonl]")
    assert_ends_as_released(stored.train("steps=8"))


def test_a_new_run_packs_the_rows_and_this_one_cannot_begin_to(stored, tmp_path):
    assert "data.packing" in stored.train("steps=8", "data.packing=rows", expect=2).result.stderr
    assert "epoch" in Run(tmp_path / "new", stored.job).train().result.stdout
