"""Brings HDR to the BT.709 colours and the range that networks were trained on.

Curves and primaries go by their numbers in ITU-T H.273. The formulas are those of BT.2100.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageFilter

from reelcache.features.common.rows import Array

PQ, HLG = 16, 18
HDR_CURVES = (PQ, HLG)
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])

_WHITE_NITS = 203  # of paper or a white shirt, by BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.5  # of white: light below this is left as it is
_DISPLAY_GAMMA = 2.4
_TABLE_SIDE = 65

# Where red, green and blue lie in the chromaticity diagram.
_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))
_PRIMARIES = {1: _BT709, 12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))}
_D65 = (0.3127, 0.3290)


def tone_map(pixels_HWC: Array, curve: int, primaries: int) -> Array:
    """Of 8-bit RGB or RGBA. One curve serves every frame, so that none depends on another."""
    return look_up(pixels_HWC, _sdr, curve, primaries)


def look_up(pixels_HWC: Array, convert: Callable[..., Array], *settings: int) -> Array:
    """Applies `convert`, which maps (N, 3) colours from 0 to 1, through a table."""
    return np.asarray(Image.fromarray(pixels_HWC).filter(_table(convert, *settings)))


@cache
def _table(convert: Callable[..., Array], *settings: int) -> ImageFilter.Color3DLUT:
    grid_N3 = np.indices((_TABLE_SIDE,) * 3).reshape(3, -1)[::-1].T / (_TABLE_SIDE - 1)
    table_N3 = convert(grid_N3, *settings).clip(0, 1)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, np.ascontiguousarray(table_N3, np.float32))


def _sdr(signal_N3: Array, curve: int, primaries: int) -> Array:
    nits_N3 = _pq_nits(signal_N3) if curve == PQ else _hlg_nits(signal_N3)
    to_bt709 = np.linalg.solve(_to_xyz(_BT709), _to_xyz(_PRIMARIES.get(primaries, _BT2020)))
    light_N3 = (nits_N3 @ to_bt709.T / _WHITE_NITS).clip(0)
    excess_N3 = (light_N3 - _KNEE).clip(0)  # highlights approach 1 without reaching it
    shown_N3 = light_N3.clip(None, _KNEE) + (1 - _KNEE) * excess_N3 / (excess_N3 + 1 - _KNEE)
    return np.asarray(shown_N3 ** (1 / _DISPLAY_GAMMA))


def _pq_nits(signal_N3: Array) -> Array:
    m1, m2, c1, c2, c3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
    root_N3 = signal_N3 ** (1 / m2)
    return np.asarray(10_000 * ((root_N3 - c1).clip(0) / (c2 - c3 * root_N3)) ** (1 / m1))


def _hlg_nits(signal_N3: Array) -> Array:
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    scene_N3 = np.where(signal_N3 <= 0.5, signal_N3**2 / 3, (np.exp((signal_N3 - c) / a) + b) / 12)
    return np.asarray(_HLG_PEAK_NITS * (scene_N3 @ BT2020_LUMA)[:, None] ** 0.2 * scene_N3)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Array:
    xyz_34 = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return np.asarray(xyz_34[:, :3] * np.linalg.solve(xyz_34[:, :3], xyz_34[:, 3]))
