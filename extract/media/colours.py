"""Turns a decoded frame, HDR included, into opaque 8-bit RGB. Matrices are numbered as in H.273.

Curves and primaries go by their numbers in ITU-T H.273. The formulas are those of BT.2100.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from av import VideoFormat, VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image, ImageFilter

from reelcache.features.common.errors import MediaError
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


_RESERVED, _YCGCO, _CONSTANT_LUMINANCE, _FROM_PRIMARIES = 3, 8, 10, 12
_BY_PRIMARIES = {1: "ITU709", 5: "ITU601", 6: "ITU601", 9: "BT2020"}
_REFUSED_MATRICES = {
    11: "SMPTE 2085",
    _FROM_PRIMARIES: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2 (Dolby Vision profile 5)",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


class Colours:
    """Converts by the frame's own matrix, range and transfer curve."""

    def __init__(self, alpha_may_be_padding: bool = False) -> None:
        self._reformatter = VideoReformatter()
        self._alpha_may_be_padding = alpha_may_be_padding

    def rgb(self, frame: VideoFrame) -> Array:
        pixels_HWC = self._by_matrix(frame)
        if frame.color_trc in HDR_CURVES:
            pixels_HWC = tone_map(pixels_HWC, frame.color_trc, frame.color_primaries)
        if pixels_HWC.shape[2] == 3:
            return pixels_HWC
        if self._alpha_may_be_padding and not pixels_HWC[..., 3].any():
            return pixels_HWC[..., :3]
        return over_white(pixels_HWC)

    def _by_matrix(self, frame: VideoFrame) -> Array:
        matrix, target = frame.colorspace, "rgba" if has_alpha(frame.format.name) else "rgb24"
        if matrix in (_YCGCO, _CONSTANT_LUMINANCE) and not frame.format.is_rgb:
            # FFmpeg's scaler knows neither, so it only brings the planes to full size and range.
            alike = {"src_colorspace": "ITU709", "dst_colorspace": "ITU709"}
            planes_CHW = self._reformat(frame, "yuv444p", dst_color_range="JPEG", **alike)
            convert = _from_ycgco if matrix == _YCGCO else _from_constant_luminance
            return look_up(np.dstack(tuple(planes_CHW)), convert)
        if matrix == _RESERVED:
            return self._reformat(frame, target, src_colorspace="ITU601")
        if matrix == _FROM_PRIMARIES and frame.color_primaries in _BY_PRIMARIES:
            return self._reformat(
                frame, target, src_colorspace=_BY_PRIMARIES[frame.color_primaries]
            )
        if matrix in _REFUSED_MATRICES:
            raise MediaError(
                f"has colours in the {_REFUSED_MATRICES[matrix]} matrix, which cannot be converted "
                "here; re-encode it as BT.709"
            )
        return self._reformat(frame, target)

    def _reformat(self, frame: VideoFrame, target: str, **options: Any) -> Array:
        flags: int = Interpolation.BICUBIC
        if frame.color_trc in HDR_CURVES:  # else it is a level too dark, and the curve is steep
            flags |= Interpolation.FULL_CHR_H_INT
        converted = self._reformatter.reformat(
            frame, format=target, interpolation=flags, threads=1, **options
        )
        return converted.to_ndarray()


@cache
def has_alpha(pixel_format: str) -> bool:
    described = VideoFormat(pixel_format)
    return len(described.components) in (2, 4) and not described.has_palette


def over_white(pixels_HW4: Array) -> Array:
    """What is transparent shows white, as on a page."""
    layer = Image.fromarray(pixels_HW4)
    ground = Image.new("RGB", layer.size, "white")
    ground.paste(layer, mask=layer)
    return np.asarray(ground)


def _centred(planes_N3: Array) -> Array:
    return np.asarray(planes_N3 - np.array([0, 128, 128]) / 255).T


def _from_ycgco(planes_N3: Array) -> Array:
    luma, green, orange = _centred(planes_N3)
    return np.stack([luma - green + orange, luma + green, luma - green - orange], axis=1)


def _from_constant_luminance(planes_N3: Array) -> Array:
    """BT.2020's second form, whose luma is taken in linear light."""
    luma, cb, cr = _centred(planes_N3)
    red = (luma + cr * np.where(cr <= 0, 1.7184, 0.9936)).clip(0, 1)
    blue = (luma + cb * np.where(cb <= 0, 1.9404, 1.5816)).clip(0, 1)
    of_red, of_green, of_blue = BT2020_LUMA
    light = ((_linear(luma) - of_red * _linear(red) - of_blue * _linear(blue)) / of_green).clip(0)
    green = np.where(light < 0.018, 4.5 * light, 1.099 * light**0.45 - 0.099)
    return np.stack([red, green, blue], axis=1)


def _linear(signal: Array) -> Array:
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
