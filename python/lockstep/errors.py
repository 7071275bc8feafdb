"""The errors that end the program. Each message names the place, the cause and a remedy."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2

WRITE_REMEDIES = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise `ulimit -f`, or prepare fewer files at a time.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


class BadInput(Exception):
    """Only the user can cure it. The program exits with 2."""


class Failure(BaseException):
    """The same command may work another time. The program exits with 1.

    A signal raises it at any point, so `except Exception` must not catch it.
    """


class BadRow(Exception):
    """A cause and a remedy. The code that knows the row's place turns it into BadInput."""


def brief(error: object) -> str:
    """Returns the start of a library's message on one line, without its full stop."""
    text = " ".join(str(error)[:2000].split()).rstrip(".")
    return text if len(text) <= 300 else text[:300] + " [...]"


def lacks_library(error: ImportError) -> BadInput:
    return BadInput(
        f"{sys.executable} lacks the {(error.name or brief(error)).split('.')[0]} library. "
        "Install lockstep-train[prepare], use what ./dev install gives, or set LOCKSTEP_PYTHON."
    )


def cannot_write(prefix: str, error: OSError) -> str:
    remedy = WRITE_REMEDIES.get(error.errno or 0, "Name a folder that exists and is writable.")
    return f"{prefix}.bin: cannot be written: {error.strerror}. {remedy}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names `path` in the errors of the system that arise while it is worked on."""
    try:
        yield
    except OSError as error:
        kind = Failure if error.errno == errno.EIO else BadInput
        raise kind(
            f"{path}: cannot be read: {error.strerror}. Name a regular file that you can read."
        ) from None
    except ImportError as error:  # Each format imports its library when it is first met.
        raise lacks_library(error) from None
    except MemoryError:
        raise Failure(f"{path}: ran out of memory. Allow the program 1.5 GiB.") from None
