"""Idle connections, odd names, and inputs at their limits."""

import contextlib
import json
import os
import resource
import shutil
import socket
import struct

import pytest

from tests.harness import REFERENCE, free_address, lockstep

ODD = "a\x1b[2J\nforged\u009b"
SHOWN = r"a\x1b[2J\x0aforged\xc2\x9b"


@pytest.mark.parametrize("first_bytes", [b"", b"GET /metr"])
@pytest.mark.parametrize("port", ["listen", "metrics_listen", "health_listen"])
def test_idle_connections_starve_neither_metrics_nor_checkpoints(start, endless, port, first_bytes):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    health = free_address()
    cluster = start(flags=["--health-listen", health])
    cluster.advance(10)
    cluster.coordinator.command[:0] = ["prlimit", "--nofile=1024"]
    cluster.coordinator.kill()
    cluster.wait_for(endless.recoveries)
    address = ("127.0.0.1", int(endless.endpoints().get(port, health).partition(":")[2]))
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            with contextlib.suppress(ConnectionError):
                idle.enter_context(socket.create_connection(address)).sendall(first_bytes)
        saved = endless.metrics()["checkpoint_step"]
        cluster.wait_for(lambda: endless.metrics()["checkpoint_step"] > saved + 40)
        cluster.workers[0].kill()
        cluster.wait_for(lambda: len(endless.recoveries()) == 2)
    assert not endless.events("checkpoint_failed")


def test_control_characters_in_paths_work_and_reach_no_terminal(endless, tmp_path):
    endless.folder = tmp_path / ODD
    shutil.copy(tmp_path / "data/0.txt", tmp_path / f"data/{ODD}.txt")
    trained = endless.train(
        "steps=2",
        "checkpoint.dir=null",
        f"data.train={json.dumps([f'data/{ODD}.txt'], ensure_ascii=False)}",
    ).result
    others = [
        lockstep("export", endless.folder, tmp_path / f"out{ODD}"),
        lockstep("history", endless.folder, "--events"),
        lockstep("history", endless.folder, "--plot", tmp_path / f"{ODD}.svg"),
        lockstep("explain", "1", "--run-dir", endless.folder),
        lockstep("doctor", "--run-dir", endless.folder),
        lockstep("plan", tmp_path / f"{ODD}.yaml", expect=2),
        lockstep(ODD, expect=2),
    ]
    for done in [trained, *others]:
        assert SHOWN in done.stdout + done.stderr
        assert not {"\x1b", "\u009b"} & set(done.stdout + done.stderr)


def test_a_tensors_name_reaches_no_terminal(endless, tmp_path):
    model = shutil.copytree(REFERENCE / "gpt2/model", tmp_path / "downloaded")
    (model / "model.safetensors").rename(model / "a.safetensors")
    header = json.dumps({ODD: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    (model / "b.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    assert SHOWN in endless.train(f"model.from={model}", expect=2).result.stderr


def test_a_hosts_name_reaches_no_terminal_and_need_not_be_utf8(start, network, endless):
    cluster = start(network=network, hosts=[network.add("a\x1b[2J\ncaf\xe9"), network.add("b")])
    cluster.advance(2)
    cluster.workers[0].kill()
    cluster.wait_for(endless.recoveries)
    assert r"on a\x1b[2J\x0acaf\xe9) is gone" in cluster.coordinator.said()


@pytest.mark.parametrize("key", [None, "checkpoint.dir", "data.train", "model.from"])
def test_a_path_that_is_not_utf8_is_refused_at_the_start(endless, tmp_path, key):
    latin = tmp_path / os.fsdecode(b"caf\xe9")
    if key is None:
        endless.folder = latin
    refused = endless.train(*([f"{key}={latin}"] if key else []), expect=2).result.stderr
    assert r"caf\xe9" in refused
    assert "UTF-8" in refused
    assert not latin.exists()


@pytest.mark.parametrize(
    "setting",
    [
        "checkpoint.dir=gs://a/b",
        "data.train=s3://a/b.txt",
        "checkpoint.dir=s3://",
        "checkpoint.dir=s3:/a/b",
        "checkpoint.dir=' s3://a/b'",
    ],
)
def test_an_address_never_becomes_a_local_folder(endless, tmp_path, setting):
    assert setting.partition("=")[2].strip("'") in endless.train(setting, expect=2).result.stderr
    assert not list(tmp_path.glob("*:"))


def test_doctor_takes_no_address_for_a_run_folder():
    assert "Name a folder" in lockstep("doctor", "--run-dir", "s3://a/b", expect=2).stderr


@pytest.mark.parametrize(
    "repeated",
    [
        "data: {train: [&a " + "x" * 500_000 + ",*a" * 150_000 + "]}",
        "inject: [&a {step: 1, rank: 0, value: inf, tensor: x}" + ",*a" * 340_000 + "]",
    ],
    ids=["text", "sections"],
)
def test_aliases_in_a_job_file_stay_within_the_stated_memory(tmp_path, repeated):
    (tmp_path / "job.yaml").write_text(repeated)

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))

    refused = lockstep("plan", tmp_path / "job.yaml", expect=2, preexec_fn=cap_memory)
    assert "with its aliases written out" in refused.stderr
