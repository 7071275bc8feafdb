"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

from tests.harness import free_address, wait_until

WEED = Path(os.environ["LOCKSTEP_S3_SERVER"]) / "bin/weed"
KEY, SECRET = "lockstep-tests", "not-a-secret"
WARM_UP_SECONDS = 15  # For so long after its start, the server holds writes back.


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        self.ports = {
            f"{part}.port{kind}": free_address().partition(":")[2]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.start()
        wait_until(lambda: "created" in self.shell("s3.bucket.create -name runs"))
        time.sleep(WARM_UP_SECONDS)

    def start(self):
        flags = [f"-{name}={port}" for name, port in self.ports.items()]
        flags += ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]
        flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [WEED, "server", *flags],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
            )
        wait_until(self.listens)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.ports["s3.port"]))) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def shell(self, command):
        def address(part):
            return (
                f"-{part}=127.0.0.1:{self.ports[f'{part}.port']}.{self.ports[f'{part}.port.grpc']}"
            )

        shell = [WEED, "shell", address("master"), address("filer")]
        return subprocess.run(
            shell, input=command, capture_output=True, text=True, timeout=60, check=False
        ).stdout

    def checkpoints_in(self, prefix):
        """As the server's own shell lists them."""
        return re.findall(r"step-\S+", self.shell(f"fs.ls /buckets/runs/{prefix}"))
