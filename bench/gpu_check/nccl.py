"""The rows that run NCCL on one card.

NCCL refuses two ranks on one GPU of one host, so each worker claims a host of its own. They then
talk over loopback sockets. NVIDIA does not support that.
"""

import contextlib
import json
import math
import os
import socket
from pathlib import Path

from bench.gpu_check import faults
from bench.gpu_check.correctness import CASE_SETTINGS, compare_with_case
from bench.gpu_check.runs import REFERENCE, Failure, Runner, Training


class Hosts(contextlib.ExitStack):
    """A coordinator and its workers, which end with the block."""

    def __init__(self, runner: Runner, job: Path, *settings: str) -> None:
        super().__init__()
        runner.require_gpu()
        self.runner = runner
        self.workers = 0
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        folder = runner.new_folder()
        command = [runner.programs / "lockstep-coordinator", "--job", job, "--run-dir", folder]
        listen = ["--listen", self.address, "--metrics-listen", "127.0.0.1:0"]
        coordinator = runner.start(*command, *listen, *runner.flags(*settings))
        self.training = Training(folder, self.enter_context(coordinator))

    def add_workers(self, count: int) -> None:
        for _ in range(count):
            self.workers += 1
            worker = self.runner.start(
                self.runner.programs / "lockstep-worker",
                "--coordinator",
                self.address,
                CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
                NCCL_HOSTID=f"host-{self.workers}",
                NCCL_SOCKET_IFNAME="lo",
                NCCL_IB_DISABLE="1",
            )
            self.enter_context(worker)

    def finish(self) -> Path:
        """Waits for the run to end, and returns its folder."""
        self.runner.finish(self.training.process)
        if "staged" in self.training.process.log.read_text():
            raise Failure(f"NCCL was not used\n{self.training.process.tail()}")
        return self.training.folder


def reference_case(runner: Runner, precision: str, layout: dict[str, int]) -> str:
    settings = [f"precision={precision}", f"parallel={json.dumps(layout)}", "faults.max_restarts=0"]
    settings += [*CASE_SETTINGS, "batch.micro=2"]  # Four replicas get two samples each.
    with Hosts(runner, REFERENCE / "gpt2/job.json", *settings) as hosts:
        hosts.add_workers(math.prod(layout.get(axis, 1) for axis in ("tensor", "pipeline", "data")))
        folder = hosts.finish()
    compare_with_case(runner, folder, "gpt2", precision)
    return "matches, over NCCL"


def kill_and_heal(runner: Runner, precision: str, steps: int) -> str:
    """The survivor must abort its communicators, and send its state through new ones."""
    settings = faults.kill_settings(precision, steps, replicas=2)
    with Hosts(runner, faults.JOB, *settings) as hosts:
        hosts.add_workers(2)
        calm = hosts.finish()
    with Hosts(runner, faults.JOB, *settings) as hosts:
        hosts.add_workers(2)
        runner.await_steps(hosts.training, steps // 4)
        faults.kill_first_worker(runner, hosts.training.folder)
        hosts.add_workers(1)
        killed = hosts.finish()
    return faults.compare_after_kill(runner, calm, killed, replicas=2)
