"""A stand-in for the kubelet, which runs the chart's pods as local processes."""

import base64
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.cluster import CHART, CPU, call, example_files, free_port
from tests.harness import PROGRAMS, Run, free_address, wait_until

FIELDS = {
    "status.podIP": "127.0.0.1",
    "spec.nodeName": "the-node",
    "metadata.labels['pod-template-hash']": "the-hash",
}


def is_healthy(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=10)
    return reply.status == reply.SERVING


def localise(text, places):
    """`places` maps the path of each of a pod's mounts to its folder here."""
    paths = "|".join(map(re.escape, places))
    text = re.sub(rf"(?<![^=])({paths})(?=/|$)", lambda path: str(places[path[1]]), text)
    return re.sub(r"0\.0\.0\.0:|\[::\]:|^lockstep-trial:", "127.0.0.1:", text)


def environment_of(container, places):
    return {
        one["name"]: localise(one["value"], places)
        if "value" in one
        else FIELDS[one["valueFrom"]["fieldRef"]["fieldPath"]]
        for one in container["env"]
    }


class Release:
    """The release `trial`, in a namespace of its own on a real API server.

    A volume becomes a folder, and every address becomes loopback. Nothing else is changed.
    """

    def __init__(self, kube, folder, spawn):
        self.kube, self.folder, self.spawn = kube, folder, spawn
        self.namespace = f"n{free_port()}"
        self.ports = {"grpc": free_port(), "metrics": free_port()}
        self.run = Run(folder / "trial-record/run")
        self.environment = {}  # More variables for every pod.
        self.kubectl("create", "namespace", self.namespace)

    def kubectl(self, *words, **options):
        return call("kubectl", "-n", self.namespace, *words, env=self.kube, **options).stdout

    def get(self, name):
        return json.loads(self.kubectl("get", name, "-o", "json"))

    def report(self):
        return self.get("configmap/trial-status").get("data", {})

    def wait_for(self, state, worker_pods):
        wait_until(lambda: self.report().get("state") == state)
        wait_until(lambda: self.get("deployment/trial-workers")["spec"]["replicas"] == worker_pods)
        return self.report()

    def upgrade(self, job=None, coordinator=None, **workers):
        examples = example_files()
        paths = {
            "model": {"from": str(examples["/opt/lockstep/example/model"])},
            "data": {"train": str(examples["/opt/lockstep/example/opticks.txt"])},
            "checkpoint": {"dir": str(self.folder / "trial-shared/checkpoints")},
        }
        paths["data"]["sequence_length"] = 16
        values = {
            "job": paths | {"batch": {"global": 2}, "steps": 10**6} | (job or {}),
            "coordinator": {"ports": self.ports, "linger": "1m"} | (coordinator or {}),
            "workers": {"perPod": 2} | workers,
        }
        self.helm_upgrade(values, *CPU)

    def helm_upgrade(self, values, *flags):
        """Returns what Helm prints. No controller runs here, so neither could a hook."""
        command = ["helm", "upgrade", "--install", "--no-hooks", "-n", self.namespace, "trial"]
        command += [CHART, *flags, "--values=-"]
        return call(*command, input=json.dumps(values), env=self.kube).stdout

    def start(self, role):
        spec = self.get(f"deployment/trial-{role}")["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        # The steward notices other paths in its flags, so each of its pods gets the same folder.
        places = self.mount(
            spec, self.folder / (role if role == "coordinator" else f"{free_port()}")
        )
        environment = environment_of(container, places)
        environment |= self.environment | {"AWS_EC2_METADATA_DISABLED": "true"}
        if "LOCKSTEP_CHECKPOINT_DIR" in environment:
            environment["LOCKSTEP_CHECKPOINT_DIR"] = str(self.folder / "trial-shared")
        words = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], localise(word, places))
            for word in container["command"] + container["args"]
        ]
        # Pods share one network here, so each gets another health port.
        health = free_address()
        probed = container["livenessProbe"]["grpc"]["port"]
        words[words.index(f"--health-listen=127.0.0.1:{probed}")] = f"--health-listen={health}"
        if spec["automountServiceAccountToken"]:
            words.insert(2, f"--service-account={self.account(spec, environment)}")
        process = self.spawn(*words, env=environment)
        process.health, process.environment = health, environment
        return process

    def mount(self, spec, own):
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        places = {}
        for mount in spec["containers"][0]["volumeMounts"]:
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            place = self.folder / claim if claim else own / mount["name"]
            place.mkdir(parents=True, exist_ok=True)
            places[mount["mountPath"]] = place
            if "secret" in volume:
                name = "secret/" + volume["secret"]["secretName"]
                data = wait_until(lambda name=name: self.get(name).get("data"))
                for item in volume["secret"]["items"]:
                    (place / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return places

    def account(self, spec, environment):
        """Gives the pod its service account, with only the rights that the chart binds to it."""
        cluster = json.loads(Path(self.kube["KUBECONFIG"]).read_text())["clusters"][0]["cluster"]
        server = urlsplit(cluster["server"])
        environment["KUBERNETES_SERVICE_HOST"] = server.hostname
        environment["KUBERNETES_SERVICE_PORT"] = str(server.port)
        folder = self.folder / "account"
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.kubectl("create", "token", spec["serviceAccountName"]))
        (folder / "ca.crt").write_text(Path(cluster["certificate-authority"]).read_text())
        (folder / "namespace").write_text(self.namespace)
        return folder


def execute(pod, *arguments, expect=0):
    """Runs `lockstep` as `kubectl exec` would."""
    return call(PROGRAMS / "lockstep", *arguments, env=pod.environment, expect=expect)
