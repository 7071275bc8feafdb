"""A PyTorch step with Lockstep's GradScaler, beside the stock one."""

import json
import os
import statistics
import subprocess
import sys

from bench.processes import Programs
from bench.rounds import HERE, JOB, Target

TARGET = Target(most=1.02)


def run(programs: Programs, rounds: int) -> None:
    """A DDP step of 2 ranks with lockstep.torch.GradScaler, and with torch.amp.GradScaler."""
    variables = {
        "PYTHONPATH": str(HERE.parent / "python"),
        "LOCKSTEP_BIN": str(programs.folder.absolute() / "bin"),
    }
    print(f"{'round':>5} {'stock ms':>10} {'lockstep ms':>12} {'ratio':>7}")
    ratios = []
    for number in range(1, rounds + 1):
        command = [sys.executable, "-m", "bench.scaler_step", str(JOB)]
        found = json.loads(subprocess.check_output(command, env=os.environ | variables))
        ratios.append(found["ratio"])
        stock, ours = 1e3 * found["stock"], 1e3 * found["lockstep"]
        print(f"{number:5} {stock:10.1f} {ours:12.1f} {ratios[-1]:7.3f}", flush=True)
    ratio = statistics.median(ratios)
    print(f"median ratio {ratio:.3f}, {TARGET.verdict(ratio)}\n")
