"""What the benchmarks that kill workers need from a training run on two replicas."""

from dataclasses import dataclass
from typing import Protocol

REPLICAS = 2


@dataclass(frozen=True)
class Step:
    seconds: float
    # It was computed at full strength, and `seconds` holds no recovery and no checkpoint pause.
    undisturbed: bool


class KillableRun(Protocol):
    def steps(self) -> list[Step]:
        """Returns the steps so far. It may be costly, so it is not called during a measurement."""

    def step_count(self) -> int:
        """Returns how many steps `steps` would list now."""

    def samples(self) -> int:
        """Returns how many samples have been trained on. One that is redone counts once."""

    def steps_redone(self) -> int: ...

    def kill_next_worker(self) -> None:
        """Sends SIGKILL to a worker, and to one of the other rank the next time."""

    def check_alive(self) -> None:
        """Ends the benchmark if the run has given up."""
