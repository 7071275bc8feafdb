"""Lists the proto definitions, JSON fields and metrics of today's code, one to a line.

The tests look for each line of a release among these. `./dev list-interfaces` writes them for
a new release.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from tests.harness import PROGRAMS, Run, http_get, json_lines, lockstep, wait_until

TOP = Path(__file__).parents[2]
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def proto_lines(top=TOP):
    """Every message, field, enum value and RPC in the proto/ folder of a checkout."""
    files = sorted(str(file.relative_to(top)) for file in top.glob("proto/*.proto"))
    with tempfile.NamedTemporaryFile() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{out.name}"]
        subprocess.run([*protoc, *files], cwd=top, check=True)
        descriptors = FileDescriptorSet.FromString(out.read())
    for file in descriptors.file:
        yield from type_lines(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                request = "stream " * rpc.client_streaming + rpc.input_type[1:]
                reply = "stream " * rpc.server_streaming + rpc.output_type[1:]
                yield f"rpc {file.package}.{service.name}.{rpc.name}({request}) returns ({reply})"


def type_lines(scope, messages, enums):
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}.{one.name} = {one.number}" for one in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"field {name}.{field.name} = {field.number}: {kind}"
        yield from type_lines(name, message.nested_type, message.enum_type)


def field_lines(path, value):
    """The path and the type of each value in a JSON document that is not null."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from field_lines(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from field_lines(f"{path}[]", item)
    elif value is not None:
        yield f"{path}: {JSON_TYPES[type(value)]}"


def metric_lines(page):
    """The type of each of Lockstep's metrics, and the name and labels of each of its series."""
    return re.findall(r"(?m)^(?:# )?(TYPE lockstep_\S+ \w+|lockstep_\S+)", page)


class Tour:
    """Takes a run through a skip, a validation, a lost worker and each operator's command.

    Between them these bring out every JSON field. `json_fields` and `metrics` list what was seen,
    and `spec` is the job as the run's last checkpoint stored it.
    """

    def __init__(self, job, folder):
        self.json_fields = set()
        self.run = Run(folder / "run", job)
        settings = ["--set", f"checkpoint.dir={folder}/checkpoints"]
        command = [PROGRAMS / "lockstep", "train", job, "--run-dir", self.run.folder, *settings]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as train:
            try:
                self.visit_live_run()
                assert train.wait(120) == 0
            finally:
                train.kill()
        self.visit_stopped_run(settings)
        manifest = max(folder.glob("checkpoints/step-*/manifest.json"))
        self.spec = json.loads(manifest.read_text())["job"]["spec"]

    def ask(self, name, *arguments):
        """Runs a command with --json, and notes its fields under `name`."""
        documents = json_lines(lockstep(*arguments, "--json").stdout)
        for document in documents:
            self.json_fields.update(field_lines(name, document))
        return documents

    def operate(self, command, *arguments):
        return self.ask(command, command, *arguments, "--run-dir", self.run.folder)[0]

    def visit_live_run(self):
        run = self.run
        run.wait_for_step(4)
        self.operate("checkpoint")
        os.kill(self.operate("status")["ranks"][-1]["pid"], signal.SIGKILL)
        wait_until(run.recoveries)
        run.wait_for_step(len(run.history()) + 1)
        self.operate("pause")
        self.json_fields.update(field_lines("endpoints", run.endpoints()))
        self.metrics = metric_lines(http_get(f"http://{run.endpoints()['metrics_listen']}/metrics"))
        # Whether the checks pass depends on the host. Their fields do not.
        doctor = [PROGRAMS / "lockstep", "doctor", "--json", "--run-dir", run.folder]
        checks = subprocess.run(doctor, capture_output=True, check=False).stdout
        self.json_fields.update(field_lines("doctor", json.loads(checks)))
        self.operate("resume")
        self.operate("stop")
        # A run that has stopped may have let its ranks go already.
        self.json_fields -= {line for line in self.json_fields if line.startswith("stop.ranks")}

    def visit_stopped_run(self, settings):
        folder, job = self.run.folder, self.run.job
        rows = self.ask("history", "history", folder)
        for applied in (True, False):
            step = next(row["step"] for row in rows if row["applied"] == applied)
            self.operate("explain", str(step))
        self.ask("events", "history", folder, "--events")
        self.ask("plot", "history", folder, "--plot", folder / "plot.svg")
        one_worker = ["--set", "parallel={tensor: 1, pipeline: 1, data: 1}", "--set", "inject=[]"]
        self.ask("eval", "eval", job, "--run-dir", folder, *settings, *one_worker)
        self.ask("plan", "plan", job)
        self.ask("layouts", "plan", job, "--devices", "2", "--set", "inject=[]")


def write_lists(release):
    with tempfile.TemporaryDirectory() as folder:
        tour = Tour(release / "job.yaml", Path(folder))
    lists = {
        "proto": proto_lines(),
        "json_fields": sorted(tour.json_fields),
        "metrics": tour.metrics,
    }
    for name, lines in lists.items():
        (release / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    write_lists(Path(sys.argv[1]).resolve())
