"""The chart, against a real API server, and as processes."""

import contextlib
import json
import os
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.cluster import (
    CHART,
    CPU,
    TOP,
    Pod,
    call,
    example_files,
    free_port,
    helm_template,
    render,
)
from tests.harness import PROGRAMS, Run, free_address, lockstep, wait_until

MONITORED = {"monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True}}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    """The environment in which kubectl and helm reach an API server on loopback."""
    folder = tmp_path_factory.mktemp("kube")
    store, peers, port = f"http://{free_address()}", f"http://{free_address()}", free_port()
    call("openssl", "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("admin-token,admin,admin,system:masters\n")
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
    ]
    server += [
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
    ]
    server += [f"--token-auth-file={folder}/tokens", "--service-account-issuer=https://localhost"]
    server += [
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
    ]
    server += [
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
    ]
    config = {
        "clusters": [
            {
                "name": "it",
                "cluster": {
                    "server": f"https://127.0.0.1:{port}",
                    "certificate-authority": f"{folder}/apiserver.crt",
                },
            }
        ],
        "users": [{"name": "it", "user": {"token": "admin-token"}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "config").write_text(json.dumps(config))
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "KUBECONFIG": str(folder / "config"),
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, server):
            process = stack.enter_context(subprocess.Popen(command, stderr=log, env=environment))
            stack.callback(process.kill)
        ready = ["kubectl", "get", "--raw=/readyz"]
        wait_until(
            lambda: (
                subprocess.run(ready, env=environment, capture_output=True, check=False).returncode
                == 0
            ),
            120,
        )
        yield environment


def restricted_namespace(kube, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    apply(
        kube,
        [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}],
        name,
    )


def apply(kube, objects, namespace, expect=0):
    command = [
        "kubectl",
        "apply",
        "--validate=strict",
        "--warnings-as-errors",
        "-n",
        namespace,
        "-f",
        "-",
    ]
    return call(*command, input="\n".join(map(json.dumps, objects)), env=kube, expect=expect)


@pytest.mark.parametrize(("namespace", "flags"), [("gpu", []), ("cpu", CPU)])
def test_the_api_server_accepts_the_chart_and_its_pods(kube, namespace, flags):
    restricted_namespace(kube, namespace)
    objects = render({"monitoring": {"dashboard": True}, "toolbox": True}, *flags)
    # Pod Security is enforced on pods alone, and no controller runs here to make them.
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": one["spec"]["template"]["spec"],
        }
        for (kind, name), one in objects.items()
        if kind == "Job"
    ]
    assert (
        apply(kube, [*objects.values(), *pods], namespace).stdout.count("created")
        == len(objects) + 2
    )
    assert ("nvidia.com/gpu" in json.dumps(pods)) == (namespace == "gpu")

    pod = pods[0] | {"metadata": {"name": "bad"}}
    assert (
        "PodSecurity"
        in apply(kube, [pod | {"spec": pod["spec"] | {"hostPID": True}}], namespace, 1).stderr
    )
    assert (
        "unknown field"
        in apply(kube, [pod | {"spec": pod["spec"] | {"typo": 1}}], namespace, 1).stderr
    )


def test_an_upgrade_replaces_the_jobs_and_keeps_the_credentials_and_volumes(kube):
    def get(kind):
        items = json.loads(
            call(
                "kubectl",
                "get",
                kind,
                "-n",
                "life",
                "-l",
                "app.kubernetes.io/name=lockstep",
                "-o",
                "json",
                env=kube,
            ).stdout
        )["items"]
        return {
            item["metadata"]["name"]: item.get("data")
            for item in items
            if "deletionTimestamp" not in item["metadata"]
        }

    restricted_namespace(kube, "life")
    call("helm", "install", "trial", CHART, "-n", "life", env=kube)
    secrets = get("secrets")
    call("helm", "upgrade", "trial", CHART, "-n", "life", "--set", "job.steps=30000", env=kube)
    assert set(get("jobs")) == {"trial-coordinator-2", "trial-workers-2"}
    assert get("secrets") == secrets != {}
    call("helm", "uninstall", "trial", "-n", "life", env=kube)
    assert (get("jobs"), set(get("pvc"))) == ({}, {"trial-record", "trial-shared"})


def test_the_job_outlives_the_workers_that_the_run_can_do_without():
    parallel = {"tensor": 2, "data": 4, "zero": 1, "zero_group": 2}
    for min_data, spare in ((None, 1), (2, 5)):
        job = {"parallel": parallel | {"min_data": min_data}, "faults": {"shrink_after": "30s"}}
        spec = render({"job": job, "workers": {"standbys": 1}})["Job", "trial-workers-1"]["spec"]
        assert (spec["completions"], spec["maxFailedIndexes"]) == (9, spare)


def test_the_workers_follow_from_the_job_and_text_stays_text():
    odd = '/shared/a: "b" {{ .Values }} $(HOME)\n#c'
    job = {"parallel": {"tensor": 2, "pipeline": 3}, "steps": 5_000_000, "data": {"train": odd}}
    workers = {"standbys": 1, "nccl": {"NCCL_BUFFSIZE": 8388608, "NCCL_IB_HCA": "^a:1,$(b)"}}
    objects = render({"job": job, "workers": workers})
    spec = objects["Job", "trial-workers-1"]["spec"]
    assert spec["parallelism"] == spec["completions"] == 2 * 3 * 2 + 1
    variables = {
        one["name"]: one.get("value") for one in spec["template"]["spec"]["containers"][0]["env"]
    }
    assert (variables["NCCL_BUFFSIZE"], variables["NCCL_IB_HCA"]) == ("8388608", "^a:1,$$(b)")
    text = objects["ConfigMap", "trial-job"]["data"]["job.json"]
    assert '"steps": 5000000' in text
    assert json.loads(text)["data"]["train"] == odd


def test_checkpoints_on_s3_and_their_credentials_reach_every_pod():
    key = {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "s3", "key": "id"}}}
    checkpoint = {"dir": "s3://bucket/first", "every": "30m"}
    values = {"job": {"checkpoint": checkpoint}, "env": [key]}
    objects = render(values)
    job = json.loads(objects["ConfigMap", "trial-job"]["data"]["job.json"])
    assert checkpoint.items() <= job["checkpoint"].items()
    pods = [
        objects["Job", f"trial-{part}-1"]["spec"]["template"] for part in ("coordinator", "workers")
    ]
    pods.append(render(values | {"toolbox": True})["Pod", "trial-toolbox"])
    assert all(key in pod["spec"]["containers"][0]["env"] for pod in pods)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"job": {"paralel": {}}}, "paralel"),
        ({"job": {"parallel": {"data": 0}}}, "parallel/data"),
        ({"workers": {"gpu": False}}, "values-cpu.yaml"),
        ({"job": {"faults": {"grace_period": "1m"}}}, "gracePeriodSeconds"),
    ],
)
def test_bad_values_are_refused_by_name(values, message):
    assert message in helm_template(values, expect=1).stderr


def test_the_schema_allows_every_key_of_the_job_file():
    def check(schema, message, prefix):
        for field in message.fields:
            if schema.get("additionalProperties") is False:
                assert field.name in schema["properties"], prefix + field.name
            if field.message_type and field.name in schema.get("properties", {}):
                check(
                    schema["properties"][field.name], field.message_type, f"{prefix}{field.name}."
                )

    schema = json.loads((CHART / "values.schema.json").read_text())
    check(schema["properties"]["job"], grpc.protos("proto/job.proto").JobSpec.DESCRIPTOR, "job.")


def test_the_rules_and_the_dashboard_are_this_runs_own(tmp_path):
    objects = render(MONITORED, "--namespace=ml")
    (endpoint,) = objects["PodMonitor", "trial-coordinator"]["spec"]["podMetricsEndpoints"]
    job = endpoint["relabelings"][0]["replacement"]
    rules = objects["PrometheusRule", "trial-alerts"]["spec"]
    assert all(
        f'job="{job}"' in rule["expr"] and '=~"lockstep' not in rule["expr"]
        for rule in rules["groups"][0]["rules"]
    )
    (tmp_path / "rules").write_text(json.dumps(rules))
    call("promtool", "check", "rules", tmp_path / "rules")
    (board,) = map(json.loads, objects["ConfigMap", "trial-dashboard"]["data"].values())
    assert board["title"] == "Lockstep: ml/trial"
    assert board["panels"] == json.loads((CHART / "files/dashboard.json").read_text())["panels"]


def test_the_pods_train_with_tls_through_a_restart_and_complete(tmp_path, spawn):
    ports = {"grpc": free_port(), "metrics": free_port()}
    values = {
        "job": {"steps": 150, "checkpoint": {"every_steps": 20}},
        "coordinator": {"ports": ports, "linger": "4s"},
    }
    objects = render(values, *CPU)
    head, worker = (
        Pod(objects, f"trial-{role}-1", tmp_path) for role in ("coordinator", "workers")
    )
    workers = [
        worker.start(spawn) for _ in range(objects["Job", "trial-workers-1"]["spec"]["parallelism"])
    ]
    coordinator = head.start(spawn)
    run = Run(tmp_path / "trial-record/run")
    run.wait_for_step(25)
    for process in (coordinator, *workers):
        with grpc.insecure_channel(process.health, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=10
            )
        assert reply.status == reply.SERVING

    def execute(pod, *arguments, expect=0):
        return call(PROGRAMS / "lockstep", *arguments, env=pod.environment, expect=expect)

    workers.pop().kill()
    assert json.loads(execute(head, "status", "--json").stdout)["steps"] == 150
    assert "refused the call" in execute(worker, "stop", expect=2).stderr
    assert "knows this token as a worker's" in execute(worker, "doctor").stdout
    lockstep("status", "--coordinator", f"127.0.0.1:{ports['grpc']}", expect=1)
    workers.append(worker.start(spawn))
    assert [process.wait(120) for process in workers] == [0, 0]
    late = worker.start(spawn)
    assert [late.wait(30), coordinator.wait(30)] == [0, 0]
    assert (len(run.history()), run.recoveries()[0][0]) == (150, "worker_lost")
    assert list((tmp_path / "trial-shared/checkpoints").glob("step-00000150-*/manifest.json"))


def test_compose_accepts_its_file_and_finds_all_that_it_mounts(tmp_path):
    config = call(
        "docker-compose", "-f", TOP / "deploy/compose/compose.yaml", "config", "--format=json"
    )
    for service in json.loads(config.stdout)["services"].values():
        assert all(
            os.path.isfile(one["source"]) for one in service["volumes"] if one["type"] == "bind"
        )
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in (TOP / "deploy/Dockerfile").read_text()
    text = (TOP / "deploy/compose/job.yaml").read_text()
    for in_image, source in example_files().items():
        text = text.replace(in_image, str(source))
    job = tmp_path / "job.yaml"
    job.write_text(text)
    places = [f"checkpoint.dir={tmp_path}/shared"]
    assert len(Run(tmp_path / "run", job).train(*places, "steps=2").history()) == 2
