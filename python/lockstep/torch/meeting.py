"""How each rank finds the coordinator, which rank 0 may have to start."""

import contextlib
import dataclasses
import os
import socket
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lockstep.relay import Message, Relay, RunError

CREDENTIAL_VARIABLES = (
    "LOCKSTEP_TLS_CA",
    "LOCKSTEP_TLS_CERT",
    "LOCKSTEP_TLS_KEY",
    "LOCKSTEP_TOKEN_FILE",
)


@dataclasses.dataclass(frozen=True)
class Venue:
    """Either the address of a coordinator, or the folder of one that rank 0 starts."""

    coordinator: str | None
    run_dir: str | None
    metrics_listen: str | None

    @staticmethod
    def choose(
        coordinator: str | None, run_dir: str | os.PathLike[str] | None, metrics_listen: str | None
    ) -> "Venue":
        if coordinator and run_dir:
            raise ValueError("run_dir starts a coordinator, and coordinator names one. Keep one.")
        if not coordinator and not run_dir:
            coordinator = os.environ.get("LOCKSTEP_COORDINATOR")
            run_dir = None if coordinator else os.environ.get("LOCKSTEP_RUN_DIR")
        if not coordinator and not run_dir:
            raise ValueError(
                'the scaler needs a coordinator. Pass run_dir="runs/a" to start one, or '
                'coordinator="HOST:PORT", or set LOCKSTEP_COORDINATOR.'
            )
        if coordinator and metrics_listen:
            raise ValueError("metrics_listen goes with run_dir. Give it to the coordinator itself.")
        if run_dir and "://" in os.fspath(run_dir):
            raise ValueError(
                f"run_dir is {run_dir}, but the record needs a folder on a local disk."
            )
        folder = os.path.abspath(os.path.expanduser(run_dir)) if run_dir else None
        return Venue(coordinator, folder, metrics_listen)


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def open_relay(venue: Venue, device: torch.device) -> Relay:
    """With a run folder and several ranks, this is a collective on `device`."""
    if venue.coordinator:
        return Relay([f"--coordinator={venue.coordinator}"], os.environ)
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        return _host(venue, world_size, public_name=None)[0]
    if not dist.is_initialized():
        raise RunError(
            f"WORLD_SIZE is {world_size}, and with run_dir the ranks meet through "
            "torch.distributed. Call init_process_group() before the first step."
        )

    # Ranks that share a name and a network reach each other over loopback.
    places = _gather((socket.gethostname(), os.stat("/proc/self/ns/net").st_ino), device)
    if rank > 0:
        return _accept(_gather(None, device)[0])
    public_name = None
    if len(set(places)) > 1:
        public_name = os.environ.get("MASTER_ADDR") or socket.getfqdn()
    try:
        relay, invitation = _host(venue, world_size, public_name)
    except (RunError, OSError) as error:
        _gather({"error": str(error)}, device)
        raise
    _gather(invitation, device)
    return relay


def _gather(value: Any, device: torch.device) -> list[Any]:
    values = [None] * dist.get_world_size()
    # NCCL sends objects from the current device, which not every program sets.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value)
    return values


def _without_credentials() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in CREDENTIAL_VARIABLES}


def _host(venue: Venue, world_size: int, public_name: str | None) -> tuple[Relay, Message]:
    flags = [f"--run-dir={venue.run_dir}", f"--workers={world_size}"]
    if public_name:
        flags.append(f"--public-name={public_name}")
    if venue.metrics_listen:
        flags.append(f"--metrics-listen={venue.metrics_listen}")
    relay = Relay(flags, _without_credentials())
    return relay, relay.receive("invitation") | {"host": public_name or "127.0.0.1"}


def _accept(invitation: Message) -> Relay:
    if "error" in invitation:
        raise RunError(f"rank 0 could not start the coordinator: {invitation['error']}")
    host = f"[{invitation['host']}]" if ":" in invitation["host"] else invitation["host"]
    flags = [f"--coordinator={host}:{invitation['port']}"]
    flags.append("--connect-timeout=30s")  # It was listening, so only rank 0's end can remove it.
    if not invitation["token"]:
        return Relay(flags, _without_credentials())
    folder = tempfile.TemporaryDirectory(prefix="lockstep-")
    for flag, key in (("tls-ca", "authority"), ("token-file", "token")):
        Path(folder.name, key).write_text(invitation[key])
        flags.append(f"--{flag}={Path(folder.name, key)}")
    relay = Relay(flags, _without_credentials())
    weakref.finalize(relay, folder.cleanup)
    return relay
