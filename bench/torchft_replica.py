"""A replica under torchft. It goes on alone if the other dies, and heals from its memory."""

import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchft
from torch import Tensor, distributed, nn
from torch.futures import Future
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import ManagerServer

from bench.killable_run import REPLICAS
from bench.step_reports import Report, ReportFile
from bench.torch_models import Model, load_job
from bench.torch_store import HOST, serve_store

TIMEOUT = timedelta(seconds=10)  # A death does not wait for it, since its sockets close.


def server_on_loopback(**arguments: Any) -> Any:
    """The Manager has no setting for this, and would listen on every interface."""
    return ManagerServer(**arguments | {"bind": f"{HOST}:0"})


def reduce_bucket(manager: Any, bucket: distributed.GradBucket) -> Future[Tensor]:
    """Does what torchft's own hook does, which ends the survivor when an all-reduce fails."""
    manager.allreduce(bucket.buffer()).wait()  # After a failure, the manager refuses the commit.
    reduced = Future()
    reduced.set_result(bucket.buffer())
    return reduced


class Replica(torchft.DistributedDataParallel):  # type: ignore[misc]
    _comm_hook = staticmethod(reduce_bucket)


def make_manager(model: Model, optimizer: Any, rank: int, store_port: int, lighthouse: str) -> Any:
    def get_state() -> dict[str, Any]:
        return {"weights": model.modules.state_dict(), "moments": optimizer.state_dict()}

    def set_state(state: dict[str, Any]) -> None:
        model.modules.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["moments"])

    group = torchft.ProcessGroupGloo(timeout=TIMEOUT)
    with mock.patch("torchft.manager.ManagerServer", server_on_loopback):
        return torchft.Manager(
            pg=group,
            state_dict=get_state,
            load_state_dict=set_state,
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
            min_replica_size=1,
            replica_id=f"replica_{rank}",
            rank=0,  # These two describe the ranks within the replica.
            world_size=1,
            hostname=HOST,
            store_addr=HOST,
            store_port=store_port,
            lighthouse_addr=lighthouse,
            timeout=TIMEOUT,
            connect_timeout=TIMEOUT,
        )


def main(job_file: Path, batch: int, folder: Path, rank: int, lighthouse: str) -> None:
    job, model, vocabulary = load_job(job_file)
    optimizer = torch.optim.AdamW(model.parameters, lr=3e-4, betas=(0.9, 0.95), fused=True)
    store = serve_store()
    # The manager comes last, because the other replica waits for this one from its first heartbeat.
    manager = make_manager(model, optimizer, rank, store.port, lighthouse)
    replica = Replica(manager, model.modules, gradient_as_bucket_view=True)
    share = batch // REPLICAS
    shape = (share, job["data"]["sequence_length"] + 1)
    reports, full_steps_in_a_row = ReportFile(folder), 0
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        replica(torch.randint(vocabulary, shape)).backward()
        nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        if not manager.should_commit():
            full_steps_in_a_row = 0
            continue
        full = manager.num_participants() == REPLICAS
        full_steps_in_a_row = full_steps_in_a_row + 1 if full else 0
        samples, settled = manager.batches_committed() * share, full_steps_in_a_row > 1
        reports.append(Report(manager.current_step(), time.monotonic(), samples, settled))
        optimizer.step()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
