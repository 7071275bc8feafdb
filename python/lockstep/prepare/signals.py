"""Turns the signals that ask the program to stop into an exception, so that it cleans up."""

import signal

from lockstep.errors import Failure

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        # With SIG_IGN, Python would complain about a signal that has arrived already.
        signal.signal(number, lambda *_: None)


def stop(number: int, _frame: object) -> None:
    ignore_stop_signals()  # A second signal must not interrupt the cleaning.
    raise Failure(f"interrupted by {signal.Signals(number).name}. No file was written.")


def raise_on_stop_signals() -> None:
    """A signal that is ignored already, as under nohup, stays ignored."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
