"""What the death of a worker costs, beside DDP under torchrun."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.processes import Programs, wait_until
from bench.rounds import JOB, Figures, Results, Target

CHECKPOINT_STEP = 4
KILL_STEP = 6


def run_lockstep(programs: Programs, batch: int, standbys: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            "device=cpu",
            "precision=fp32",
            "parallel.data=2",
            "steps=1000",
            "batch.micro=auto",
        ]
        settings += [f"batch.global={batch}", f"checkpoint.every_steps={CHECKPOINT_STEP}"]
        command = [str(programs.product("lockstep")), "train", str(JOB), f"--run-dir={folder}"]
        command += [f"--standbys={standbys}", *(f"--set={setting}" for setting in settings)]
        train = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
        )
        try:
            endpoints = Path(folder, "endpoints.json")
            wait_until(endpoints.exists, train)
            url = f"http://{json.loads(endpoints.read_text())['metrics_listen']}/metrics"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def metric(name: str) -> float:
                with opener.open(url) as page:
                    return float(
                        re.findall(rf"(?m)^lockstep_{name} (\S+)", page.read().decode())[0]
                    )

            wait_until(
                lambda: (
                    metric("checkpoint_step")
                    and metric("step") % CHECKPOINT_STEP == KILL_STEP - CHECKPOINT_STEP
                ),
                train,
            )
            events = subprocess.check_output([command[0], "history", folder, "--events", "--json"])
            os.kill(json.loads(events.splitlines()[0])["worker"]["pid"], signal.SIGKILL)
            killed = time.monotonic()
            wait_until(lambda: metric("steps_redone_total"), train)
            return {"seconds": time.monotonic() - killed}
        finally:
            train.terminate()
            train.wait()


def run_torchrun(batch: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--max-restarts=3", "--monitor-interval=0.01", "--local-addr=127.0.0.1"]
        command += [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "-m",
            "bench.torch_elastic",
        ]
        command += [str(JOB), str(batch), folder, str(CHECKPOINT_STEP)]
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
        }
        agent = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
        )
        try:
            killed = None
            for line in agent.stdout or []:
                step, pid = map(int, line.split())
                if killed and step == CHECKPOINT_STEP + 1:
                    return {"seconds": time.monotonic() - killed}
                if step == KILL_STEP and not killed:
                    os.kill(pid, signal.SIGKILL)
                    killed = time.monotonic()
            sys.exit("torchrun did not recover")
        finally:
            agent.terminate()
            agent.wait()


def run(programs: Programs, rounds: int) -> None:
    """From a worker's kill to the end of the first recomputed step, on 2 replicas."""
    for batch in (2, json.loads(JOB.read_text())["batch"]["global"]):
        peer = f"torchrun --max-restarts, batch {batch}"
        contenders: dict[str, Callable[[], Figures]] = {
            peer: partial(run_torchrun, batch),
            "Lockstep": partial(run_lockstep, programs, batch, 0),
            "Lockstep with a standby": partial(run_lockstep, programs, batch, 1),
        }
        Results(contenders, rounds).table("seconds", peer, {"Lockstep": Target(most=0.2)})
