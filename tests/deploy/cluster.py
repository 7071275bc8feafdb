"""The rendered chart, and a stand-in for the kubelet that runs its pods as local processes."""

import base64
import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.harness import free_address

TOP = Path(__file__).parents[2]
CHART = TOP / "deploy/chart"
CPU = ["--values", CHART / "values-cpu.yaml"]


def call(*command, expect=0, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def free_port():
    return int(free_address().rpartition(":")[2])


def helm_template(values, *flags, expect=0):
    command = ["helm", "template", "trial", CHART, "--kube-version=1.34.3", *flags, "--values=-"]
    return call(*command, input=json.dumps(values), expect=expect)


def render(values, *flags):
    """The objects, by kind and name."""
    objects = filter(None, yaml.safe_load_all(helm_template(values, *flags).stdout))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def example_files():
    """Maps the path of each example file in the images to its source in the checkout."""
    dockerfile = (TOP / "deploy/Dockerfile").read_text()
    sources = re.search(r"cp -r (.*) /out/example\n", dockerfile)[1].split()
    return {f"/opt/lockstep/example/{Path(source).name}": TOP / source for source in sources}


def secret_files(objects):
    return {
        key: base64.b64decode(value)
        for key, value in objects["Secret", "trial-credentials"]["data"].items()
    }


class Pod:
    """A volume becomes a folder, and every address becomes loopback. Nothing else is changed."""

    def __init__(self, objects, job, folder):
        spec = objects["Job", job]["spec"]["template"]["spec"]
        (self.container,) = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self.places = example_files()
        for mount in self.container["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim", {}).get("claimName")
            assert claim is None or ("PersistentVolumeClaim", claim) in objects
            self.places[mount["mountPath"]] = folder / (claim or f"{job}-{mount['name']}")
        for mount in self.container["volumeMounts"]:
            self.fill(self.places[mount["mountPath"]], volumes[mount["name"]], objects)

        (service,) = (name for kind, name in objects if kind == "Service")
        self.environment = {}
        for variable in self.container["env"]:
            value = (
                variable.get("value")
                or {"status.podIP": "127.0.0.1"}[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            )
            self.environment[variable["name"]] = self.localise(value).replace(
                f"{service}:", "localhost:"
            )

    def fill(self, place, volume, objects):
        place.mkdir(exist_ok=True)
        if "configMap" in volume:
            for name, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (place / name).write_text(self.localise(text))
        for item in volume.get("secret", {}).get("items", []):
            secret = objects["Secret", volume["secret"]["secretName"]]
            (place / item["path"]).write_bytes(base64.b64decode(secret["data"][item["key"]]))

    def localise(self, text):
        paths = "|".join(map(re.escape, self.places))
        text = re.sub(rf'(?<![^="])({paths})\b', lambda match: str(self.places[match[1]]), text)
        return text.replace("0.0.0.0:", "127.0.0.1:")

    def start(self, spawn):
        """Pods share one network here, so each gets another health port."""
        probed = self.container["livenessProbe"]["grpc"]["port"]
        health = free_address()
        words = [self.localise(word) for word in self.container["command"] + self.container["args"]]
        words = [
            re.sub(r"\$\((\w+)\)", lambda match: self.environment[match[1]], word) for word in words
        ]
        words[words.index(f"--health-listen=127.0.0.1:{probed}")] = f"--health-listen={health}"
        process = spawn(*words, env=self.environment)
        process.health = health
        return process
