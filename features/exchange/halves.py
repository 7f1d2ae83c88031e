"""Casts to and from float16. NumPy's own branch on every value, and would set an import's pace."""

from functools import cache

import numpy as np

from reelcache.features.rows import Array

INFINITY_BITS = 0x7C00
_BLOCK = 2**15  # values; the temporaries stay in the processor's cache
_SMALLEST_NORMAL_BITS = 113 << 23  # 2**-14 as a float32
_OVERFLOW_BITS = 143 << 23  # 2**16


def to_half(values: Array) -> Array:
    """Bit for bit what `astype(float16)` gives, except that NaN becomes infinity."""
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            return values.astype(np.float16)
    bits = np.ravel(values).view(np.int32)
    out = np.empty(bits.shape, np.uint16)
    for start in range(0, len(bits), _BLOCK):
        block = bits[start : start + _BLOCK]
        size = np.minimum(block & 0x7FFFFFFF, _OVERFLOW_BITS)
        power = np.maximum(size & 0x7F800000, _SMALLEST_NORMAL_BITS)
        # Adding 2**13 times the value's own power of two makes the hardware round it to 11 bits.
        shifter = power + (13 << 23)
        half = (size.view(np.float32) + shifter.view(np.float32)).view(np.int32) - shifter
        half += (power - _SMALLEST_NORMAL_BITS) >> 13
        half |= (block >> 16) & 0x8000
        out[start : start + _BLOCK] = half
    return out.view(np.float16).reshape(values.shape)


def to_single(values: Array) -> Array:
    if values.dtype != np.float16:
        return values.astype(np.float32)
    bits = np.ravel(values).view(np.uint16)
    out = np.empty(bits.shape, np.float32)
    for start in range(0, len(bits), _BLOCK):
        block = slice(start, start + _BLOCK)
        _every_half().take(bits[block], out=out[block], mode="wrap")
    return out.reshape(values.shape)


@cache
def _every_half() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
