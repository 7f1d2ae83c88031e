"""Pictures and animations, which Pillow reads."""

import re
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from reelcache.extract.media import container, jpeg
from reelcache.extract.media.colours import HDR_CURVES, over_white, tone_map
from reelcache.extract.media.geometry import Geometry
from reelcache.features.common.errors import MediaError
from reelcache.features.common.rows import Array

_SIGNATURES = {  # by Pillow's names
    "JPEG": re.escape(jpeg.START),
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1.{4,20}avi[fs])",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
}
_COLOUR_TAGS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}
_HEAD = 2**14  # bytes
# What Pillow and its plug-ins raise for bad data.
_BAD_DATA = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, RuntimeError),
    struct.error,
)


def picture_format(path: Path) -> str | None:
    with container.open_file(path) as file:
        head = file.read(_HEAD)
        found = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
        name = next(found, None)
        return None if name == "JPEG" and jpeg.is_stream(file) else name


def images(path: Path) -> Generator[Image.Image, None, None]:
    """Each frame, decoded. It is one object, so use a frame before taking the next."""
    with open_picture(path, checked=True) as image:
        for number in frame_numbers(image):
            image.seek(number)
            container.check_pixels(image.height, image.width)
            image.load()
            container.note_progress()
            yield image


def first_frame(path: Path) -> Array:
    with closing(images(path)) as frames:
        return upright_rgb(next(frames))


@contextmanager
def open_picture(path: Path, checked: bool = False) -> Iterator[Image.Image]:
    """Reads the header alone, unless it is to be `checked` for damage that decoding would hide."""
    if not (name := picture_format(path)):
        raise MediaError("is not a picture in a known format")
    if name == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        with container.open_file(path) as file:
            if checked:
                _check(file, name)
            tags = _colour_tags(file, name)
            with Image.open(file, formats=[name]) as image:
                image.info |= tags
                yield image
    except Image.DecompressionBombError:
        raise container.too_large("too many pixels") from None
    except _BAD_DATA:
        raise MediaError(
            f"is a {name} picture that is cut off, damaged or of a kind that Pillow cannot read; "
            "copy it again or convert it"
        ) from None


def frame_numbers(image: Image.Image) -> list[int]:
    """Further pictures in a photo are other views of it. A TIFF's may be previews."""
    numbers = range(getattr(image, "n_frames", 1))
    match image.format:
        case "MPO" | "HEIF":
            return [image.tell()]
        case "TIFF":
            sizes = [page.size for page in ImageSequence.Iterator(image)]
            return [number for number in numbers if sizes[number] == sizes[0]]
    # An APNG may begin with a picture for programs that cannot play it.
    return list(numbers[bool(image.info.get("default_image")) :])


def upright_rgb(image: Image.Image) -> Array:
    orientation = _orientation(image)
    signal = hdr_signal(image)
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    transparent = image.has_transparency_data
    pixels_HWC = np.asarray(image.convert("RGBA" if transparent else "RGB"))
    if signal:
        pixels_HWC = tone_map(pixels_HWC, *signal)
    if transparent:
        pixels_HWC = over_white(pixels_HWC)
    return Geometry.of_exif(pixels_HWC.shape[:2], orientation).upright(pixels_HWC)


def hdr_signal(image: Image.Image) -> tuple[int, int] | None:
    """Its transfer curve and primaries, if it is HDR."""
    tags = image.info.get("nclx_profile", {})
    curve = tags.get("transfer_characteristics")
    return (curve, tags["color_primaries"]) if curve in HDR_CURVES else None


def _check(file: IO[bytes], name: str) -> None:
    with Image.open(file, formats=[name]) as image:
        container.check_pixels(image.height, image.width)
        if name == "PNG":
            image.verify()  # its checksums
    if name == "JPEG":
        file.seek(0)
        jpeg.check_scans(file.read())


def _colour_tags(file: IO[bytes], name: str) -> dict[Any, Any]:
    """Pillow leaves these out for PNG and AVIF. They go where the HEIF plug-in puts them."""
    file.seek(0)
    pattern = _COLOUR_TAGS.get(name)
    if not pattern or not (found := re.search(pattern, file.read(_HEAD), re.DOTALL)):
        return {}
    primaries, curve = b"".join(found.groups())
    return {"nclx_profile": {"color_primaries": primaries, "transfer_characteristics": curve}}


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _BAD_DATA:  # viewers show such a photo as it is stored
        return 1


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep grey clips it at 255."""
    grey_HW, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= grey_HW.min() <= grey_HW.max() <= white:
        raise MediaError(f"has grey values outside 0 to {white}; convert it to 8 or 16 bits")
    shown = Image.fromarray(np.rint(grey_HW * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        shown.putalpha(Image.fromarray(grey_HW != image.info["transparency"]))
    return shown
