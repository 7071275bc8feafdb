"""Data and records that change under a run, and a record that cannot be read."""

import contextlib
import os
import shutil
import sqlite3
import struct
import subprocess

import numpy as np
import pytest

from tests.faults.disk import FaultyDisk
from tests.faults.job import assert_undisturbed
from tests.harness import PROGRAMS, lockstep


def edit_in_place(file):
    """Keeps the size, and puts the modification time back."""
    before = file.stat()
    with file.open("r+b") as contents:
        contents.write(b"\1\0\1\0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    edit_in_place(shutil.copy2(file, file.with_suffix(".new")))
    file.with_suffix(".new").rename(file)


@pytest.mark.parametrize("change", [edit_in_place, replace])
@pytest.mark.parametrize("kind", ["txt", "bin"])
def test_data_that_changes_in_mid_run_is_named_and_never_trained_on(
    endless, spawn, tmp_path, kind, change
):
    for part in range(4):
        np.arange(part, part + 200, dtype="<u2").tofile(tmp_path / f"data/{part}.bin")
    file = tmp_path / f"data/1.{kind}"
    original = file.read_bytes()
    settings = [f"data.train=data/*.{kind}", "faults.heartbeat_timeout=1s"]
    train = spawn("lockstep", *endless.arguments(*settings))
    endless.wait_for_step(30)
    change(file)
    assert f"{file}: is not the file that the run began with" in train.communicate(timeout=60)[1]
    assert train.returncode == 2
    file.write_bytes(original)
    endless.train(*settings, f"steps={len(endless.history()) + 2}")
    assert_undisturbed(endless, *settings)


def test_data_that_is_only_touched_changes_nothing(start, endless, tmp_path):
    cluster = start()
    cluster.advance(10)
    (tmp_path / "data/1.txt").touch()
    cluster.advance(30)
    cluster.stop()
    assert endless.recoveries() == []


def test_a_restarted_coordinator_does_not_look_at_the_data(start, endless, tmp_path):
    data = FaultyDisk(tmp_path, tmp_path / "data")
    cluster = start(variables=data.variables)
    cluster.advance(10)
    assert data.calls()
    with data.does("hang"):
        cluster.coordinator.kill()
        cluster.wait_for(endless.recoveries)
    assert endless.recoveries() == [("coordinator_restart", 0)]


def test_a_resumed_run_reads_no_data_file_that_has_not_changed(endless, tmp_path):
    endless.train("steps=2")
    data = FaultyDisk(tmp_path, tmp_path / "data")
    done = subprocess.run(
        [
            PROGRAMS / "lockstep-coordinator",
            *endless.coordinator_arguments("127.0.0.1:0", "steps=2"),
        ],
        env=data.environment(),
        check=False,
    )
    assert done.returncode == 0
    assert set(data.calls()) == {"__xstat"}


@pytest.mark.parametrize(
    ("table", "column", "row"),
    [("steps", "record", 3), ("events", "event", 1), ("state", "value", 1), ("run", "job", 1)],
)
def test_a_flipped_bit_anywhere_in_a_row_is_named(endless, table, column, row):
    endless.train("steps=3")
    with sqlite3.connect(endless.folder / "record.sqlite", isolation_level=None) as record:
        [(blob,)] = record.execute(f"SELECT {column} FROM {table} WHERE rowid = {row}")
        command = {"steps": ["history"], "events": ["history", "--events"]}.get(
            table, ["status", "--run-dir"]
        )
        for byte in {0, len(blob) // 3, len(blob) // 2, *range(len(blob) - 6, len(blob))}:
            flipped = bytearray(blob)
            flipped[byte] ^= 1 << byte % 8
            record.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = {row}", [flipped])
            assert (
                "record.sqlite: is damaged" in lockstep(*command, endless.folder, expect=2).stderr
            )


@pytest.mark.parametrize(("table", "verb"), [("events", "history"), ("state", "export")])
def test_a_page_that_has_lost_a_row_is_named(endless, tmp_path, table, verb):
    endless.train("steps=3")
    file = endless.folder / "record.sqlite"
    with contextlib.closing(sqlite3.connect(file)) as record:
        [(page,)] = record.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table])
        [(page_bytes,)] = record.execute("PRAGMA page_size")
    contents = bytearray(file.read_bytes())
    contents[(page - 1) * page_bytes + 4] -= 1  # The count of its rows.
    file.write_bytes(contents)
    last = {"history": "--events", "export": tmp_path / "out"}[verb]
    assert "is damaged" in lockstep(verb, endless.folder, last, expect=2).stderr


def test_a_flipped_bit_in_the_log_is_named_and_its_steps_are_decided_again(start, endless):
    cluster = start("checkpoint.every_steps=0")
    cluster.advance(30)
    cluster.close()
    log = endless.folder / "record.sqlite-wal"
    contents = bytearray(log.read_bytes())
    frame_bytes = 24 + int.from_bytes(contents[8:12], "big")
    salt = contents[16:24]  # Frames with another are left over from before.
    frames = [
        at for at in range(32, len(contents), frame_bytes) if contents[at + 8 : at + 16] == salt
    ]
    contents[frames[len(frames) // 2] + 100] ^= 1
    log.write_bytes(contents)
    assert "record.sqlite: has lost its last" in lockstep("history", endless.folder).stderr
    endless.train(f"steps={len(endless.history()) + 5}")
    assert len(endless.events("record_shortened")) == 1
    assert lockstep("history", endless.folder).stderr == ""
    assert_undisturbed(endless)


def test_a_new_run_in_a_cleared_folder_has_lost_nothing(endless, tmp_path):
    endless.train("steps=3")
    shutil.rmtree(tmp_path / "shared")
    (endless.folder / "record.sqlite").unlink()
    endless.train("steps=1")
    assert endless.events("record_shortened") == []


def test_a_flipped_learning_rate_is_never_replayed(start, endless):
    cluster = start("checkpoint.every_steps=0")
    cluster.advance(30)
    cluster.close()
    rate = struct.pack("<d", 3e-4)
    with sqlite3.connect(endless.folder / "record.sqlite") as record:
        step = next(row["step"] for row in endless.history() if row["applied"])
        [(blob,)] = record.execute("SELECT record FROM steps WHERE step = ?", [step])
        flipped = blob.replace(rate, struct.pack("<d", 6e-4))
        record.execute("UPDATE steps SET record = ? WHERE step = ?", [flipped, step])
    assert "record.sqlite: is damaged" in endless.train(expect=2).result.stderr


def test_a_record_that_cannot_be_read_is_not_called_damaged(endless, tmp_path):
    endless.train("steps=30")
    disk = FaultyDisk(tmp_path, "record.sqlite")
    lockstep("history", endless.folder, env=disk.environment())
    reads = [number for number, call in enumerate(disk.calls(), 1) if call.startswith("pread")]
    disk.set("unreadable")
    for call in reads:
        environment = disk.environment() | {"FAULTY_CALL": str(call)}
        done = subprocess.run(
            [PROGRAMS / "lockstep", "history", endless.folder],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode in (0, 1), done.stderr
        assert "damaged" not in done.stderr
    assert len(disk.struck()) == len(reads) > 2


@pytest.mark.parametrize("pattern", ["record.sqlite*", "record.sqlite", "record.sqlite-wal"])
def test_a_record_that_is_deleted_under_a_live_run_is_put_back(endless, spawn, pattern):
    train = spawn("lockstep", *endless.arguments())
    endless.wait_for_step(30)
    for file in endless.folder.glob(pattern):
        file.unlink()
    while "has been written again" not in (line := train.stderr.readline()):
        assert line
    lockstep("stop", "--run-dir", endless.folder)
    train.communicate(timeout=60)
    assert train.returncode == 0
    assert_undisturbed(endless)


@pytest.mark.parametrize("name", ["record.sqlite", "record.sqlite-wal"])
def test_a_record_that_is_written_over_under_a_live_run_is_named(start, endless, name):
    cluster = start()
    cluster.advance(600)  # By now the log has been folded into the record.
    (endless.folder / name).write_bytes(b"")
    assert "record.sqlite: is damaged" in cluster.wait_for_exit(2)


def test_a_record_that_was_found_damaged_is_refused_until_it_is_moved_away(start, endless):
    cluster = start("steps=1000")
    cluster.advance(600)
    record = endless.folder / "record.sqlite"
    with record.open("r+b") as file:  # The pages of early steps, which no coordinator reads.
        file.seek(10 * 4096)
        file.write(bytes(4 * 4096))
    cluster.wait_for_exit(2)
    cluster.close()
    found_at = cluster.step()
    assert "is damaged" in endless.train("steps=1000", expect=2).result.stderr
    assert cluster.step() == found_at
    for file in endless.folder.glob("record.sqlite*"):
        file.unlink()
    lockstep(*endless.arguments("steps=1000"), "--adopt-checkpoint")


def test_a_backup_tool_may_fold_the_log_into_a_live_record(start, endless):
    cluster = start()
    cluster.advance(30)
    with contextlib.closing(sqlite3.connect(endless.folder / "record.sqlite")) as record:
        record.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    cluster.advance(300)
    cluster.stop()
    assert_undisturbed(endless)


def test_validation_data_that_is_edited_between_starts_is_recorded(endless, tmp_path):
    validation = tmp_path / "validation.txt"
    for steps, text in ((2, "one text. "), (3, "one text. "), (4, "two texts ")):
        validation.write_text(text * 50)
        endless.train(f"data.validation={validation}", f"steps={steps}")
    changes = [event["message"] for event in endless.events("job_changed")]
    assert changes[1:] == ["steps changed from 3 to 4", "the contents of data.validation changed"]


def test_a_run_folder_that_is_deleted_ends_the_coordinator(start, endless):
    cluster = start()
    cluster.advance(30)
    shutil.rmtree(endless.folder)
    assert "--adopt-checkpoint" in cluster.wait_for_exit(2)


def test_a_record_on_nfs_is_refused(endless, tmp_path):
    disk = FaultyDisk(tmp_path, endless.folder)
    with disk.does("nfs"):
        refused = lockstep(*endless.arguments("steps=1"), env=disk.environment(), expect=2)
    assert f"{endless.folder}: is on NFS" in refused.stderr
    assert not (endless.folder / "record.sqlite").exists()
