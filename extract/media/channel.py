"""Messages between the pool and its own processes. Arrays cross without being copied or parsed."""

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from reelcache.features.common.rows import Array

Allocate: TypeAlias = Callable[[int], Array]  # that many bytes, for an array to arrive in

_COUNT = struct.Struct("q")


def plain_buffer(size: int) -> Array:
    return np.empty(size, np.uint8)


def send(connection: socket.socket, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    connection.sendall(np.array([len(parts), *map(len, parts)], np.int64).tobytes())
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket, allocate: Allocate = plain_buffer) -> Any:
    """Raises `EOFError` if the other end is gone, and `BlockingIOError` if it stays silent."""
    (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
    sizes = np.frombuffer(_read(connection, count * _COUNT.size), np.int64)
    head, *buffers = (_read(connection, size, allocate) for size in sizes.tolist())
    return pickle.loads(head, buffers=buffers)


def limit_silence(connection: socket.socket, seconds: float) -> None:
    # Python's own timeout reads in small pieces, and waits for the interpreter lock after each.
    interval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)


def _read(connection: socket.socket, size: int, allocate: Allocate = plain_buffer) -> memoryview:
    whole = rest = allocate(size).data
    while rest:
        count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if count == 0:
            raise EOFError
        rest = rest[count:]
    return whole
