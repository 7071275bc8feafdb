import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def python(*arguments, ranks=1):
    """Runs Python on the CPU, under torchrun if there are several ranks. Returns its output."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    changes = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT)]),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    # Frameworks that have run in this process leave their settings in the environment.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ACCELERATE_", "FSDP_"))}
    command = [sys.executable, *(torchrun if ranks > 1 else []), *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=inherited | changes, **options) as process:
        try:
            output, errors = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
            output, errors = process.communicate()
    assert process.returncode == 0, output[-2000:] + errors[-12000:]
    return output
