"""What the chart renders, and what a real API server makes of it."""

import json
import os
import tomllib

import grpc
import pytest
import yaml

from tests.deploy.cluster import CHART, CPU, TOP, call, example_files, helm_template, pod_of, render
from tests.harness import Run, lockstep

MONITORED = {"monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True}}
ROLES = ("coordinator", "workers")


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


def container_of(objects, role):
    return pod_of(objects, role)["spec"]["containers"][0]


@pytest.mark.parametrize(("namespace", "flags"), [("gpu", []), ("cpu", CPU)])
def test_the_api_server_accepts_the_chart_and_its_pods(kube, namespace, flags):
    restricted_namespace(kube, namespace)
    objects = render({"monitoring": {"dashboard": True}, "toolbox": True}, *flags)
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]}
        for (kind, name), one in objects.items()
        if kind in ("Deployment", "Job") and (template := one["spec"]["template"])
    ]
    created = apply(kube, [*objects.values(), *pods], namespace).stdout.count("created")
    assert created == len(objects) + 3
    assert ("nvidia.com/gpu" in json.dumps(pods)) == (namespace == "gpu")
    # The chart was rendered with no word of this namespace.
    account = pod_of(objects, "coordinator")["spec"]["serviceAccountName"]
    as_steward = [f"--as=system:serviceaccount:{namespace}:{account}", f"--namespace={namespace}"]
    call("kubectl", "get", "configmap/trial-job", *as_steward, env=kube)

    pod = pods[0] | {"metadata": {"name": "bad"}}
    assert (
        "PodSecurity"
        in apply(kube, [pod | {"spec": pod["spec"] | {"hostPID": True}}], namespace, 1).stderr
    )
    assert (
        "unknown field"
        in apply(kube, [pod | {"spec": pod["spec"] | {"typo": 1}}], namespace, 1).stderr
    )


@pytest.mark.parametrize("example", sorted(path.stem for path in (CHART / "examples").iterdir()))
def test_each_example_is_accepted_and_its_job_can_be_planned(kube, example, tmp_path):
    objects = render({}, f"--values={CHART}/examples/{example}.yaml")
    call("kubectl", "create", "namespace", example, env=kube)
    apply(kube, objects.values(), example)
    job = tmp_path / "job.json"
    job.write_text(objects["ConfigMap", "trial-job"]["data"]["job.json"])
    if ("Deployment", "trial-workers") in objects:
        lockstep("plan", job, "--set", f"model.from={TOP}/bench/qwen2.5-0.5b")
    else:
        lockstep("check", "--job", job, "--run-dir", tmp_path / "run")


def test_helm_keeps_the_first_releases_credentials_and_the_volumes(kube, tmp_path):
    def get(kind):
        listing = call("kubectl", "get", kind, "-n", "life", "-o", "json", env=kube).stdout
        return {item["metadata"]["name"]: item for item in json.loads(listing)["items"]}

    # That release's chart rendered the Secret's data itself.
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "trial-credentials"}}
    data = {"worker-token": "dG9rZW4="}
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/secret.yaml").write_text(yaml.dump(secret | {"data": data}))
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: lockstep, version: 0.1.0}")
    restricted_namespace(kube, "life")
    call("helm", "install", "trial", tmp_path, "-n", "life", env=kube)
    call("helm", "upgrade", "--no-hooks", "trial", CHART, "-n", "life", env=kube)
    assert get("secrets")["trial-credentials"]["data"] == data
    for policy in ("Always", "Never"):
        changes = f"--set=toolbox=true,imagePullPolicy={policy}"
        call("helm", "upgrade", "--no-hooks", "trial", CHART, changes, "-n", "life", env=kube)
        assert [
            pod["spec"]["containers"][0]["imagePullPolicy"] for pod in get("pods").values()
        ] == [policy]
    call("helm", "uninstall", "trial", "-n", "life", env=kube)
    assert (get("deployments"), set(get("pvc"))) == ({}, {"trial-record", "trial-shared"})


def test_rendering_twice_gives_the_same_manifests():
    assert helm_template(MONITORED).stdout == helm_template(MONITORED).stdout


@pytest.mark.parametrize(
    ("values", "restarted"),
    [
        (MONITORED | {"networkPolicy": {"enabled": False}}, set()),
        ({"job": {"steps": 5, "parallel": {"data": 4}}, "workers": {"standbys": 1}}, set()),
        ({"workers": {"image": "other"}}, {"workers"}),
        ({"coordinator": {"image": "other"}}, {"coordinator"}),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_concerns(values, restarted):
    before, after = render({}), render(values, "--is-upgrade")
    assert {role for role in ROLES if pod_of(before, role) != pod_of(after, role)} == restarted


def test_the_chart_its_images_and_the_programs_are_of_one_release():
    release = lockstep("--version").stdout.split()[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    package = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    images = [
        container_of(render({}, *flags), role)["image"] for role in ROLES for flags in ([], CPU)
    ]
    tags = {image.partition(":")[2] for image in images}
    assert {chart["version"], chart["appVersion"], package["version"], *tags} == {release}


@pytest.mark.parametrize(
    ("workers", "count", "gpus"),
    [
        ({}, 1, {"nvidia.com/gpu": 1}),
        (
            {"resources": {"limits": {"nvidia.com/gpumem": 900}}},
            1,
            {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 900},
        ),
        ({"perPod": 8}, 8, {"nvidia.com/gpu": 8}),
        ({"resources": {"limits": {"nvidia.com/gpu": "8"}}}, 8, {"nvidia.com/gpu": 8}),
        ({"resources": {"requests": {"nvidia.com/gpu": 4}}}, 4, {"nvidia.com/gpu": 4}),
        (
            {"resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}},
            1,
            {"nvidia.com/mig-1g.5gb": 1},
        ),
    ],
)
def test_a_pod_has_a_gpu_and_memory_for_each_of_its_workers(workers, count, gpus):
    objects = render({"job": {"parallel": {"tensor": 2, "data": 8}}, "workers": workers})
    container = container_of(objects, "workers")
    assert f"--count={count}" in container["args"]
    assert container["resources"]["limits"] == gpus
    assert container["resources"]["requests"]["memory"] == f"{16 * count}Gi"
    assert pod_of(objects, "workers")["spec"]["volumes"][0]["emptyDir"]["sizeLimit"] == f"{count}Gi"
    assert objects["ConfigMap", "trial-job"]["data"]["perPod"] == str(count)


@pytest.mark.parametrize("role", ROLES)
def test_pod_settings_are_passed_through(role):
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    plain = {
        "priorityClassName": "high",
        "runtimeClassName": "nvidia",
        "schedulerName": "volcano",
        "serviceAccountName": "007",
        "hostNetwork": True,
        "topologySpreadConstraints": [spread],
    }
    odd = 'a: "b" {{ .Values }} $(HOME)\n#c'
    removed = {"fsGroup": None, "runAsGroup": ""}
    context = removed | {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
    given = plain | {"podLabels": {"team": "1"}, "podAnnotations": {"note": odd}}
    objects = render({role: given | {"securityContext": context, "extraArgs": [odd]}})
    pod, container = pod_of(objects, role), container_of(objects, role)
    assert plain.items() <= pod["spec"].items()
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["annotations"]) == (
        "1",
        {"note": odd},
    )
    assert container["args"][-1] == odd.replace("$", "$$")
    assert {"runAsUser": 0, "runAsNonRoot": False}.items() <= pod["spec"]["securityContext"].items()
    assert not {*removed, "capabilities"} & pod["spec"]["securityContext"].keys()
    assert container["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    (subject,) = objects["RoleBinding", "trial-steward"]["subjects"]
    assert subject["name"] == pod_of(objects, "coordinator")["spec"]["serviceAccountName"]
    grpc_rule = objects["NetworkPolicy", "trial-coordinator"]["spec"]["ingress"][0]
    assert ("from" in grpc_rule) == (role == "coordinator")


def test_a_worker_gets_only_its_own_part_of_cert_managers_secrets():
    objects = render({"security": {"serverSecret": "server", "clientSecret": "client"}})

    def files(role):
        volumes = {one["name"]: one for one in pod_of(objects, role)["spec"]["volumes"]}
        return {
            f"/tls/{item['path']}": (source["secret"]["name"], item["key"])
            for source in volumes["tls"]["projected"]["sources"]
            for item in source["secret"]["items"]
        }

    variables = {one["name"]: one.get("value") for one in container_of(objects, "workers")["env"]}
    assert files("workers") == {
        variables["LOCKSTEP_TLS_CA"]: ("client", "ca.crt"),
        variables["LOCKSTEP_TLS_CERT"]: ("client", "tls.crt"),
        variables["LOCKSTEP_TLS_KEY"]: ("client", "tls.key"),
    }
    flags = dict(word.partition("=")[::2] for word in container_of(objects, "coordinator")["args"])
    assert files("coordinator")[flags["--tls-key"]] == ("server", "tls.key")
    assert "operator-token" not in json.dumps(pod_of(objects, "workers"))


def test_epochs_replace_the_default_steps():
    assert '"steps": 20000' in render({})["ConfigMap", "trial-job"]["data"]["job.json"]
    objects = render({"job": {"epochs": 1.5, "lora": {"rank": 8}}})
    job = json.loads(objects["ConfigMap", "trial-job"]["data"]["job.json"])
    assert (job["epochs"], job["lora"], "steps" in job) == (1.5, {"rank": 8}, False)


def test_the_workers_follow_from_the_job_and_text_stays_text():
    odd = '/shared/a: "b" {{ .Values }} $(HOME)\n#c'
    job = {"parallel": {"tensor": 2, "pipeline": 3}, "steps": 5_000_000, "data": {"train": odd}}
    workers = {"standbys": 1, "nccl": {"NCCL_BUFFSIZE": 8388608, "NCCL_IB_HCA": "^a:1,$(b)"}}
    objects = render({"job": job, "workers": workers})
    wanted = objects["ConfigMap", "trial-job"]["data"]
    assert (wanted["ranks"], wanted["standbys"]) == (str(2 * 3 * 2), "1")
    variables = {one["name"]: one.get("value") for one in container_of(objects, "workers")["env"]}
    assert (variables["NCCL_BUFFSIZE"], variables["NCCL_IB_HCA"]) == ("8388608", "^a:1,$$(b)")
    text = objects["ConfigMap", "trial-job"]["data"]["job.json"]
    assert '"steps": 5000000' in text
    assert json.loads(text)["data"]["train"] == odd


def test_checkpoints_on_s3_and_their_credentials_reach_every_pod():
    key = {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "s3", "key": "id"}}}
    checkpoint = {"dir": "s3://bucket/first", "every": "30m"}
    values = {
        "job": {"checkpoint": checkpoint},
        "env": [key],
        "storage": {"shared": {"enabled": False}},
    }
    objects = render(values)
    job = json.loads(objects["ConfigMap", "trial-job"]["data"]["job.json"])
    assert checkpoint.items() <= job["checkpoint"].items()
    assert ("PersistentVolumeClaim", "trial-shared") not in objects
    assert "trial-shared" not in json.dumps(list(objects.values()))
    pods = [pod_of(objects, role) for role in ROLES]
    pods.append(render(values | {"toolbox": True})["Pod", "trial-toolbox"])
    assert all(key in pod["spec"]["containers"][0]["env"] for pod in pods)


@pytest.mark.parametrize("action", ["off", False, "watch", "protect"])  # Helm reads off as false.
def test_the_guards_keys_reach_the_job_file(action):
    guard = {"action": action, "window": 64, "sigma": 4.5, "patience": 8, "max_rollbacks": 0}
    given = {
        "guard": guard | {"replay_every_steps": 0, "probe_every_steps": 0},
        "loss_scale": {"on_overflow": "retry"},
        "data": {"skip": [[7, 7], [5_000_000, 5_000_100]]},
        "checkpoint": {"keep_best": 2, "keep_every_steps": 1000},
    }
    drills = [{"step": 9, "value": value} for value in ("glitch", "faulty", "kick")]
    text = render({"job": given | {"inject": drills}})["ConfigMap", "trial-job"]["data"]["job.json"]
    job = json.loads(text)
    assert all(keys.items() <= job[section].items() for section, keys in given.items())
    assert job["inject"] == drills
    assert "5000100" in text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"job": {"paralel": {}}}, "paralel"),
        ({"job": {"parallel": {"data": 0}}}, "parallel/data"),
        ({"job": {"guard": {"action": True}}}, "guard/action"),
        ({"job": {"guard": {"sigmas": 4}}}, "sigmas"),
        ({"job": {"loss_scale": {"on_overflow": "halt"}}}, "loss_scale/on_overflow"),
        ({"job": {"data": {"skip": [10, 20]}}}, "data/skip/0"),
        ({"workers": {"gpu": False}}, "values-cpu.yaml"),
        ({"job": {"faults": {"grace_period": "1m"}}}, "gracePeriodSeconds"),
        (
            {"workers": {"perPod": 4, "resources": {"limits": {"nvidia.com/gpu": 8}}}},
            "make them equal",
        ),
        ({"workers": {"resources": {"limits": {"nvidia.com/mig-1g.5gb": 2}}}}, "same MIG slice"),
        ({"workers": {"podLabels": {"app.kubernetes.io/name": "x"}}}, "Use another key"),
        ({"storage": {"shared": {"enabled": False}}}, "s3://"),
        ({"security": {"serverSecret": "only"}}, "Give both"),
        ({"job": {"workers": 2}}, "job.workers applies only with job.workload: external"),
        ({"networkPolicy": {"clientsFrom": [{}]}}, "networkPolicy.clientsFrom applies only"),
        ({"job": {"workload": "external"}}, "job.workers is not set"),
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
        f'job="{job}",namespace="ml"' in rule["expr"] and '=~"lockstep' not in rule["expr"]
        for rule in rules["groups"][0]["rules"]
    )
    (tmp_path / "rules").write_text(json.dumps(rules))
    call("promtool", "check", "rules", tmp_path / "rules")
    (board,) = map(json.loads, objects["ConfigMap", "trial-dashboard"]["data"].values())
    assert board["title"] == "Lockstep: ml/trial"
    assert board["panels"] == json.loads((CHART / "files/dashboard.json").read_text())["panels"]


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
