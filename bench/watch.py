"""What the guard's watching adds to a step."""

import tempfile
from functools import partial
from pathlib import Path

from bench.processes import Programs, json_from
from bench.rounds import HERE, JOB, Figures, Results, Target

PROBE_EVERY_STEPS = 100  # The default of guard.probe_every_steps.
# Each job, and how many pairs of steps are timed in a round.
JOBS = {"Small GPT-2": (JOB, 41), "GPT-2 124M": (HERE / "gpt2-124m.json", 5)}


def costs(programs: Programs, job: Path, pairs: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        found = json_from(programs.bench("watch-cost"), job, folder, f"--pairs={pairs}")
    parts = {
        "probes": found["probe"] / PROBE_EVERY_STEPS,
        "update norm": found["update_norm"],
        "coordinator": found["coordinator"],
    }
    # Noise can make a part negative, which must not hide the others.
    parts["all"] = sum(max(seconds, 0) for seconds in parts.values())
    shares = {name: 100 * seconds / found["step"] for name, seconds in parts.items()}
    return shares | {"step ms": 1e3 * found["step"]}


def run(programs: Programs, rounds: int) -> None:
    """What watching adds to a step, in percent of a step without it."""
    results = Results({name: partial(costs, programs, *job) for name, job in JOBS.items()}, rounds)
    columns = ["step ms", "probes", "update norm", "coordinator", "all"]
    print(f"{'':16}" + "".join(f"{column:>13}" for column in columns) + "  target")
    for name in JOBS:
        figures = "".join(f"{results.median(name, column):13.3f}" for column in columns)
        print(f"{name:16}{figures}  {Target(most=1).verdict(results.median(name, 'all'))}")
    print(flush=True)
