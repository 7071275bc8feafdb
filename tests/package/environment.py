"""A virtual environment outside the checkout. It is never activated, and inherits no variable."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import json_lines, set_flags

CHECKOUT = Path(__file__).parents[2]
# The job's loss ends near 2.2. That of random weights is 5.5.
DEMO_STEPS, DEMO_LOSS = 600, 3.0
SHORT_JOB = set_flags(["steps=3", "loss_scale.initial=1", "inject=[]", "parallel.tensor=1"])


def pip_install(python, *arguments, **options):
    """Runs the tests' own pip for that Python, which need have none."""
    command = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *arguments]
    subprocess.run(command, check=True, **options)


def site_packages_of(python):
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", code], text=True).strip())


class Environment:
    def __init__(self, folder, python):
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.python = self.bin / "python"
        self.site_packages = site_packages_of(self.python)
        self.variables = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}
        shutil.copytree(CHECKOUT / "examples", folder / "examples")
        self.demo = folder / "examples/demo/job.yaml"

    def borrow_libraries(self, python):
        """Stands for installing all that `python` has, which would take minutes and gigabytes."""
        (self.site_packages / "borrowed.pth").write_text(f"{site_packages_of(python)}\n")

    def run(self, program, *arguments, expect=0, within=(), **variables):
        """`within` is a command that runs the program, such as the one that hiding() returns."""
        done = subprocess.run(
            [*within, self.bin / program, *arguments],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == expect, done.stderr
        return done

    def history(self, run, *flags):
        return json_lines(self.run("lockstep", "history", run, "--json", *flags).stdout)

    def assert_trains_the_demo(self, run, within=()):
        self.run("lockstep", "train", self.demo, "--run-dir", run, within=within)
        history = self.history(run)
        assert history[-1]["step"] == DEMO_STEPS
        assert history[-1]["loss"] < DEMO_LOSS


def hiding(files, folders):
    """Returns a command that runs another in a mount namespace, where all these are empty."""
    mounts = [["mount", "--bind", "/dev/null", str(file)] for file in files]
    mounts += [["mount", "-t", "tmpfs", "none", str(folder)] for folder in folders]
    script = " && ".join([*map(shlex.join, mounts), 'exec "$@"'])
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
