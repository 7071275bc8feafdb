"""Seconds from a worker's kill to the end of the first recomputed step, on 2 replicas."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
JOB = HERE / "job.json"
CHECKPOINT_STEP = 4
KILL_STEP = 6


def wait_until(condition: Callable[[], object], process: subprocess.Popen[str]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"{process.args!r} exited with {process.returncode}")
        time.sleep(0.01)


def run_lockstep(programs: Path, batch: int, standbys: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            "device=cpu",
            "precision=fp32",
            "parallel.data=2",
            "steps=1000",
            "batch.micro=auto",
        ]
        settings += [f"batch.global={batch}", f"checkpoint.every_steps={CHECKPOINT_STEP}"]
        command = [str(programs / "lockstep"), "train", str(JOB), f"--run-dir={folder}"]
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
            return time.monotonic() - killed
        finally:
            train.terminate()
            train.wait()


def run_torchrun(batch: int) -> float:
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
                    return time.monotonic() - killed
                if step == KILL_STEP and not killed:
                    os.kill(pid, signal.SIGKILL)
                    killed = time.monotonic()
            sys.exit("torchrun did not recover")
        finally:
            agent.terminate()
            agent.wait()


def run(programs: Path, rounds: int) -> None:
    print(f"{'':24} {'batch':>5} {'seconds':>8} {'ratio':>6} {'by round':>13}")
    for batch in (2, json.loads(JOB.read_text())["batch"]["global"]):
        contenders: dict[str, Callable[[], float]] = {
            "torchrun --max-restarts": partial(run_torchrun, batch),
            "Lockstep": partial(run_lockstep, programs, batch, 0),
            "Lockstep with a standby": partial(run_lockstep, programs, batch, 1),
        }
        results = [[contender() for contender in contenders.values()] for _ in range(rounds)]
        for index, name in enumerate(contenders):
            seconds = statistics.median(result[index] for result in results)
            ratios = [result[index] / result[0] for result in results]
            print(
                f"{name:24} {batch:5} {seconds:8.2f} {statistics.median(ratios):6.2f}"
                f" {min(ratios):5.2f} to {max(ratios):4.2f}",
                flush=True,
            )
