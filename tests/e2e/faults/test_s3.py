"""Checkpoints on a real S3 server, with no folder that the processes share."""

import itertools
import json

import pytest

from tests.faults.gateway import Gateway
from tests.faults.job import MODEL, assert_undisturbed
from tests.faults.s3 import S3Server
from tests.harness import lockstep


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    yield server
    server.kill()


def test_a_run_outlasts_a_kill_an_outage_and_a_change_of_layout(server, start, endless, tmp_path):
    on_s3 = ["checkpoint.dir=s3://runs/a b", "checkpoint.every_steps=100"]
    cluster = start(*on_s3)
    cluster.advance(1)
    cluster.wait_for(lambda: endless.events("checkpoint"))
    cluster.workers[0].kill()
    assert (
        "from the checkpoint" in cluster.wait_for(lambda: endless.events("recovery"))[0]["message"]
    )

    server.kill()
    failed = cluster.wait_for(lambda: endless.events("checkpoint_failed"))
    assert "s3://runs/a b/" in failed[0]["message"]
    cluster.advance(10)
    cluster.workers[1].kill()  # Its successor has to wait for the server.
    committed = len(endless.events("checkpoint"))
    server.start()
    cluster.wait_for(lambda: len(endless.events("checkpoint")) > committed)
    assert len(endless.recoveries()) == 2
    cluster.stop()
    assert not list(tmp_path.glob("**/rank-*"))
    assert_undisturbed(endless)

    steps = len(endless.history())
    before = endless.bits()[1]
    endless.train(*on_s3, "parallel={data: 1, tensor: 2}", f"steps={steps + 2}", "optimizer.lr=0")
    assert endless.recoveries()[-1][1] == 0
    assert endless.bits()[1] == before


def test_large_shards_export_eval_adoption_and_refusals(server, endless, tmp_path, monkeypatch):
    """One test, since a server takes seconds to start."""
    wide = MODEL | {"vocab_size": 256, "n_embd": 512, "n_head": 8}  # Each shard has three parts.
    (tmp_path / "model/config.json").write_text(json.dumps(wide))
    on_s3 = ["checkpoint={dir: 'S3://runs/big/', every_steps: 1, keep: 1}"]
    endless.train(*on_s3, "steps=2")
    [kept] = server.checkpoints_in("big")
    assert kept.startswith("step-00000002")
    assert_undisturbed(endless)

    exported = (endless.export() / "model.safetensors").read_bytes()
    for number, address in enumerate(["S3://runs//big", f"s3://runs/big/{kept}/"]):
        lockstep("export", address, tmp_path / f"out{number}")
        assert (tmp_path / f"out{number}/model.safetensors").read_bytes() == exported
    evaluate = ["eval", endless.job, "--set=device=cpu", "--set=data.validation=data/0.txt"]
    assert "step 2: loss" in lockstep(*evaluate, "--run-dir", endless.folder).stdout
    assert "can be written to" in lockstep("doctor", "--checkpoint-dir", "s3://runs/big").stdout

    endless.folder = tmp_path / "adopter"
    assert "--adopt-checkpoint" in endless.train(*on_s3, "steps=3", expect=2).result.stderr
    lockstep(*endless.arguments(*on_s3, "steps=3"), "--adopt-checkpoint")
    assert [row["step"] for row in endless.history()] == [3]

    endless.folder = tmp_path / "refused"
    refused = endless.train("checkpoint.dir=s3://absent/a", expect=2).result.stderr
    assert "s3://absent/a" in refused
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    refused = endless.train("checkpoint.dir=s3://runs/c", expect=2).result.stderr
    assert "AWS_SECRET_ACCESS_KEY" in refused
    assert "holds no run" in lockstep("history", endless.folder, expect=2).stderr


def test_a_run_outlasts_a_gateway_that_gives_wrong_answers(
    server, start, endless, monkeypatch, tmp_path
):
    gateway = Gateway(server.ports["s3.port"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
    cluster = start("checkpoint.dir=s3://runs/x", "faults.max_restarts=1")
    cluster.advance(1)
    cluster.wait_for(lambda: endless.events("checkpoint"))

    with gateway.refusing(404, "NoSuchBucket"):
        cluster.wait_for(lambda: len(endless.events("checkpoint_failed")) > 5)
    with gateway.refusing(400, "ExpiredToken"):
        cluster.coordinator.kill()
        cluster.wait_for(endless.recoveries)
        assert "waiting for the checkpoints' storage" in cluster.ask("status")["detail"]
    cluster.wait_for(lambda: not cluster.ask("status")["detail"])
    assert cluster.lost_hosts() == []
    with gateway.refusing(503, "SlowDown", methods=["GET"]):
        cluster.workers[0].kill()
        cluster.wait_for(lambda: "cannot run the job" in cluster.coordinator.said())
    cluster.wait_for(lambda: len(endless.recoveries()) == 2)
    cluster.stop()
    assert_undisturbed(endless)

    # An export makes its reads again and again, and each time the next one has a flipped bit.
    lockstep("export", endless.folder, tmp_path / "right")
    right = (tmp_path / "right/model.safetensors").read_bytes()
    for struck in itertools.count():
        reads = itertools.count()

        def flip(_path, byte_range, body, reads=reads, struck=struck):
            if byte_range is None or next(reads) != struck:
                return body
            return body[:-3] + bytes([body[-3] ^ 1]) + body[-2:]

        gateway.tamper = flip
        out = tmp_path / f"export-{struck}"
        assert lockstep("export", endless.folder, out).stderr.count("damaged") == 0
        assert (out / "model.safetensors").read_bytes() == right
        if next(reads) <= struck:
            break
    assert struck > 4
    gateway.shutdown()
