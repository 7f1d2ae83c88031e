"""Files that look cut off or damaged and are not, each beside its likeness that is."""

import wave

import av
import numpy as np
import pytest

from benchmarks.support.whole_results import decode
from reelcache.extract.media.audio import read_sound
from reelcache.extract.media.requests import FrameRequest
from reelcache.extract.media.sampling import Rate
from reelcache.extract.media.video import Video
from reelcache.features.common.errors import MediaError
from tests.extract.videos import H264, HEVC, assert_reads, awkward, ffmpeg  # noqa: F401

# ruff: noqa: F811


def seconds_of_sound(path):
    return len(read_sound(path, 8000).windows[0]) / 8000


def seconds_of_picture(path):
    request = FrameRequest(Rate(10), (8, 8))
    return len(decode(path, [request])[request].moments) / 10


@pytest.mark.parametrize("codec", [H264, HEVC + ":open-gop=0"], ids=["h264", "hevc"])
def test_the_joined_segments_of_a_broadcast(awkward, tmp_path, codec):
    ffmpeg("-i", awkward("plain.mp4"), codec, "-f segment -segment_time 1", tmp_path / "%d.ts")
    parts = [part.read_bytes() for part in sorted(tmp_path.iterdir())]
    joined = tmp_path / "joined.ts"
    joined.write_bytes(b"".join(parts))
    assert_reads(joined, range(100))
    assert seconds_of_sound(joined) == pytest.approx(4, abs=0.1)
    joined.write_bytes(b"".join([*parts[:2], *parts[3:]]))
    with pytest.raises(MediaError, match="lost data"):
        Video(joined)


def test_a_packet_lost_just_before_a_keyframe(tmp_path):
    path = tmp_path / "a.ts"
    ffmpeg("-f lavfi -i testsrc2=s=160x120:d=2,noise=alls=30:allf=t", HEVC, path)
    with av.open(path) as file:
        packets = [packet for packet in file.demux() if packet.size > 600]
    key = next(at for at, packet in enumerate(packets) if at and packet.is_keyframe)
    data, at = path.read_bytes(), packets[key - 1].pos + 188
    path.write_bytes(data[:at] + data[at + 188 :])
    with pytest.raises(MediaError, match="lost data"):
        Video(path)


@pytest.mark.parametrize(("clocks", "length"), [((500, 0), 8), ((0, 30), 34)])
def test_recordings_joined_whatever_their_clocks(awkward, tmp_path, clocks, length):
    copy = "-c copy -f mpegts -output_ts_offset {} -"
    parts = [ffmpeg("-i", awkward("plain.mp4"), copy.format(clock)) for clock in clocks]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert_reads(tmp_path / "a.ts", [*range(100)] * 2)
    assert seconds_of_picture(tmp_path / "a.ts") == pytest.approx(length, abs=0.15)
    assert seconds_of_sound(tmp_path / "a.ts") == pytest.approx(length, abs=0.15)


def cat(tmp_path, name, *recordings):
    """The files that ffmpeg writes from each recording's arguments, as `cat` joins them."""
    parts = []
    for arguments in recordings:
        ffmpeg(*arguments, tmp_path / name)
        parts.append((tmp_path / name).read_bytes())
    (tmp_path / name).write_bytes(b"".join(parts))
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "-c:v libvpx -b:v 1M -deadline realtime"), ("a.mkv", H264)]
)
def test_a_browsers_joined_recordings_keep_their_own_pace(awkward, tmp_path, name, codec):
    uneven = "-vf select='lt(n,10)+between(n,30,39)' -fps_mode vfr -live 1"
    path = cat(tmp_path, name, *[("-i", awkward("plain.mp4"), "-an", codec, uneven)] * 2)
    shown = np.r_[0:10, 30:40]
    assert_reads(path, [*shown] * 2)
    with Video(path) as video:
        assert video.times == pytest.approx(np.r_[shown, shown + 40] / 25, abs=0.002)


def test_a_pause_in_the_second_of_joined_recordings_stays_silence(tmp_path):
    tone = "-f lavfi -i sine=d=3 -live 1"
    path = cat(tmp_path, "a.webm", [tone], [tone, "-af aselect='not(between(t,1,2))'"])
    (samples,) = read_sound(path, 8000).windows
    loud = np.abs(np.resize(samples, (6, 8000))[:, 2000:6000])  # the middle of each second
    assert len(samples) / 8000 == pytest.approx(6, abs=0.1)
    assert (loud.max(1) > 0.05).tolist() == [True, True, True, True, False, True]


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.opus", "a.flac", "a.aac", "a.webm"])
def test_joined_sounds_are_read_whole(tmp_path, name):
    path = cat(tmp_path, name, ["-f lavfi -i sine=d=2"], ["-f lavfi -i sine=880:d=3"])
    assert seconds_of_sound(path) == pytest.approx(5, abs=0.1)


def test_the_tags_between_joined_mp3_files_are_no_sound(tmp_path):
    ffmpeg("-f lavfi -i testsrc2=s=640x480,noise=alls=90 -frames:v 1 -q:v 1", tmp_path / "a.jpg")
    tags = "-map 0 -map 1 -c:v copy -write_id3v1 1 -metadata title=tone"
    path = cat(tmp_path, "a.mp3", *[("-f lavfi -i sine=d=2 -i", tmp_path / "a.jpg", tags)] * 2)
    (samples,) = read_sound(path, 8000).windows
    assert len(samples) / 8000 == pytest.approx(4, abs=0.1)
    assert np.abs(samples).max() < 0.15  # the tone's height is an eighth


@pytest.mark.parametrize("kind", ["mp4", "flv", "wmv", "m4a", "wav", "w64", "aiff", "caf"])
def test_joined_files_never_pass_for_the_first(tmp_path, kind):
    filmed = kind in ("mp4", "flv", "wmv")
    recording = ["-f lavfi -i testsrc2=s=64x64:d=1" * filmed, "-f lavfi -i sine=d=1"]
    assert seconds_of_sound(cat(tmp_path, f"a.{kind}", recording)) == pytest.approx(1, abs=0.1)
    path = cat(tmp_path, f"a.{kind}", recording, recording)
    for read in [seconds_of_sound, Video][: 1 + filmed]:
        with pytest.raises(MediaError, match="joined"):
            read(path)


@pytest.mark.parametrize(
    ("name", "codec", "unit"),
    [("a.ts", "ac3", 188), ("a.ts", "aac", 188), ("a.ts", "mp2", 188), ("a.mpg", "mp2", 2048)],
)
def test_sound_that_starts_or_stops_at_any_packet(tmp_path, name, codec, unit):
    path = tmp_path / name
    ffmpeg(f"-f lavfi -i anoisesrc=d=3:seed=1 -c:a {codec} -b:a 128k", path)
    data = path.read_bytes()
    for part in range(8, 16):
        at = len(data) * part // 24 // unit * unit
        for kept in (data[:at], data[at:]):
            path.write_bytes(kept)
            assert seconds_of_sound(path) == pytest.approx(3 * len(kept) / len(data), abs=0.3)


def test_sound_lost_from_the_middle_of_a_recording(tmp_path):
    ffmpeg("-f lavfi -i anoisesrc=d=3:seed=1 -c:a aac", tmp_path / "a.ts")
    data = (tmp_path / "a.ts").read_bytes()
    (tmp_path / "a.ts").write_bytes(data[: 188 * 60] + data[188 * 65 :])
    with pytest.raises(MediaError, match=r"damaged|lost data"):
        seconds_of_sound(tmp_path / "a.ts")


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv", "a.nut", "a.ts", "a.flv"])
def test_a_clock_that_starts_a_day_late(awkward, tmp_path, name):
    codecs = "-c:v wmv2" if name == "a.wmv" else "-c copy"
    ffmpeg("-i", awkward("plain.mp4"), codecs, "-output_ts_offset 90000", tmp_path / name)
    assert seconds_of_picture(tmp_path / name) == pytest.approx(4, abs=0.15)
    assert seconds_of_sound(tmp_path / name) == pytest.approx(4, abs=0.15)


def test_an_avi_that_ends_in_repeated_frames(tmp_path):
    ffmpeg("-f lavfi -i testsrc2=s=64x64:r=10:d=2 -c:v mjpeg", tmp_path / "plain.avi")
    with av.open(tmp_path / "plain.avi") as source, av.open(tmp_path / "a.avi", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.time_base = tick = source.streams.video[0].time_base
        packets = [packet for packet in source.demux() if packet.size]
        for number, packet in enumerate(packets + [av.Packet(b"") for _ in range(5)]):
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, number, number, tick
            target.mux(packet)
    assert len(Video(tmp_path / "a.avi")) == 20
    assert seconds_of_picture(tmp_path / "a.avi") == 2.5


@pytest.mark.parametrize("name", ["a.wmv", "a.flv"])
def test_a_slide_show(tmp_path, name):
    path = tmp_path / name
    ffmpeg("-f lavfi -i testsrc2=s=160x120:r=0.2:d=20,noise=alls=30:allf=t", path)
    assert len(Video(path)) == 4
    assert seconds_of_picture(path) == 20
    data = path.read_bytes()
    half = data[: len(data) // 2]
    for download in (half, half.ljust(len(data), b"\0")):
        path.write_bytes(download)
        with pytest.raises(MediaError, match=r"cut off|damaged"):
            Video(path)


def write_wave(path, levels):
    tone = np.sin(np.arange(8000) / 5)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(levels), 2, 8000, 0, "NONE", ""))
        file.writeframes((np.outer(tone, levels) * 2**15).astype("<i2").tobytes())
    return tone


@pytest.mark.parametrize("channels", [9, 32])
def test_channels_without_a_layout_are_averaged(tmp_path, channels):
    tone = write_wave(tmp_path / "a.wav", np.linspace(0, 0.8, channels))
    assert read_sound(tmp_path / "a.wav", 8000).windows[0] == pytest.approx(0.4 * tone, abs=1e-3)


def test_ambisonics_give_the_sound_from_all_around(tmp_path):
    tone = write_wave(tmp_path / "a.wav", [0.5, -0.5, 0, 0])
    ffmpeg("-i", tmp_path / "a.wav", "-c:a libopus -mapping_family 2", tmp_path / "a.webm")
    (samples,) = read_sound(tmp_path / "a.webm", 8000).windows
    assert samples.std() == pytest.approx(0.5 * tone.std(), rel=0.1)


def test_a_phone_call_that_sends_nothing_between_words(tmp_path):
    speech, nothing = bytes([0x04]) + bytes(12), bytes([0x7C])  # 20 ms each
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + speech * 25 + nothing * 50 + speech * 25)
    assert seconds_of_sound(tmp_path / "a.amr") == pytest.approx(2, abs=0.02)
