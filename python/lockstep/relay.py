"""A training process's end of `lockstep relay`. docs/protocol.md describes the lines.

The relay is a process of its own, so that gRPC's threads stay out of one that forks, and a
heartbeat never waits for the GIL.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep import programs

Message = dict[str, Any]


class RunError(RuntimeError):
    """The run cannot go on with these ranks. The text has the cause and a remedy."""


_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # The relay learns of this process's death from the socket's end, which a child must not delay.
    for inherited in list(_open_sockets):
        if inherited.fileno() >= 0:
            os.close(inherited.detach())


os.register_at_fork(after_in_child=_close_inherited_sockets)


def _end(channel: socket.socket, process: subprocess.Popen[bytes], finished: bool) -> None:
    if channel.fileno() < 0:
        return
    with contextlib.suppress(OSError):
        if finished:
            channel.sendall(b'{"leave": true}\n', socket.MSG_NOSIGNAL)
        channel.shutdown(socket.SHUT_RDWR)
    channel.close()
    process.wait()


def _end_unasked(channel: socket.socket, process: subprocess.Popen[bytes]) -> None:
    # Python sets last_value once it has printed an exception that nothing caught.
    _end(channel, process, finished=not hasattr(sys, "last_value"))


class Relay:
    """One relay, which ends with this object or with the process. Not thread-safe."""

    def __init__(self, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        with theirs:
            # In a session of its own, it outlives a signal to the job, and can say what happened.
            self._process = subprocess.Popen(
                [programs.find("lockstep"), "relay", *flags],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=environment,
                start_new_session=True,
            )
        _open_sockets.add(self._socket)
        self._lines = self._socket.makefile("rb")
        self._error = ""
        self._finalizer = weakref.finalize(self, _end_unasked, self._socket, self._process)

    def send(self, request: Message) -> None:
        # If the relay has gone, the next receive() says why.
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, kind: str) -> Message:
        """Waits for the next reply. After an error, each later call raises it again."""
        if self._error:
            raise RunError(self._error)
        self._error = "a wait for the coordinator was interrupted. Start the ranks again."
        try:
            line = self._lines.readline()
        except ConnectionResetError:
            line = b""
        reply: dict[str, Message] = json.loads(line) if line else {}
        if kind in reply:
            self._error = ""
            return reply[kind]
        died = f"lockstep relay (pid {self._process.pid}) has died. Start the ranks again."
        self._error = reply.get("error", {}).get("message", died)
        self.close()
        raise RunError(self._error)

    def close(self) -> None:
        """Tells the coordinator that this rank has finished, and waits for the relay to exit."""
        self._lines.close()
        if self._finalizer.detach():
            _end(self._socket, self._process, finished=not self._error)
