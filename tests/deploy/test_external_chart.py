"""What the chart renders for a coordinator alone, beside the user's own job."""

import json

import pytest
import yaml

from tests.deploy.cluster import CHART, TOP, call, helm_template, render
from tests.deploy.ranks import pod_in_notes
from tests.deploy.test_chart import apply, restricted_namespace
from tests.harness import lockstep

JOB = {"workload": "external", "workers": 4}


def job_of(objects):
    return json.loads(objects["ConfigMap", "trial-job"]["data"]["job.json"])


def notes_of(kube, name, *flags):
    return call("helm", "install", name, CHART, "--dry-run=client", *flags, env=kube).stdout


def test_the_release_has_a_coordinator_and_nothing_of_workers_or_of_the_demo(kube):
    monitoring = {"dashboard": True}
    objects = render({"job": JOB, "monitoring": monitoring, "toolbox": True})
    native = render({"monitoring": monitoring, "toolbox": True})
    assert {key for key in native.keys() ^ objects.keys() if key[0] != "Job"} == {
        ("Deployment", "trial-workers"),
        ("NetworkPolicy", "trial-workers"),
        ("PersistentVolumeClaim", "trial-shared"),
    }
    text = json.dumps(list(objects.values()))
    for word in ("trial-workers", "trial-shared", "/shared", "/opt/lockstep", "nvidia", "MEMORY"):
        assert word not in text
    restricted_namespace(kube, "alone")
    assert apply(kube, objects.values(), "alone").stdout.count("created") == len(objects)


def test_each_key_that_applies_reaches_a_job_file_that_the_coordinator_takes(tmp_path):
    given = JOB | {
        "precision": "bf16",
        "steps": 20000,  # The default of a run with workers.
        "loss_scale": {"policy": "dynamic", "growth_interval": 5_000_000},
        "optimizer": {"clip_norm": 1.5},
        "guard": {"action": "protect", "window": 64, "sigma": 4.5, "patience": 8},
        "faults": {"heartbeat_timeout": "20s", "step_timeout": "1h", "coordinator_outage": "1h"},
    }
    objects = render({"job": given})
    assert job_of(objects) == given
    (tmp_path / "job.json").write_text(objects["ConfigMap", "trial-job"]["data"]["job.json"])
    lockstep("check", "--job", tmp_path / "job.json", "--run-dir", tmp_path / "run")
    assert "steps" not in job_of(render({"job": JOB}))


def test_the_demos_keys_may_be_removed():
    removed = dict.fromkeys(["model", "data", "batch", "checkpoint", "parallel", "device", "steps"])
    assert job_of(render({"job": JOB | removed})) == job_of(render({"job": JOB}))


def test_every_value_that_cannot_apply_is_named_at_once():
    unused = {
        "coordinator.backoffLimit": 3,
        "coordinator.linger": "1m",
        "gracePeriodSeconds": 9,
        "job.checkpoint.dir": "/other",
        "job.deterministic": False,
        "job.device": "cpu",
        "job.epochs": 2,
        "job.faults.grace_period": "1m",
        "job.guard.max_rollbacks": 0,
        "job.model.from": "/model",
        "job.optimizer.lr": 1,
        "job.parallel.data": 4,
        "storage.shared.existingClaim": "mine",
        "workers.gpu": False,
        "workers.hostNetwork": True,
        "workers.image": "my-training-image",
        "workers.perPod": 8,
    }
    flags = [f"--set-json={key}={json.dumps(value)}" for key, value in unused.items()]
    said = helm_template({"job": JOB}, *flags, expect=1).stderr
    assert f"cannot apply: {', '.join(unused)}. Leave them out." in said

    retry = {"job": JOB | {"loss_scale": {"on_overflow": "retry"}}}
    assert "job.loss_scale.on_overflow is retry" in helm_template(retry, expect=1).stderr


def test_the_network_policy_admits_labelled_pods_and_the_given_peers():
    nodes = {"ipBlock": {"cidr": "192.0.2.0/24"}}
    operators = {"podSelector": {"matchLabels": {"role": "operator"}}}
    policy = {"clientsFrom": [nodes], "operatorsFrom": [operators]}
    objects = render({"job": JOB, "networkPolicy": policy})
    labelled = {"podSelector": {"matchLabels": {"lockstep/client-of": "trial"}}}
    assert objects["NetworkPolicy", "trial-coordinator"]["spec"]["ingress"][0] == {
        "ports": [{"port": 7070}],
        "from": [labelled, nodes, operators],
    }


@pytest.mark.parametrize(
    ("security", "secrets"),
    [
        ("enabled=true", {"007-credentials"}),
        ("existingSecret=mine", {"mine"}),
        ("serverSecret=server,security.clientSecret=client", {"007-credentials", "client"}),
        ("enabled=false", set()),
    ],
)
def test_the_notes_give_a_pod_the_files_that_it_reads_and_no_other(kube, security, secrets):
    values = f"--set=job.workload=external,job.workers=4,security.{security}"
    pod = pod_in_notes(notes_of(kube, "007", values).partition("NOTES:")[2])
    assert pod["metadata"]["labels"] == {"lockstep/client-of": "007"}
    (container,) = pod["spec"]["containers"]
    folders = {one["name"]: one["mountPath"] for one in container.get("volumeMounts", [])}
    files, names = set(), set()
    for volume in pod["spec"].get("volumes", []):
        for source in volume.get("projected", {"sources": [volume]})["sources"]:
            names.add(source["secret"].get("secretName") or source["secret"]["name"])
            files |= {
                f"{folders[volume['name']]}/{one['path']}" for one in source["secret"]["items"]
            }
    variables = {one["name"]: one["value"] for one in container["env"]}
    assert variables.pop("LOCKSTEP_COORDINATOR") == "lockstep-007:7070"
    assert (files, names) == (set(variables.values()), secrets)
    assert not [name for name in files if "server" in name or "operator" in name]


def test_the_example_job_is_accepted_and_has_what_the_notes_ask_for(kube):
    path, values = TOP / "deploy/torchrun-job.yaml", CHART / "examples/pytorch.yaml"
    service, job = yaml.safe_load_all(path.read_text())
    call("kubectl", "create", "namespace", "torchrun", env=kube)
    apply(kube, [service, job], "torchrun")

    asked = pod_in_notes(notes_of(kube, "first", f"--values={values}").partition("NOTES:")[2])
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["labels"] == asked["metadata"]["labels"]
    assert all(one in pod["spec"]["volumes"] for one in asked["spec"]["volumes"])
    for key, wanted in asked["spec"]["containers"][0].items():
        assert all(one in container[key] for one in wanted)
    flags = dict(word.partition("=")[::2] for word in container["args"])
    ranks = int(flags["--nnodes"]) * int(flags["--nproc-per-node"])
    assert ranks == yaml.safe_load(values.read_text())["job"]["workers"]
