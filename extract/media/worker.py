"""A decoder process: `python -m reelcache.extract.media.worker SOCKET PARENT`.

It sends "" once it has started. For each file it then sends pieces, None as a sign of progress,
and at last "" or the reason why it could not go on.
"""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from reelcache.extract.media import channel, container
from reelcache.extract.media.decoding import pieces

_PULSE_SECONDS = 0.25


def serve(connection: socket.socket, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sending = threading.Lock()

    def send(message: Any) -> None:
        with sending:
            channel.send(connection, message)

    with suppress(EOFError, ConnectionError):
        send("")
        threading.Thread(target=_pulse, args=(connection, sending, parent), daemon=True).start()
        while True:
            path, requests = channel.receive(connection)
            try:
                for piece in pieces(path, requests):
                    send(piece)
                    del piece
            except Exception as error:  # whatever one file provokes costs that file alone
                cause = getattr(error, "strerror", None) or error
                send(f"decoding raised {type(error).__name__}: {cause}")
            else:
                send("")


def _pulse(connection: socket.socket, sending: threading.Lock, parent: int) -> None:
    """Tell the pool that a long file is still advancing, and never outlive it."""
    reported = 0
    with suppress(ConnectionError):
        while os.getppid() == parent:
            time.sleep(_PULSE_SECONDS)
            if container.packets_read != reported and sending.acquire(blocking=False):
                reported = container.packets_read
                channel.send(connection, None)
                sending.release()
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
