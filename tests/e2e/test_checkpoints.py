"""Checkpoints and exports, read back with the safetensors library."""

import json
import sqlite3

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import REFERENCE, Run, lockstep


def test_the_shards_hold_each_element_once(run):
    weights = run.train("parallel={tensor: 2, data: 2}").weights()
    (checkpoint,) = run.checkpoints()
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"], manifest["adam_count"]) == (1, "14", "13")
    sizes = {"master": 0, "m": 0, "v": 0}
    for shard in manifest["shards"]:
        for key, piece in load_file(checkpoint / shard["file"]).items():
            role, name, row, col = key.replace("/", "@").replace(",", "@").split("@")
            sizes[role] += piece.size
            if role == "master":
                corner = np.atleast_2d(weights[name])[int(row) :, int(col) :]
                assert np.array_equal(corner[: piece.shape[0], : piece.shape[1]], piece)
    assert set(sizes.values()) == {sum(tensor.size for tensor in weights.values())}


def test_only_the_newest_are_kept(run):
    run.train("checkpoint={every_steps: 4, keep: 2}")
    assert [folder.name[:13] for folder in run.checkpoints()] == ["step-00000012", "step-00000014"]


def test_export_names_a_damaged_checkpoint_and_takes_the_one_before(run, tmp_path):
    older, newer = run.train("checkpoint.every_steps=10").checkpoints()
    shard = newer / "rank-00000.safetensors"
    contents = bytearray(shard.read_bytes())
    contents[-5] ^= 1
    shard.write_bytes(contents)
    done = lockstep("export", run.folder, tmp_path / "out")
    assert f"{shard}: is damaged" in done.stderr
    assert "step 10" in done.stdout
    (older / "manifest.json").unlink()
    assert "no whole checkpoint" in lockstep("export", run.folder, tmp_path / "no", expect=2).stderr


def test_export_rounds_to_the_dtype_and_overwrites_no_model(run, tmp_path):
    weights = run.train("steps=2").weights()
    lockstep("export", run.folder.rename(tmp_path / "moved"), tmp_path / "out", "--dtype", "fp16")
    for name, tensor in load_file(tmp_path / "out/model.safetensors").items():
        assert tensor.tobytes() == weights[name].astype(np.float16).tobytes()
    again = lockstep("export", tmp_path / "moved", tmp_path / "out", expect=2)
    assert "already holds a model" in again.stderr


@pytest.mark.parametrize(
    ("case", "setting", "version"),
    [
        ("llama", "seed=0", 1),
        ("llama", "optimizer={schedule: wsd, decay_steps: 2}", 2),
        ("qwen3", "optimizer.schedule=cosine", 2),
    ],
)
def test_a_run_is_stored_with_the_lowest_version_that_holds_its_job(
    tmp_path, case, setting, version
):
    run = Run(tmp_path / "run", REFERENCE / case / "job.json").train(setting, "steps=6")
    manifest = json.loads((run.checkpoints()[-1] / "manifest.json").read_text())
    with sqlite3.connect(run.folder / "record.sqlite") as database:
        [(recorded,)] = database.execute("PRAGMA user_version")
    assert (manifest["format_version"], recorded) == (version, version)


def test_a_record_from_a_newer_release_is_refused(run):
    run.train("steps=1")
    with sqlite3.connect(run.folder / "record.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    assert "format version 99" in lockstep("history", run.folder, expect=2).stderr
