"""Shows how much of the input has been tokenized."""

import sys
import time

from lockstep.terminal import write


class Progress:
    """Redraws a bar if stderr is a terminal, and otherwise prints a line every half minute."""

    def __init__(self, total_bytes: int) -> None:
        self.total = max(total_bytes, 1)
        self.terminal = sys.stderr is not None and sys.stderr.isatty()
        self.shown_at = time.monotonic()

    def show(self, done_bytes: int, tokens: int) -> None:
        if time.monotonic() - self.shown_at < (0.1 if self.terminal else 30):
            return
        self.shown_at = time.monotonic()
        filled = "#" * (30 * done_bytes // self.total)
        bar = f"[{filled:30}] {done_bytes / self.total:4.0%}  {tokens:,} tokens"
        write(bar + ("\r" if self.terminal else "\n"), sys.stderr)

    def clear(self) -> None:
        write("\x1b[K" if self.terminal else "", sys.stderr)
