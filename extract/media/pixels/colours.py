"""Turns a decoded frame into opaque 8-bit RGB. Matrices go by their numbers in ITU-T H.273."""

from functools import cache
from typing import Any

import numpy as np
from av import VideoFormat, VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from reelcache.extract.media.pixels.tones import BT2020_LUMA, HDR_CURVES, look_up, tone_map
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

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
