"""A damaged file is refused, or gives exactly the frames of the whole one."""

from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelcache.extract.media.audio import read_sound
from reelcache.extract.media.packets import BrokenUnitError, UnitInspector
from reelcache.extract.media.video import Video
from reelcache.features.common.errors import MediaError
from tests.extract.videos import H264, HEVC, ffmpeg

NOISY = "-f lavfi -i testsrc2=s=160x120:d=3,noise=alls=12:allf=t"
KINDS = {
    "h264.mp4": H264,
    "h264.mkv": H264,
    "h264.ts": H264,
    "h264.flv": H264,
    "hevc.mp4": HEVC,
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -g 25",
    "mpeg4.mp4": "-c:v mpeg4 -q:v 8",
    "simple.avi": "-c:v mpeg4 -q:v 8",
    "mpeg4.avi": "-c:v mpeg4 -q:v 8 -bf 2",
}


@pytest.mark.parametrize("name", KINDS)
def test_an_overwritten_stretch(tmp_path, name):
    whole, broken = tmp_path / name, tmp_path / f"broken-{name}"
    ffmpeg(NOISY, KINDS[name], whole)
    with Video(whole) as video:
        expected = video.frames(range(len(video)))
    data, random, refusals = whole.read_bytes(), np.random.default_rng(0), 0
    for trial in range(6):
        start, length = int(random.uniform(0.2, 0.7) * len(data)), len(data) // 12
        stretch = random.bytes(length) if trial % 2 else bytes(length)
        broken.write_bytes(data[:start] + stretch + data[start + length :])
        for indices in (range(len(expected)), range(3, len(expected), 9)):
            try:
                with Video(broken, threads=1 + trial // 3) as video:
                    assert len(video) == len(expected)
                    assert np.array_equal(video.frames(indices), expected[indices])
            except MediaError as error:
                assert "damaged" in str(error) or "lost data" in str(error)
                refusals += 1
    assert refusals >= 6


@pytest.mark.parametrize("threads", [1, 2])
def test_frames_that_lean_on_a_concealed_one_are_refused(tmp_path, threads):
    """The frame loses one of its slices. Its units stay well formed, so only decoding tells."""
    whole, broken = tmp_path / "whole.mp4", tmp_path / "broken.mp4"
    ffmpeg(NOISY, H264, "-x264-params slices=2:b-adapt=0", whole)
    with av.open(whole) as file:
        packet = list(file.demux())[30]  # shown as frame 33, after three that refer to it
    data = bytearray(whole.read_bytes())
    second_slice = packet.pos + 4 + int.from_bytes(data[packet.pos : packet.pos + 4])
    data[second_slice + 4] = 12  # filler
    broken.write_bytes(data)
    with Video(broken, threads) as video, Video(whole) as intact:
        for index in (30, 31, 33, 40):
            with pytest.raises(MediaError, match=r"damaged near 1\.\d s"):
                video.frames([index])
        assert np.array_equal(video.frames([3, 60]), intact.frames([3, 60]))
        with pytest.raises(MediaError):
            for index in range(len(video)):
                assert np.array_equal(video.frames([index]), intact.frames([index]))


@pytest.mark.parametrize("name", ["mpeg4.avi", "h264.flv"])
def test_half_a_download(tmp_path, name):
    ffmpeg(NOISY, KINDS[name], tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(MediaError, match="cut off"):
        Video(tmp_path / name)


@pytest.mark.parametrize("name", ["a.m4a", "a.mka", "a.flac", "a.ogg"])
def test_damaged_sound(tmp_path, name):
    ffmpeg("-f lavfi -i anoisesrc=d=12:seed=1", tmp_path / name)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MediaError, match=r"damaged|lost data"):
        read_sound(tmp_path / name, 16000)


@given(st.sampled_from(["h264", "hevc"]), st.binary(max_size=30), st.binary(max_size=60))
def test_any_bytes_are_units_or_broken(codec, header, packet):
    for framed in (header, b"\1" + header):
        with suppress(BrokenUnitError):
            assert UnitInspector(codec, framed).is_reference(packet) in (True, False)


@given(st.lists(st.sampled_from([0x01, 0x21, 0x65, 0x06]), min_size=1, max_size=4), st.booleans())
def test_a_packet_is_needed_unless_all_its_slices_say_otherwise(firsts, by_length):
    prefix, header = (b"\0\0\0\2", b"\1\0\0\0\3") if by_length else (b"\0\0\1", b"")
    packet = b"".join(prefix + bytes([first, 0x80]) for first in firsts)
    needed = set(firsts) - {0x06} != {0x01}
    assert UnitInspector("h264", header).is_reference(packet) == needed
