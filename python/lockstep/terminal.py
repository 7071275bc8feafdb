"""Prints lines that a terminal cannot take for commands, whatever a path or a file holds."""

import os
import re
import sys
import warnings
from contextlib import suppress
from typing import TextIO

# Control characters, and the surrogates that stand for the bytes of a path that are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\udc80-\udcff]")


def escape(match: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def write(text: str, stream: TextIO | None) -> None:
    """Writes `text` as it is. A closed terminal or a full log does not fail the work."""
    if stream is not None:
        with suppress(OSError):
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


def say(line: str, stream: TextIO | None) -> None:
    write(UNPRINTABLE.sub(escape, line) + "\n", stream)


def silence_libraries() -> None:
    """Leaves stderr to Python alone, because a Rust panic prints raw text and a backtrace."""
    os.environ["RUST_BACKTRACE"] = "0"  # Rust hangs if memory runs out while it makes one.
    os.environ["TRANSFORMERS_VERBOSITY"] = "critical"
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    warnings.simplefilter("ignore")
    if sys.stderr is not None:
        sys.stderr = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
