"""Reads UTF-8 text however it was saved, and names the line of a byte that is not text."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lockstep.errors import BadInput

BLOCK = 1 << 16  # So many characters are read and tokenized at a time.


def decode(stream: IO[bytes]) -> io.TextIOWrapper:
    """Undoes a byte order mark and CRLF.

    A byte that is not UTF-8 becomes a lone surrogate, so that check_text() can name its line.
    """
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def check_text(text: str, path: Path, line: int) -> str:
    """Returns `text`, which starts on `line` of the file, unless it has a NUL or a bad byte."""
    if (at := text.find("\0")) >= 0:
        cause = "has a NUL byte, so it is in UTF-16 or is not text"
    else:
        try:
            text.encode()
            return text
        except UnicodeEncodeError as error:
            at = error.start
            cause = f"has the byte {ord(text[at]) & 0xFF:#x}, so it is not UTF-8, "
            cause += "but perhaps Latin-1 or Windows-1252"
    line += text.count("\n", 0, at)
    raise BadInput(f"{path}:{line}: {cause}. Save it as UTF-8.")


class PlainText:
    """A file's text, with no blank lines at either end and with one last newline."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self.stream, self.path = stream, path
        # The lines of the file that hold the first and the last of the text yielded so far.
        self.first_line = self.last_line = 1

    def blocks(self) -> Iterator[str]:
        # Newlines at the end of a block are held back until more text follows them.
        line, held, begun = 1, 0, False
        while block := check_text(self.stream.read(BLOCK), self.path, line):
            line += block.count("\n")
            if not begun:
                block = block.lstrip("\n")
                self.first_line = line - block.count("\n")
            if body := block.rstrip("\n"):
                for start in range(0, held, BLOCK):
                    yield "\n" * min(BLOCK, held - start)
                self.last_line = line - (len(block) - len(body))
                yield body
                held, begun = 0, True
            held += len(block) - len(body)
        if begun:
            yield "\n"
