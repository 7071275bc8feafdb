"""A TCPStore that listens on 127.0.0.1 only. Left to itself, it listens on every interface.

As a program, it serves one until it is ended, and writes its port to the file that it is given.
"""

import signal
import socket
import sys
from pathlib import Path
from typing import Any

from torch import distributed

HOST = "127.0.0.1"


def serve_store() -> Any:
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


if __name__ == "__main__":
    store = serve_store()
    Path(sys.argv[1]).write_text(str(store.port))
    signal.pause()
