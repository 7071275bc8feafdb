"""Tells the user of what is allowed but may be a mistake."""

import sys

from lockstep.terminal import say


class Notices:
    """Prints each notice once, with the first row that it applies to."""

    def __init__(self) -> None:
        self.place = ""  # The row that is being read.
        self.given: set[str] = set()

    def give(self, notice: str) -> None:
        if notice not in self.given:
            self.given.add(notice)
            say(f"lockstep: {self.place}: {notice}", sys.stderr)
