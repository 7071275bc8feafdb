"""usage: python -m lockstep.extras MODULE ARGUMENT...

Runs one of Lockstep's modules if this Python has its libraries, and otherwise says what to install.
pip installs them only on request, as the extras in pyproject.toml, so they may be missing or old.
"""

import re
import runpy
import shlex
import sys
from importlib import metadata

from lockstep.errors import EXIT_BAD_INPUT
from lockstep.terminal import say

# What each module does for the user, and the extra that it needs.
MODULES = {
    "lockstep.download": ("fetching a model from the hub", "prepare"),
    "lockstep.locate": ("decoding tokens", "prepare"),
    "lockstep.prepare": ("tokenizing", "prepare"),
    "lockstep.tensorboard": ("writing for TensorBoard", "tensorboard"),
}


def requirements_of(extra: str) -> list[str]:
    lines = [line.partition(";") for line in metadata.requires("lockstep-train") or []]
    return [wanted.strip() for wanted, _, marker in lines if re.search(rf"\b{extra}\b", marker)]


def numbers_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def is_met(requirement: str) -> bool:
    name, _, oldest = requirement.partition(">=")
    try:
        return numbers_of(metadata.version(name)) >= numbers_of(oldest)
    except metadata.PackageNotFoundError:
        return False


def main() -> int:
    module = sys.argv.pop(1)
    purpose, extra = MODULES[module]
    if lacking := [wanted for wanted in requirements_of(extra) if not is_met(wanted)]:
        say(
            f"lockstep: {purpose} needs the libraries of lockstep-train[{extra}]. Run "
            f"`{shlex.join([sys.executable, '-m', 'pip', 'install', *lacking])}`, or set "
            "LOCKSTEP_PYTHON to another Python that has them.",
            sys.stderr,
        )
        return EXIT_BAD_INPUT
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
