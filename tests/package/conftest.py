import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.package.environment")

from tests.package.environment import CHECKOUT, Environment, hiding, pip_install  # noqa: E402


@pytest.fixture(scope="session")
def wheel():
    (only,) = Path(os.environ["LOCKSTEP_WHEELS"]).iterdir()
    return only


@pytest.fixture(scope="session")
def system_python():
    """A Python that owes nothing to the toolchain."""
    python = shutil.which("python3", path=os.defpath)
    too_old = "import sys; sys.exit(sys.version_info < (3, 11))"
    if python is None or subprocess.run([python, "-c", too_old], check=False).returncode:
        pytest.skip("needs the system's python3 to be 3.11 or later")
    return python


@pytest.fixture(scope="session")
def plain(wheel, system_python, tmp_path_factory):
    """The wheel and nothing else. Without an index, any dependency would fail the install."""
    environment = Environment(tmp_path_factory.mktemp("plain"), system_python)
    pip_install(environment.python, "--no-index", wheel)
    return environment


@pytest.fixture(scope="session")
def with_extras(wheel, tmp_path_factory):
    """The wheel, and the libraries of the extras `prepare` and `tensorboard`."""
    environment = Environment(tmp_path_factory.mktemp("with extras"), sys.executable)
    pip_install(environment.python, "--no-index", wheel)
    environment.borrow_libraries(os.environ["LOCKSTEP_PYTHON"])
    return environment


@pytest.fixture(scope="session")
def bare_host():
    """A command that runs another without the checkout, the toolchain and NVIDIA's libraries."""
    known = subprocess.check_output(["/sbin/ldconfig", "--print-cache"], text=True)
    libraries = re.findall(r"=> (.*/lib(?:cuda|cublas|cudnn|nccl)[^/]*)$", known, re.MULTILINE)
    folders = [CHECKOUT, os.environ["LOCKSTEP_CUDA_ROOT"], os.environ["LOCKSTEP_CACHE"]]
    command = hiding({Path(file).resolve() for file in libraries}, filter(None, folders))
    if subprocess.run([*command, "true"], cwd="/", check=False).returncode:
        pytest.skip("needs a mount namespace")
    return command
