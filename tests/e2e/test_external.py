"""An external workload as operators see it, with ranks that speak docs/protocol.md themselves."""

import json
import subprocess

import pytest

from tests.harness import REFERENCE, Run, free_address, lockstep, wait_until


class Rank:
    def __init__(self, spawn, address, rank, world_size=2, **start):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.relay = spawn("lockstep", "relay", "--coordinator", address, **pipes)
        self.send(start={"rank": rank, "world_size": world_size, **start})

    def send(self, **request):
        print(json.dumps(request), file=self.relay.stdin, flush=True)

    def receive(self):
        ((kind, reply),) = json.loads(self.relay.stdout.readline()).items()
        if kind != "error":
            self.scaler = reply.get("course", reply)["scaler"]
        return reply

    def vote(self, **fields):
        usual = {"squared_norm": 8, "client": {"plain_loss": 2.5}}
        self.send(
            vote={"step": self.scaler["step"] + 1, "loss_scale": self.scaler["scale"]}
            | usual
            | fields
        )


class External(Run):
    def __init__(self, folder, spawn):
        super().__init__(folder / "run", folder / "job.yaml")
        self.spawn, self.address = spawn, free_address()
        self.job.write_text("workload: external\nworkers: 2\nfaults: {heartbeat_timeout: 2s}\n")
        self.flags = ["--job", self.job, "--run-dir", self.folder]

    def serve(self):
        where = ["--listen", self.address, "--metrics-listen=127.0.0.1:0", "--lock-timeout=10s"]
        self.coordinator = self.spawn("lockstep-coordinator", *self.flags, *where)

    def start(self, **start):
        self.ranks = [Rank(self.spawn, self.address, rank, **start) for rank in range(2)]
        return [rank.receive() for rank in self.ranks]

    def step(self, **fields_of_rank_one):
        self.ranks[0].vote()
        self.ranks[1].vote(**fields_of_rank_one)
        first, second = (rank.receive() for rank in self.ranks)
        assert first == second
        return first

    def finish(self):
        for rank in self.ranks:
            rank.send(leave=True)
            assert rank.relay.wait() == 0

    def command(self, *words, expect=0):
        return lockstep(*words, "--run-dir", self.folder, expect=expect)

    def status(self):
        return json.loads(self.command("status", "--json").stdout)


@pytest.fixture
def external(tmp_path, spawn):
    run = External(tmp_path, spawn)
    run.serve()
    run.start()
    return run


def test_status_history_explain_and_metrics(external):
    assert external.step()["grad_norm"] == 4
    skip = external.step(nonfinite_after_reduction=["bad\x1b[2Jname"])
    assert (skip["apply"], skip["course"]["scaler"]["scale"]) == (False, 32768)

    status = external.status()
    assert (status["workload"], status["state"], status["skipped"]) == ("external", "training", 1)
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1]
    text = external.command("status").stdout
    assert "2, 1 skipped" in text
    assert "checkpoint" not in text
    assert (
        r"on rank 1 in bad\x1B[2Jname".lower()
        in lockstep("history", external.folder).stdout.lower()
    )
    assert "gradient_overflow" in lockstep("explain", "2", "--coordinator", external.address).stdout
    metrics = external.metrics()
    assert (metrics["loss_scale"], metrics["loss"]) == (32768, 2.5)
    assert metrics['nonfinite_origin_total{rank="1"}'] == 1
    assert "checkpoint_timestamp_seconds" not in metrics

    external.finish()
    assert external.status()["state"] == "done"
    lockstep("history", external.folder, "--tensorboard", external.folder / "board")
    external.start()
    assert external.step()["step"] == 3


def test_a_pause_holds_the_decision_through_a_new_coordinator(external):
    external.step()
    external.command("pause")
    for rank in external.ranks:
        rank.vote()
    external.command("set", "optimizer.clip_norm=1")
    external.coordinator.kill()
    external.serve()
    wait_until(lambda: external.status()["workers_connected"] == 2)
    assert (external.status()["state"], external.status()["step"]) == ("paused", 1)
    external.command("resume")
    for rank in external.ranks:
        assert rank.receive()["clip_coefficient"] == pytest.approx(0.25)


def test_a_scale_that_an_operator_sets_outranks_the_checkpoint_until_it_is_used(external):
    saved = external.step()["course"]["scaler"]
    external.command("set", "loss_scale.current=512")
    decision = external.step(nonfinite_after_reduction=["weight"])
    assert (decision["loss_scale"], decision["course"]["scaler"]["scale"]) == (65536, 512)
    for expected in (512, 65536):
        external.finish()
        assert external.start(restored=saved)[0]["scaler"]["scale"] == expected
        external.step()


def test_of_the_program_and_an_operator_the_last_to_change_a_key_decides_it(external):
    def clip_norm_with(*settings):
        external.finish()
        return external.start(settings=settings)[0]["clip_norm"]

    assert clip_norm_with("optimizer.clip_norm=2") == 2
    external.command("set", "optimizer.clip_norm=3")
    external.coordinator.kill()
    external.serve()
    external.step()
    assert clip_norm_with("optimizer.clip_norm=2") == 3
    assert clip_norm_with("optimizer.clip_norm=4") == 4
    assert clip_norm_with() == 0

    saved = external.step()["course"]["scaler"] | {"growth_factor": 4}
    external.command("set", "loss_scale.growth_interval=7")
    external.finish()
    scaler = external.start(restored=saved)[0]["scaler"]
    assert (scaler["growth_factor"], scaler["growth_interval"]) == (4, 7)


@pytest.mark.parametrize("live", [True, False])
def test_commands_that_cannot_apply_are_refused_by_name(external, tmp_path, live):
    external.step()
    if not live:
        external.coordinator.kill()
        external.coordinator.wait()
    for words in (["stop"], ["checkpoint"], ["rollback", "0"], ["set", "optimizer.lr=1"]):
        assert "does not apply to workload: external" in external.command(*words, expect=2).stderr
    for verb in ("export", "fork"):
        refusal = lockstep(verb, external.folder, tmp_path / "out", expect=2).stderr
        assert "does not apply to workload: external" in refusal
    assert "cannot be set in mid-run" in external.command("set", "workers=3", expect=2).stderr
    for words in (["train", "--run-dir", tmp_path / "other"], ["plan"], ["eval"]):
        assert "external" in lockstep(words[0], external.job, *words[1:], expect=2).stderr
    assert len(external.history()) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "workers is missing"),
        ("workers: 2\nmodel: {from: m}", "job.yaml:3: model does not apply to workload: external"),
        (
            "workers: 2\nguard:\n  max_rollbacks: 1",
            "job.yaml:4: guard.max_rollbacks does not apply",
        ),
        ("workers: 2\nloss_scale: {on_overflow: retry}", "no step can be computed again"),
        ("workers: 2\nworkload: native", "appears twice"),
    ],
)
def test_keys_that_cannot_apply_are_refused_by_name(tmp_path, spawn, keys, message):
    run = External(tmp_path, spawn)
    run.job.write_text(f"workload: external\n{keys}\n")
    assert message in lockstep("check", *run.flags, expect=2).stderr


def test_the_two_workloads_refuse_each_others_ranks_and_folders(external, tmp_path, spawn):
    worker = spawn("lockstep-worker", "--coordinator", external.address)
    assert "takes no lockstep-worker" in worker.communicate(timeout=30)[1]
    refusal = lockstep(
        "check", "--job", REFERENCE / "gpt2/job.json", "--run-dir", external.folder, expect=2
    )
    assert "holds a run with workload: external" in refusal.stderr

    native, address = Run(tmp_path / "native"), free_address()
    spawn("lockstep-coordinator", *native.coordinator_arguments(address))
    assert "one for Lockstep's own workers" in Rank(spawn, address, 0).receive()["message"]
    hosting = lockstep("relay", "--run-dir", native.folder, input="", expect=2)
    assert "holds a run of Lockstep's own workers" in hosting.stdout


def test_a_second_job_is_turned_away_and_the_first_goes_on(external, spawn):
    assert "has workers: 2" in Rank(spawn, external.address, 0, world_size=3).receive()["message"]
    strays = [Rank(spawn, external.address, rank) for rank in range(2)]
    assert all("is in use by rank 0" in stray.receive()["message"] for stray in strays)
    assert external.step()["apply"]


def test_a_rank_that_never_starts_is_named(external, spawn):
    external.finish()
    alone = Rank(spawn, external.address, 0, settings=["faults.step_timeout=500ms"])
    assert "rank 1 did not start in 500ms" in alone.receive()["message"]
    Rank(spawn, external.address, 0, world_size=3).receive()
    assert ["turned away" in event["message"] for event in external.events("loss")] == [True] * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step": 7}, "step 7 is not open"),
        ({"loss_scale": 2}, "its loss scale is 2, not 65536"),
        ({"squared_norm": -1}, "negative norm"),
        ({"client": {"clip_norm": 1}}, "differ in the norms that they clip to"),
        ({"norm": 1}, "broke the protocol"),
    ],
)
def test_a_vote_that_cannot_count_names_its_rank(external, fields, message):
    external.ranks[0].vote()
    external.ranks[1].vote(**fields)
    told = external.ranks[0].receive()["message"]
    assert "rank 1 (pid" in told
    assert message in told
    assert external.history() == []
