"""Both ways to install, the wheel and a git URL, give the cluster and the client for PyTorch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.package.environment import CHECKOUT, Environment, pip_install

EXAMPLE = "examples/pytorch/plain.py"


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True)


def commit_the_checkout(repository):
    """Makes a repository of the files as they are now, so that uncommitted work is tested too."""
    listing = git(CHECKOUT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.split("\0"):
        if (CHECKOUT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name, follow_symlinks=False)
    git(repository, "init", "--quiet")
    git(repository, "add", "--all", "--force")
    git(repository, "commit", "--quiet", "--no-gpg-sign", "--message", "The checkout")


def bazel_output_bases():
    """Each Bazel server has one, and it stays after the server has gone."""
    return set(Path(os.environ["LOCKSTEP_ENV"], "share/bazel").iterdir())


def install_from_git(environment):
    repository, temporary = environment.folder / "repository", environment.folder / "temporary"
    commit_the_checkout(repository)
    temporary.mkdir()
    before = bazel_output_bases()
    variables = os.environ | {"TMPDIR": str(temporary)}
    url = f"git+{repository.as_uri()}"
    pip_install(environment.python, "--no-cache-dir", url, env=variables)
    shutil.rmtree(repository)
    assert list(temporary.iterdir()) == []
    assert bazel_output_bases() == before


@pytest.fixture(scope="module", params=["from_wheel", "from_git"])
def installed(request, wheel, tmp_path_factory):
    # The tests' Python is of the same version as the one that has PyTorch.
    environment = Environment(tmp_path_factory.mktemp(request.param), sys.executable)
    if request.param == "from_git":
        install_from_git(environment)
    else:
        pip_install(environment.python, "--no-index", wheel)
    environment.borrow_libraries(os.environ["LOCKSTEP_TORCH_PYTHON"])
    return environment


def test_the_demo_trains(installed, tmp_path):
    installed.assert_trains_the_demo(tmp_path / "run")


def test_only_lockstep_torch_imports_torch(installed):
    code = "import sys, {}; print('torch' in sys.modules)"
    assert installed.run("python", "-c", code.format("lockstep.programs")).stdout == "False\n"
    assert installed.run("python", "-c", code.format("lockstep.torch")).stdout == "True\n"


@pytest.mark.parametrize(
    "launcher",
    [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]],
    ids=["alone", "torchrun"],
)
def test_the_clients_example_runs(installed, launcher, tmp_path):
    installed.run("python", *launcher, EXAMPLE, "--run-dir", tmp_path / "run")
    assert installed.history(tmp_path / "run")
