"""The chart's pods as local processes, with the steward against a real API server."""

import json
import os
import shutil
import signal
import socket

import pytest

from tests.deploy.pods import Release, execute, is_healthy
from tests.harness import children_of, lockstep, wait_until


@pytest.fixture
def release(kube, tmp_path, spawn):
    return Release(kube, tmp_path, spawn)


@pytest.fixture
def silent_s3(release):
    """Gives the pods an S3 server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        release.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "key",
            "AWS_REGION": "us-east-1",
        }
        yield


def status_of(head):
    return json.loads(execute(head, "status", "--json").stdout)


def trains_on(head):
    """Waits for a step that is newer than any so far."""
    step = status_of(head)["step"]
    wait_until(lambda: status_of(head)["step"] > step)


def begin(release, job=None):
    release.upgrade(job)
    head, workers = release.start("coordinator"), release.start("workers")
    release.wait_for("running", worker_pods=1)
    trains_on(head)
    return head, workers


def test_the_pods_train_with_tls_through_kills_and_free_the_workers_at_the_end(release):
    head, workers = begin(release, {"steps": 10**6})
    assert is_healthy(head.health)
    assert is_healthy(workers.health)
    assert "refused the call" in execute(workers, "stop", expect=2).stderr
    assert "knows this token as a worker's" in execute(workers, "doctor").stdout
    lockstep("status", "--coordinator", f"127.0.0.1:{release.ports['grpc']}", expect=1)

    for count, pod in enumerate((workers, head), 1):
        os.kill(next(iter(children_of(pod))), signal.SIGKILL)
        wait_until(lambda count=count: len(release.run.recoveries()) == count)
    assert release.run.recoveries() == [("worker_lost", 0), ("coordinator_restart", 0)]

    execute(head, "pause")
    steps = status_of(head)["step"] + 3
    release.upgrade({"steps": steps})
    wait_until(lambda: release.run.events("job_changed") and status_of(head)["state"] == "paused")
    execute(head, "resume")
    report = release.wait_for("done", worker_pods=0)
    assert report["message"].startswith(f"done: {steps} steps")
    assert release.get("configmap/trial-status")["metadata"]["labels"]["lockstep/state"] == "done"
    assert (head.poll(), workers.poll()) == (None, None)
    assert list((release.folder / "trial-shared/checkpoints").glob(f"step-{steps:08}-*/manifest*"))


def test_a_rollback_starts_a_run_that_is_done_again(release):
    release.upgrade({"steps": 6})
    head = release.start("coordinator")
    release.start("workers")
    release.wait_for("done", worker_pods=0)

    execute(head, "rollback", "3", "--skip", "2", "--set", "steps=7")
    wait_until(lambda: release.report()["message"].startswith("done: 7 steps"))
    assert [row["batch"] for row in release.run.history()] == [1, 2, 3, 6, 7, 8, 9]


def test_a_refused_change_leaves_the_run_going_also_in_a_new_pod(release):
    head, _ = begin(release)
    coordinator = release.run.endpoints()["pid"]
    release.upgrade({"seed": 5, "batch": {"global": 8}, "parallel": {"data": 8}})
    why = wait_until(lambda: release.report()["refusedChange"])
    assert "cannot follow" in why
    trains_on(head)
    assert release.run.endpoints()["pid"] == coordinator
    assert release.run.recoveries() == []

    head.terminate()
    assert head.wait(60) == 0
    head = release.start("coordinator")
    wait_until(release.run.recoveries)
    trains_on(head)
    assert release.wait_for("running", worker_pods=1)["refusedChange"] == why

    release.kubectl("scale", "deployment/trial-workers", "--replicas=0")
    release.wait_for("running", worker_pods=1)

    # The pods hold the recorded job's ranks, however many workers each has.
    release.upgrade({"seed": 5, "batch": {"global": 8}, "parallel": {"data": 8}}, perPod=1)
    release.wait_for("running", worker_pods=2)

    release.upgrade(standbys=3)
    release.wait_for("running", worker_pods=3)
    wait_until(lambda: release.report()["refusedChange"] == "")


def test_a_new_pod_checks_a_change_that_only_the_check_refuses(release):
    head, _ = begin(release)
    head.terminate()
    head.wait()
    release.upgrade({"steps": 10**7}, resources={"limits": {"memory": "1Mi"}})
    head = release.start("coordinator")
    assert "their limit" in wait_until(lambda: release.report()["refusedChange"])
    trains_on(head)
    assert release.run.events("job_changed") == []


def test_a_new_pod_with_the_same_job_starts_one_coordinator_unless_the_record_is_gone(release):
    head, _ = begin(release)
    head.terminate()
    head.wait()
    head = release.start("coordinator")
    wait_until(release.run.recoveries)
    trains_on(head)
    assert release.run.recoveries() == [("coordinator_restart", 0)]

    head.terminate()
    head.wait()
    shutil.rmtree(release.run.folder)
    release.start("coordinator")
    assert "--adopt-checkpoint" in release.wait_for("refused", worker_pods=0)["message"]


def test_a_run_that_finishes_during_a_check_is_done_and_frees_its_workers(release, silent_s3):
    head, _ = begin(release)
    execute(head, "pause")
    steps = status_of(head)["step"] + 3
    release.upgrade({"steps": steps})
    wait_until(lambda: release.run.events("job_changed") and status_of(head)["state"] == "paused")
    release.upgrade({"steps": steps, "checkpoint": {"dir": "s3://bucket/run"}})
    wait_until(lambda: "lockstep" in children_of(head).values())
    execute(head, "resume")
    assert release.wait_for("done", worker_pods=0)["refusedChange"]


def test_a_check_that_hangs_holds_up_neither_a_coordinator_nor_undoes_a_stop(release, silent_s3):
    head, _ = begin(release)
    execute(head, "checkpoint")
    release.upgrade({"checkpoint": {"dir": "s3://bucket/run"}})
    wait_until(lambda: "lockstep" in children_of(head).values())
    os.kill(release.run.endpoints()["pid"], signal.SIGKILL)
    wait_until(release.run.recoveries)
    trains_on(head)

    # Nor does the Secret's loss keep the workers' pods.
    release.kubectl("delete", "secret/trial-credentials")
    execute(head, "stop")
    stopped = release.wait_for("stopped", worker_pods=0)
    release.kubectl("scale", "deployment/trial-workers", "--replicas=4")
    assert release.wait_for("stopped", worker_pods=0) == stopped


def test_a_stopped_run_stays_so_in_a_new_pod_and_goes_on_after_an_upgrade(release):
    head, _ = begin(release)
    execute(head, "stop")
    stopped = release.wait_for("stopped", worker_pods=0)
    head.kill()
    head.wait()

    # The new steward shows that it has taken over by undoing this.
    release.kubectl("scale", "deployment/trial-workers", "--replicas=4")
    head = release.start("coordinator")
    assert release.wait_for("stopped", worker_pods=0) == stopped
    assert children_of(head) == {}

    release.upgrade()
    release.wait_for("running", worker_pods=1)
    trains_on(head)


def test_a_job_without_room_is_refused_and_takes_no_workers_until_it_is_mended(release):
    release.upgrade({"parallel": {"tensor": 5}})
    head = release.start("coordinator")
    assert "parallel.tensor is 5" in release.wait_for("refused", worker_pods=0)["message"]
    head.terminate()
    head.wait()

    release.upgrade(resources={"limits": {"memory": "1Mi"}})
    head = release.start("coordinator")
    wait_until(lambda: "their limit is 1.0 MB" in release.report()["message"])
    assert release.report()["state"] == "refused"


def test_a_run_whose_workers_never_come_fails_after_the_backoff_limit(release):
    release.upgrade({"faults": {"step_timeout": "1s"}}, {"backoffLimit": 1})
    release.start("coordinator")
    message = release.wait_for("failed", worker_pods=0)["message"]
    assert "after 1 restarts" in message
    assert "only 0 of 2 workers joined" in message
    assert len(release.run.events("end")) == 2


def test_an_upgrade_keeps_the_credentials_and_emptying_the_secret_replaces_them(release):
    head, _ = begin(release)

    def secret():
        return release.get("secret/trial-credentials").get("data", {})

    first = secret()
    release.upgrade()
    assert secret() == first
    empty = '[{"op": "remove", "path": "/data"}]'
    release.kubectl("patch", "secret/trial-credentials", "--type=json", "-p", empty)
    second = wait_until(secret)
    assert second.keys() == first.keys()
    assert not set(second.values()) & set(first.values())
    release.start("workers")
    wait_until(lambda: len(release.run.events("join")) == 4)
    trains_on(head)
    assert release.run.recoveries() == []
