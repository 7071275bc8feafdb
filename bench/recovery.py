"""What the death of a worker costs, beside DDP under torchrun."""

import json
import time
from collections.abc import Callable
from functools import partial

from bench.lockstep_run import lockstep_run
from bench.peer_runs import torchrun_run
from bench.processes import Programs, wait_until
from bench.rounds import JOB, Figures, Results, Target

CHECKPOINT_STEP = 4
KILL_STEP = 6


def run_lockstep(programs: Programs, batch: int, standbys: int) -> Figures:
    flags = [f"--standbys={standbys}", f"--set=checkpoint.every_steps={CHECKPOINT_STEP}"]
    with lockstep_run(programs, batch, *flags) as run:

        def is_time_to_kill() -> bool:
            metrics = run.metrics()
            in_place = metrics["step"] % CHECKPOINT_STEP == KILL_STEP - CHECKPOINT_STEP
            return in_place and metrics["checkpoint_step"] > 0

        def steps_decided() -> float:
            metrics = run.metrics()
            return metrics["steps_applied_total"] + metrics["steps_redone_total"]

        wait_until(is_time_to_kill, run.launcher)
        run.kill_next_worker()
        killed = time.monotonic()
        # A recovery is counted once the new generation is ready, which is before its first step.
        wait_until(lambda: run.metrics()['events_total{kind="recovery"}'], run.launcher)
        before = steps_decided()
        wait_until(lambda: steps_decided() > before, run.launcher)
        return {"seconds": time.monotonic() - killed}


def run_torchrun(batch: int) -> Figures:
    with torchrun_run(batch, CHECKPOINT_STEP) as run:
        wait_until(lambda: run.step_count() >= KILL_STEP, run.agent)
        run.kill_next_worker()
        killed = time.monotonic()
        wait_until(run.steps_redone, run.agent)
        return {"seconds": time.monotonic() - killed}


def run(programs: Programs, rounds: int) -> None:
    """From a worker's kill to the first step that is decided after it, on 2 replicas."""
    for batch in (2, json.loads(JOB.read_text())["batch"]["global"]):
        peer = f"torchrun --max-restarts, batch {batch}"
        contenders: dict[str, Callable[[], Figures]] = {
            peer: partial(run_torchrun, batch),
            "Lockstep": partial(run_lockstep, programs, batch, 0),
            "Lockstep with a standby": partial(run_lockstep, programs, batch, 1),
        }
        Results(contenders, rounds).table("seconds", peer, {"Lockstep": Target(most=0.2)})
