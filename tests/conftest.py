import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness import PROGRAMS, REFERENCE, Run  # noqa: E402


@pytest.fixture
def run(tmp_path):
    """A run of the gpt2 case, not yet started."""
    return Run(tmp_path / "run")


@pytest.fixture
def case(tmp_path):
    """A copy of the gpt2 case, to change."""
    shutil.copy(REFERENCE / "words.txt", tmp_path)
    return shutil.copytree(REFERENCE / "gpt2", tmp_path / "case")


@pytest.fixture
def spawn():
    """Starts a program in a process group of its own. None outlives the test.

    A bare name is one of ours.
    """
    started = []

    def start(program, *arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
        started.append(
            subprocess.Popen([PROGRAMS / program, *arguments], process_group=0, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
