"""Memory for batches. It is reused, since fresh pages cost half as much as reading into them."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from reelcache.features.common.rows import Array

_REUSED_BYTES = range(2**22, 2**27 + 1)
_spare: deque[Array] = deque(maxlen=2)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """As `np.empty`. The memory comes back once the array and all its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _REUSED_BYTES:
        return np.empty(shape, dtype)
    memory = None
    with suppress(IndexError):
        memory = _spare.pop()
    if memory is None or not size <= len(memory) <= 2 * size:
        memory = np.empty(size, np.uint8)
    # Its base is not an array, so every view of it keeps this very object alive.
    lent = np.frombuffer(memory.data[:size], dtype)
    weakref.finalize(lent, _spare.append, memory)
    return lent.reshape(shape)
