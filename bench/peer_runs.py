"""DDP under torchrun, and torchft, each on two replicas, as runs whose workers can be killed."""

import itertools
import os
import signal
import socket
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.killable_run import REPLICAS, Step
from bench.processes import TORCH_ENVIRONMENT, Process, check_alive, launched, wait_until
from bench.rounds import JOB
from bench.step_reports import Report, ReportFile

ENVIRONMENT = TORCH_ENVIRONMENT | {
    "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // REPLICAS)),
}


class PeerRun(ABC):
    """A run that is followed through its workers' reports."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.victims = itertools.cycle(range(REPLICAS))

    @abstractmethod
    def kill(self, rank: int) -> None: ...

    def reports(self) -> list[Report]:
        """Returns one for each time that a step was computed."""
        return ReportFile(self.folder).read()

    def steps(self) -> list[Step]:
        reports = self.reports()
        return [Step(0, undisturbed=False)] + [
            Step(report.time - before.time - report.saving_seconds, report.at_full_strength)
            for before, report in itertools.pairwise(reports)
        ]

    def step_count(self) -> int:
        return len(self.reports())

    def samples(self) -> int:
        return max((report.samples for report in self.reports()), default=0)

    def steps_redone(self) -> int:
        numbers = [report.step for report in self.reports()]
        return len(numbers) - len(set(numbers))

    def kill_next_worker(self) -> None:
        self.kill(next(self.victims))


class TorchrunRun(PeerRun):
    def __init__(self, folder: Path, agent: Process) -> None:
        super().__init__(folder)
        self.agent = agent

    def kill(self, rank: int) -> None:
        os.kill(int((self.folder / f"rank-{rank}.pid").read_text()), signal.SIGKILL)

    def check_alive(self) -> None:
        check_alive(self.agent)


@contextmanager
def torchrun_run(batch: int, checkpoint_every: int) -> Iterator[TorchrunRun]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The agent's own stores would listen on every interface, so it is given one.
        port_file = folder / "store.port"
        store = stack.enter_context(launched(sys.executable, "-m", "bench.torch_store", port_file))
        wait_until(lambda: port_file.exists() and port_file.read_text(), store)
        port = port_file.read_text()
        environment = ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={REPLICAS}"]
        torchrun += ["--max-restarts=1000000", "--monitor-interval=0.01", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        torchrun += ["--rdzv-conf=is_host=false"]
        worker = ["-m", "bench.torch_elastic", JOB, batch, folder, port, checkpoint_every]
        agent = stack.enter_context(launched(*torchrun, *worker, environment=environment))
        yield TorchrunRun(folder, agent)


class TorchftRun(PeerRun):
    """Its processes last until `stack` is closed."""

    def __init__(self, stack: ExitStack, batch: int) -> None:
        super().__init__(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self.stack = stack
        self.batch = batch
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.lighthouse = self.start_lighthouse()
        self.replicas = [self.start_replica(rank) for rank in range(REPLICAS)]

    def start_lighthouse(self) -> Process:
        program = Path(sys.executable).with_name("torchft_lighthouse")
        flags = [f"--bind={self.address}", "--min_replicas=1"]
        # The defaults would hold a survivor up for 5 s. A replica's heartbeats are 100 ms apart.
        flags += ["--heartbeat_timeout_ms=300", "--join_timeout_ms=100", "--quorum_tick_ms=20"]
        return self.stack.enter_context(launched(program, *flags))

    def start_replica(self, rank: int) -> Process:
        command = [sys.executable, "-m", "bench.torchft_replica", JOB, self.batch, self.folder]
        command += [rank, f"http://{self.address}"]
        return self.stack.enter_context(launched(*command, environment=ENVIRONMENT))

    def reports(self) -> list[Report]:
        """Both replicas report each step, and the first report counts."""
        firsts: dict[int, Report] = {}
        for report in super().reports():
            firsts.setdefault(report.step, report)
        return list(firsts.values())

    def kill(self, rank: int) -> None:
        """Starts the successor at once, with no launcher that would first have to notice."""
        self.replicas[rank].kill()
        self.replicas[rank] = self.start_replica(rank)

    def check_alive(self) -> None:
        for process in (self.lighthouse, *self.replicas):
            check_alive(process)


@contextmanager
def torchft_run(batch: int) -> Iterator[TorchftRun]:
    with ExitStack() as stack:
        yield TorchftRun(stack, batch)
