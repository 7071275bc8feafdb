"""The three commands that pip puts on PATH. Each turns into the compiled program of its name.

No Python process stays between the caller and the program, so the pid, the signals and the exit
code are the program's own.
"""

import os
import signal
import sys

from lockstep import programs
from lockstep.errors import EXIT_BAD_INPUT


def become(name: str) -> int:
    """Returns only if the program cannot be run."""
    # Not find(), because PATH and LOCKSTEP_BIN may lead back to this very command.
    program = programs.own_folder() / name
    # cli/launcher/python.cc runs this same Python, whether or not its environment is activated.
    # The search path is what leads to the libraries of `pip install --user` or `--target`.
    variables = os.environ | {
        "LOCKSTEP_PIP_PYTHON": sys.executable,
        "LOCKSTEP_PIP_SEARCH_PATH": os.pathsep.join(sys.path),
    }
    # Python ignores these two signals, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execve(program, [str(program), *sys.argv[1:]], variables)
    except OSError as error:
        print(
            f"lockstep: {program}: cannot be run: {error.strerror}. Install lockstep-train again, "
            "or in a checkout run ./dev build.",
            file=sys.stderr,
        )
        return EXIT_BAD_INPUT


def lockstep() -> int:
    return become("lockstep")


def coordinator() -> int:
    return become("lockstep-coordinator")


def worker() -> int:
    return become("lockstep-worker")
