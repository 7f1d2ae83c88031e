"""Casts to and from float16. NumPy's own branch on every value, and would set the pace."""

import numpy as np

from reelcache.features.common.rows import Array

INFINITY_BITS = 0x7C00
_BLOCK = 2**15  # values; the temporaries stay in the processor's cache
# The bits of 2**-14 and 2**16 as float32. NumPy vectorises min and max only between two arrays.
_SMALLEST_NORMAL = np.full(_BLOCK, 113 << 23, np.int32)
_OVERFLOW = np.full(_BLOCK, 143 << 23, np.int32)


def to_half(values: Array) -> Array:
    """Bit for bit what `astype(float16)` gives, except that NaN becomes infinity."""
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            return values.astype(np.float16)
    bits = np.ravel(values).view(np.int32)
    out = np.empty(bits.shape, np.uint16)
    for start in range(0, len(bits), _BLOCK):
        block = bits[start : start + _BLOCK]
        size = block & 0x7FFFFFFF
        np.minimum(size, _OVERFLOW[: len(block)], out=size)
        half = size & 0x7F800000
        np.maximum(half, _SMALLEST_NORMAL[: len(block)], out=half)
        # Take 2**13 times the value's power of two, with the float16 exponent in its low bits.
        # Adding the value to that has the hardware round it, and leaves the float16 in those bits.
        half += half >> 13
        half += (13 << 23) - (113 << 10)
        np.add(half.view(np.float32), size.view(np.float32), out=half.view(np.float32))
        np.right_shift(block, 16, out=size)
        size &= 0x8000
        half |= size
        out[start : start + _BLOCK] = half
    return out.view(np.float16).reshape(values.shape)


def to_single(values: Array, out: Array | None = None) -> Array:
    """Bit for bit what `astype(float32)` gives for finite values, which are all that are stored."""
    out = np.empty(values.shape, np.float32) if out is None else out
    if values.dtype != np.float16:
        np.copyto(out, values, "same_kind")
        return out
    halves, singles = np.ravel(values).view(np.int16), out.reshape(-1)
    for start in range(0, len(halves), 4 * _BLOCK):
        block = slice(start, start + 4 * _BLOCK)
        bits = singles[block].view(np.int32)
        np.copyto(bits, halves[block])
        bits <<= 13
        bits &= ~0x70000000  # the sign's copies
        singles[block] *= np.float32(2.0**112)  # the difference of the two exponents' biases
    return out
