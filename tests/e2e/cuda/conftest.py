"""The CUDA worker's real source, on the host harness and the doubles. No GPU is involved."""

import json
import os
import shutil
import subprocess

import pytest

from tests.harness import PROGRAMS, REFERENCE, Run, set_flags


@pytest.fixture(scope="session")
def toolkit():
    if not os.environ.get("LOCKSTEP_CUDA_ROOT"):
        pytest.skip("no CUDA toolkit")


@pytest.fixture(scope="session")
def doubled(tmp_path_factory, toolkit):
    """The three programs, with the worker that is linked against the doubles."""
    folder = tmp_path_factory.mktemp("doubled")
    worker = PROGRAMS.parent / "tests/cuda/lockstep-worker"
    for program in (PROGRAMS / "lockstep", PROGRAMS / "lockstep-coordinator", worker):
        shutil.copy(program, folder)
    return folder


@pytest.fixture
def train(tmp_path, doubled, monkeypatch):
    """Trains a case in the run folder `name`. Other keywords set DOUBLE_* variables."""

    def start(*settings, case="gpt2", job=None, name="run", expect=0, **scene):
        with monkeypatch.context() as patch:
            for key, value in scene.items():
                patch.setenv(f"DOUBLE_{key.upper()}", str(value))
            run = Run(tmp_path / name, job or REFERENCE / case / "job.json", doubled)
            return run.train("device=cuda", *settings, expect=expect)

    return start


@pytest.fixture
def step_cost(toolkit):
    def count(job, *settings):
        command = [PROGRAMS.parent / "tests/cuda/step-cost", job, "--json", *set_flags(settings)]
        return json.loads(subprocess.check_output(command))

    return count
