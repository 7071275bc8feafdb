"""A run folder, exactly as a release stored it, opens, exports and resumes."""

import re
import shutil

import pytest
from safetensors.numpy import load_file

from tests.harness import REFERENCE, Run, json_lines, lockstep
from tests.reference_case import TOLERANCES
from tests.released.release import read_yaml

LONGER = "steps=10"


@pytest.fixture
def made(release):
    return read_yaml(release / "run.yaml")


@pytest.fixture
def stored(release, made, tmp_path):
    """A copy of the release's run."""
    folder = shutil.copytree(release / "run", tmp_path / "stored")
    return Run(folder, REFERENCE / made["case"] / "job.json")


def stored_rows(release, name):
    return json_lines((release / f"{name}.jsonl").read_text())


def released_fields(rows, released):
    """The rows without the fields that were added after the release."""
    return [{key: row[key] for key in old} for row, old in zip(rows, released, strict=True)]


def exact(tensors):
    return {name: (one.dtype, one.shape, one.tobytes()) for name, one in tensors.items()}


def test_its_history_and_events_read_as_they_did(release, stored):
    for name, rows in {"history": stored.history(), "events": stored.events()}.items():
        released = stored_rows(release, name)
        assert released_fields(rows, released) == released


def test_the_run_and_its_checkpoint_alone_export_the_same_weights(release, stored, tmp_path):
    released = exact(load_file(release / "export.safetensors"))
    assert exact(stored.weights()) == released
    lockstep("export", stored.checkpoints()[-1], tmp_path / "alone")
    assert exact(load_file(tmp_path / "alone/model.safetensors")) == released


def test_it_resumes_and_goes_on_as_a_run_that_began_today(release, made, stored, tmp_path):
    released = stored_rows(release, "history")
    rows = stored.train(*made["settings"], LONGER).history()
    assert released_fields(rows[: len(released)], released) == released
    assert not stored.events("mismatch")

    # Bits depend on the processor, so the two runs agree only up to fp16's rounding. Each update
    # depends on AdamW's moments, and each rate on its step count, so this checks those too.
    today = Run(tmp_path / "today", stored.job).train(*made["settings"])
    loss, norm, _ = TOLERANCES["fp16"]
    for row, want in zip(rows, today.train(*made["settings"], LONGER).history(), strict=True):
        assert row["loss"] == pytest.approx(want["loss"], rel=loss)
        assert row["grad_norm"] == pytest.approx(want["grad_norm"], rel=norm)
        for key in ("step", "applied", "loss_scale", "learning_rate"):
            assert row[key] == want[key]


def test_a_resume_finds_no_default_changed(made, stored):
    """The record holds the job with all its defaults, and a resume logs each key that differs."""
    events = stored.train(*made["settings"], LONGER).events("job_changed")
    changed = {key for one in events for key in re.findall(r"(\S+) changed from", one["message"])}
    # The test's job is in another folder than the release's was, and asks for the CPU.
    assert changed == {"steps", "model.from", "data.train", "device"}


def test_its_checkpoint_alone_resumes_to_the_same_bits_as_the_whole_run(made, stored, tmp_path):
    adopted = Run(shutil.copytree(stored.folder, tmp_path / "adopted"), stored.job)
    (adopted.folder / "record.sqlite").unlink()
    lockstep(*adopted.arguments(*made["settings"], LONGER), "--adopt-checkpoint")
    rows, weights = adopted.bits()
    all_rows, all_weights = stored.train(*made["settings"], LONGER).bits()
    assert rows == all_rows[-len(rows) :]
    assert weights == all_weights
