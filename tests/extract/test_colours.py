"""HDR, rare colour matrices, transparency and cropping in video."""

import struct

import numpy as np
import pytest

from reelcache.extract.media.video import Video
from reelcache.features.common.errors import MediaError
from reelcache.features.store.legacy.pictures import was_misread
from tests.extract.test_video import PLAYABLE
from tests.extract.videos import H264, HEVC, awkward, ffmpeg  # noqa: F401

# ruff: noqa: F811

RED = "-f lavfi -i color=0xC03020:s=64x64:d=0.08,format=gbrp"
AS_BT709 = "setparams=color_primaries=bt709:color_trc=bt709:colorspace=gbr:range=pc"


def first(path):
    with Video(path) as video:
        return video.frames([0])[0].astype(int)


def zscale(source, conversion, *options):
    """The reference encodings come from the zimg library."""
    if b"zscale" not in ffmpeg("-filters"):
        pytest.skip("this ffmpeg has no zscale filter")
    ffmpeg(source, f"-vf {AS_BT709},zscale={conversion}:r=tv,format=yuv420p10le", *options)


# zimg applies HLG's system gamma to each channel, and BT.2100 to the luminance.
@pytest.mark.parametrize(("curve", "levels"), [("smpte2084", 8), ("arib-std-b67", 20)])
def test_hdr_shows_the_colour_that_was_filmed(tmp_path, curve, levels):
    tags = f"-color_trc {curve} -color_primaries bt2020 -colorspace bt2020nc"
    zscale(
        RED,
        f"p=bt2020:t={curve}:m=2020_ncl:npl=203",
        HEVC + ":lossless=1",
        tags,
        tmp_path / "a.mov",
    )
    assert np.abs(first(tmp_path / "a.mov") - [192, 48, 32]).max() <= levels
    assert was_misread(tmp_path / "a.mov")


@pytest.mark.parametrize(
    ("options", "white"),
    [("-color_trc smpte2084", 0.58), ("-color_trc arib-std-b67", 0.75), (":atc-sei=18", 0.75)],
)
def test_hdr_highlights_stay_apart(tmp_path, options, white):
    ramp = "-f lavfi -i color=s=220x64:d=0.08,format=yuv420p10le,geq=64+4*X:512:512"
    ffmpeg(
        ramp, f"{HEVC}:lossless=1{'' if options[0] == ':' else ' '}{options}", tmp_path / "a.mp4"
    )
    row = first(tmp_path / "a.mp4")[32, :, 1]
    assert row[0] == 0 and (np.diff(row) >= -1).all()
    assert row[round(219 * white)] == pytest.approx(226, abs=3)  # BT.2408's reference white
    assert 235 < row[round(219 * (white + 0.1))] < row[-1]
    assert was_misread(tmp_path / "a.mp4")


# For constant luminance, zimg reads the source with a gamma of 2.4 and writes BT.2020's curve.
@pytest.mark.parametrize(
    ("conversion", "tag", "red"),
    [("ycgco", "ycgco", [192, 48, 32]), ("2020_cl", "bt2020c", [181, 21, 8])],
)
def test_rare_colour_matrices(tmp_path, conversion, tag, red):
    zscale(RED, f"m={conversion}", HEVC, f"-colorspace {tag}", tmp_path / "a.mp4")
    assert np.abs(first(tmp_path / "a.mp4") - red).max() <= 6


@pytest.mark.parametrize(("number", "refusal"), [(3, None), (12, None), (14, "ICtCp matrix")])
def test_other_matrix_tags(tmp_path, number, refusal):
    tags = f"-bsf:v h264_metadata=matrix_coefficients={number}:colour_primaries=6"
    ffmpeg(RED, H264, tags, tmp_path / "a.h264")
    if refusal:
        with pytest.raises(MediaError, match=refusal):
            first(tmp_path / "a.h264")
    else:
        assert np.abs(first(tmp_path / "a.h264") - [192, 48, 32]).max() <= 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("prores.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
        ("png.mov", "-c:v png"),
        ("vp9.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p"),
        ("vp8.webm", "-c:v libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
    ],
)
def test_what_is_transparent_is_white(tmp_path, name, options):
    source = "-f lavfi -i color=s=64x64:d=0.2,format=gbrap,geq=r=0:g=0:b=0:a='255*lt(X,16+8*N)'"
    ffmpeg(source, options, tmp_path / name)
    with Video(tmp_path / name) as video:
        rows = np.concatenate([video.frames([index])[:, 32, :, 0] for index in (4, 0, 2)])
    assert (rows < 128).sum(1).tolist() == [48, 16, 32]
    assert was_misread(tmp_path / name)


def test_a_browser_recording_that_only_claims_transparency(tmp_path):
    ffmpeg(RED, "-c:v libvpx-vp9 -pix_fmt yuv420p -metadata:s:v alpha_mode=1", tmp_path / "a.webm")
    assert not was_misread(tmp_path / "a.webm")


def test_a_screen_recordings_unused_fourth_byte(tmp_path):
    ffmpeg(RED + ",format=gbrap,lutrgb=a=0 -c:v rawvideo -pix_fmt bgra", tmp_path / "a.avi")
    assert np.abs(first(tmp_path / "a.avi") - [192, 48, 32]).max() <= 2


@pytest.mark.parametrize("turned", [False, True])
def test_only_the_clean_aperture_is_shown(tmp_path, turned):
    path = tmp_path / "a.mov"
    ffmpeg("-f lavfi -i color=red:s=100x60:d=0.08,pad=160:120:40:20:blue", H264, path)
    data = bytearray(path.read_bytes())
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(kind, data.rindex(b"moov")) - 4
        size = int.from_bytes(data[at : at + 4])
        data[at : at + 4] = (size + 40).to_bytes(4)
    clap = struct.pack(">I4s8i", 40, b"clap", 100, 1, 60, 1, 10, 1, -10, 1)
    data[at + size : at + size] = clap
    if turned:
        struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(data)
    frame = first(path)
    assert frame.shape == ((100, 60, 3) if turned else (60, 100, 3))
    assert np.abs(frame - [255, 0, 0]).max() < 30
    assert was_misread(path)


def test_ordinary_files_keep_their_keys(awkward):
    for name in [*PLAYABLE, "empty.mp4", "cover_only.mp4", "cut_off_no_index.mp4"]:
        assert not was_misread(awkward(name)), name
