"""The chart's coordinator alone, with relays in place of the user's pods."""

import json
import os
import signal
import time

import pytest

from tests.deploy.pods import Release, execute, is_healthy
from tests.deploy.ranks import Ranks, pod_in_notes
from tests.deploy.test_monitoring import DASHBOARD, Prometheus
from tests.deploy.test_steward import status_of
from tests.harness import children_of, wait_until

# The steward reads the cluster every three seconds, and the record more often.
STEWARDS_ROUND = 4


@pytest.fixture
def release(kube, tmp_path, spawn):
    return Release(kube, tmp_path, spawn)


def upgrade(release, **job):
    """Returns what the notes say that the user's pod needs."""
    job = {"workload": "external", "workers": 2} | job
    values = {"job": job, "coordinator": {"ports": release.ports}}
    return pod_in_notes(release.helm_upgrade(values))


def start_steward(release):
    head = release.start("coordinator")
    wait_until(lambda: release.report().get("state") == "running")
    return head


def coordinator_pid(release):
    return release.run.endpoints()["pid"]


def test_ranks_vote_with_the_charts_credentials_and_lose_nothing_with_the_coordinator(release):
    pod = upgrade(release)
    head = start_steward(release)
    ranks = Ranks(release, pod)
    assert ranks.step()
    assert is_healthy(head.health)
    assert "refused the call" in execute(ranks, "pause", expect=2).stderr
    assert "external" in execute(head, "stop", expect=2).stderr

    os.kill(coordinator_pid(release), signal.SIGKILL)
    assert ranks.step()
    head.terminate()
    assert head.wait(60) == 0
    # The steward logs each call to the API that fails, such as one to scale workers.
    assert "trial-workers" not in head.stderr.read()
    start_steward(release)
    assert ranks.step()
    assert [row["step"] for row in release.run.history()] == [1, 2, 3]
    wait_until(lambda: release.report()["message"] == "")


def test_a_run_whose_ranks_have_finished_goes_on_when_they_come_again_also_in_a_new_pod(release):
    pod = upgrade(release)
    head = start_steward(release)

    def train_and_finish():
        ranks = Ranks(release, pod)
        assert ranks.step()
        ranks.leave()
        wait_until(lambda: status_of(head)["state"] == "done")
        time.sleep(STEWARDS_ROUND)
        assert release.report()["state"] == "running"

    train_and_finish()
    os.kill(coordinator_pid(release), signal.SIGKILL)
    train_and_finish()
    head.terminate()
    head.wait()
    head = start_steward(release)
    train_and_finish()
    assert [row["step"] for row in release.run.history()] == [1, 2, 3]


def test_the_steward_never_gives_up_on_the_coordinator(release):
    pod = upgrade(release)
    container = "/spec/template/spec/containers/0"
    limit = [{"op": "add", "path": f"{container}/args/0", "value": "--max-restarts=0"}]
    release.kubectl("patch", "deployment/trial-coordinator", "--type=json", "-p", json.dumps(limit))
    start_steward(release)
    os.kill(coordinator_pid(release), signal.SIGKILL)
    wait_until(lambda: release.report()["message"])
    assert release.report()["state"] == "running"
    assert Ranks(release, pod).step()


def test_the_steward_does_not_take_the_ranks_bad_input_for_a_refused_job(release):
    pod = upgrade(release)
    start_steward(release)
    with pytest.raises(AssertionError, match="no_such_key"):
        Ranks(release, pod).step(settings=["no_such_key=1"])
    os.kill(coordinator_pid(release), signal.SIGTERM)
    wait_until(lambda: release.report()["message"])
    assert release.report()["state"] == "running"
    assert Ranks(release, pod).step()


def test_a_changed_job_reaches_ranks_that_train_and_a_refused_one_leaves_them_going(release):
    pod = upgrade(release)
    head = start_steward(release)
    ranks = Ranks(release, pod, settings=["optimizer.clip_norm=1.5"])
    assert ranks.step()

    upgrade(release, steps=50, loss_scale={"growth_interval": 1})
    wait_until(lambda: release.run.events("job_changed"))
    scale = ranks.scaler["scale"]
    assert ranks.step()
    assert ranks.scaler["scale"] == 2 * scale
    assert status_of(head)["steps"] == 50
    assert release.run.metrics()["clip_norm"] == 1.5

    coordinator = coordinator_pid(release)
    upgrade(release, steps=50, loss_scale={"growth_factr": 4})
    assert "growth_factr" in wait_until(lambda: release.report()["refusedChange"])
    assert ranks.step()
    assert coordinator_pid(release) == coordinator


def test_the_program_may_start_again_with_more_ranks_after_an_upgrade(release):
    pod = upgrade(release)
    start_steward(release)
    ranks = Ranks(release, pod)
    assert ranks.step()
    ranks.leave()
    upgrade(release, workers=3)
    wait_until(lambda: release.run.events("job_changed"))
    assert Ranks(release, pod, count=3).step()
    assert [row["step"] for row in release.run.history()] == [1, 2]


def test_an_external_run_takes_no_workers_from_a_refused_change_to_a_job_with_them(release):
    pod = upgrade(release)
    start_steward(release)
    ranks = Ranks(release, pod)
    assert ranks.step()
    release.upgrade()
    assert "workload" in wait_until(lambda: release.report()["refusedChange"])
    release.wait_for("running", worker_pods=0)
    assert ranks.step()


def test_a_job_that_only_the_coordinator_refuses_is_shown_and_can_be_mended(release):
    upgrade(release, loss_scale={"growth_factr": 4})
    head = release.start("coordinator")
    wait_until(lambda: release.report().get("state") == "refused")
    assert "growth_factr" in release.report()["message"]
    assert children_of(head) == {}
    assert Ranks(release, upgrade(release)).step()


def test_the_dashboard_and_the_alerts_claim_nothing_that_the_run_does_not_know(release, spawn):
    prometheus = Prometheus(spawn, release.folder)
    release.ports["metrics"] = int(prometheus.target.rpartition(":")[2])
    pod = upgrade(release)
    start_steward(release)
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = {panel["title"]: panel["targets"][0]["expr"] for panel in panels}

    def shown(title):
        return prometheus.values(queries[title])

    def alerts_after_a_while():
        """Pending ones count, since they would fire if nothing changed."""
        time.sleep(3)
        return [one["labels"]["alertname"] for one in prometheus.ask("alerts")["alerts"]]

    wait_until(lambda: shown("Workers missing") == [2])
    assert alerts_after_a_while() == []

    # The scale falls from the job's to that of a program in bf16, which is no collapse.
    ranks = Ranks(release, pod, settings=["loss_scale.initial=1", "loss_scale.policy=static"])
    assert ranks.step(plain_loss="NaN")
    wait_until(lambda: shown("Step") == [1])
    assert (shown("Loss"), shown("Loss scale"), shown("Workers missing")) == ([], [1], [0])
    # The rule for a collapse looks at every 15th second.
    wait_until(lambda: ranks.step() and alerts_after_a_while() == [], 30)
    for title in ("Progress", "Since the last checkpoint", "Tokens a second"):
        assert prometheus.values(f"count({queries[title]}) or vector(0)") == [0], title
    assert (shown("Loss"), shown("Learning rate")) == ([2.5], [])

    ranks.leave()
    wait_until(lambda: prometheus.values('lockstep_state{state="done"} == 1'))
    assert shown("Workers missing") == [0]
    assert alerts_after_a_while() == []
