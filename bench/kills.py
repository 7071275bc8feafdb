"""The share of its throughput that a run keeps while its workers are killed again and again."""

import itertools
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from bench.killable_run import KillableRun, Step
from bench.lockstep_run import LockstepRun, lockstep_run
from bench.peer_runs import torchft_run, torchrun_run
from bench.processes import Programs
from bench.rounds import JOB, Target

BATCH = json.loads(JOB.read_text())["batch"]["global"]
KILLS = 20
SECONDS_BETWEEN_KILLS = 30
CALM_SECONDS = 10  # So many seconds of steps before each kill give the undisturbed rate.
WARM_UP_STEPS = 5
PATIENCE_SECONDS = 120
TARGET_PERCENT = Target(least=97)


@dataclass(frozen=True)
class Outcome:
    kills: int
    steps_redone: int
    undisturbed_rate: float  # Both rates are in samples a second.
    rate: float

    def percent_kept(self) -> float:
        return 100 * self.rate / self.undisturbed_rate


def wait_for(condition: Callable[[], bool], run: KillableRun, pause: float) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        run.check_alive()
        if time.monotonic() > deadline:
            sys.exit(f"the run has made too little progress in {PATIENCE_SECONDS} s")
        time.sleep(pause)


def warm_up(run: KillableRun, steps: int) -> None:
    wait_for(lambda: sum(step.undisturbed for step in run.steps()) >= steps, run, pause=0.5)


def await_new_step(run: KillableRun) -> tuple[float, int]:
    """Returns the time at which the next new step ends, and the samples trained on by then."""
    before = run.samples()
    wait_for(lambda: run.samples() > before, run, pause=0.01)
    return time.monotonic(), run.samples()


def calm_step_seconds(steps: list[Step]) -> list[float]:
    """Returns the times of the undisturbed ones among the last CALM_SECONDS of `steps`."""
    calm, elapsed = [], 0.0
    for step in reversed(steps):
        if elapsed >= CALM_SECONDS:
            break
        elapsed += step.seconds
        if step.undisturbed:
            calm.append(step.seconds)
    return calm


def measure(run: KillableRun, kills: int) -> Outcome:
    """The window begins and ends with a new step, and has a kill in the middle of each period.

    The undisturbed rate comes from the same window, because the machine's speed drifts. Between
    its ends, the run is asked for nothing but its step count, once for each kill.
    """
    warm_up(run, WARM_UP_STEPS)
    began, samples_before = await_new_step(run)

    def sleep_until(periods: float) -> None:
        time.sleep(max(0, began + periods * SECONDS_BETWEEN_KILLS - time.monotonic()))
        run.check_alive()

    step_counts = [run.step_count()]
    for kill in range(kills):
        sleep_until(kill + 0.5)
        step_counts.append(run.step_count())
        run.kill_next_worker()
    sleep_until(kills)
    ended, samples_after = await_new_step(run)

    steps, calm = run.steps(), []
    for first, last in itertools.pairwise(step_counts):
        calm += calm_step_seconds(steps[first:last])
    if not calm:
        sys.exit("the run was never at full strength before a kill. Is the machine busy?")
    return Outcome(
        kills,
        run.steps_redone(),
        undisturbed_rate=BATCH / statistics.mean(calm),
        rate=(samples_after - samples_before) / (ended - began),
    )


def print_heading() -> None:
    print(f"{'':10} {'kills':>5} {'steps redone':>13} {'checkpoints':>16}", end=" ")
    print(f"{'undisturbed samples/s':>22} {'kept':>8}  target", flush=True)


def print_row(name: str, checkpoints: str, outcome: Outcome, note: str, verdict: str = "") -> None:
    print(f"{name:10} {outcome.kills:5} {outcome.steps_redone:13} {checkpoints:>16}", end=" ")
    print(f"{outcome.undisturbed_rate:22.2f} {outcome.percent_kept():7.2f}%  {verdict}".rstrip())
    print(f"  {note}", flush=True)


def describe_time(run: LockstepRun) -> str:
    uses = [
        f"{match[1]} {seconds:.1f} s"
        for name, seconds in run.metrics().items()
        if (match := re.fullmatch(r'time_seconds_total\{use="(\w+)"\}', name))
    ]
    return f"lockstep_time_seconds_total, with the warm-up: {', '.join(uses) or 'not served'}"


def measure_lockstep(programs: Programs, kills: int) -> None:
    with lockstep_run(programs, BATCH) as run:
        outcome = measure(run, kills)
        verdict = TARGET_PERCENT.verdict(outcome.percent_kept())
        print_row("Lockstep", "the default", outcome, describe_time(run), verdict)


def time_torchrun() -> tuple[float, float]:
    """Returns the seconds of a step and of a checkpoint, from a short run that saves often."""
    with torchrun_run(BATCH, checkpoint_every=2) as run:
        warm_up(run, 10)
        steps = [step.seconds for step in run.steps() if step.undisturbed]
        saves = [report.saving_seconds for report in run.reports() if report.saving_seconds]
    return statistics.median(steps), statistics.median(saves)


def measure_torchrun(kills: int) -> None:
    step_seconds, save_seconds = time_torchrun()
    best_seconds = math.sqrt(2 * save_seconds * SECONDS_BETWEEN_KILLS)  # Young's and Daly's rule.
    every = max(1, round(best_seconds / step_seconds))
    note = (
        f"a save takes {save_seconds:.3f} s and a step {step_seconds:.3f} s,"
        f" so the best interval is {best_seconds:.1f} s"
    )
    with torchrun_run(BATCH, every) as run:
        print_row("torchrun", f"every {every} steps", measure(run, kills), note)


def measure_torchft(kills: int) -> None:
    with torchft_run(BATCH) as run:
        outcome = measure(run, kills)
        reports = itertools.pairwise(run.reports())
        short = sum(report.samples - before.samples < BATCH for before, report in reports)
        print_row("torchft", "none", outcome, f"{short} steps had only one replica's samples")


def run(programs: Programs, rounds: int, kills: int = KILLS) -> None:
    """The share of the undisturbed throughput that is kept with a kill every 30 s."""
    for _ in range(rounds):
        print_heading()
        measure_lockstep(programs, kills)
        measure_torchrun(kills)
        measure_torchft(kills)
        print(flush=True)
