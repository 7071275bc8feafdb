"""The commands that the README gives a new user."""

import os
import subprocess
from pathlib import Path

from tests.harness import Run

TOP = Path(__file__).parents[2]


def test_the_demo_learns_through_real_overflows(tmp_path):
    rows = Run(tmp_path, TOP / "examples/demo/job.yaml").train("steps=100").history()
    assert rows[0]["reason"] == "gradient_overflow"
    assert sum(row["applied"] for row in rows[50:]) >= 48
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"]


def test_an_installation_needs_only_itself_and_the_c_and_cuda_libraries(tokenized, tmp_path):
    subprocess.run([TOP / "dev", "install", "first"], cwd=tmp_path, check=True, capture_output=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved here")
    toolkit = os.environ.get("LOCKSTEP_CUDA_ROOT") or "/lib"
    for program in (prefix / "bin").iterdir():
        for line in subprocess.check_output(["ldd", program], text=True).splitlines():
            path = line.partition(" => ")[2]
            assert not path or path.startswith((str(prefix), "/lib", "/usr/lib", toolkit)), line
    run = Run(tmp_path / "run", tokenized.parent / "job.json")
    subprocess.run([prefix / "bin/lockstep", *run.arguments("parallel.data=2")], check=True, env={})
    assert len(run.history()) == 14
