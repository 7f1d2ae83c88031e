"""Segments and fixed rates, as pieces from one opening."""

import subprocess
import sys
from itertools import groupby

import av
import numpy as np
import pytest

from benchmarks.support.whole_results import decode
from reelcache.extract.media import audio, gathering
from reelcache.extract.media.audio import read_sound
from reelcache.extract.media.decoding import pieces
from reelcache.extract.media.readers import stream
from reelcache.extract.media.readers.stream import Cursor
from reelcache.extract.media.requests import FrameRequest, Frames, Sound, SoundRequest
from reelcache.extract.media.sampling import Clips, Rate, Spread
from reelcache.features.common.rows import Absent, Failure
from tests.extract.videos import H264, awkward, ffmpeg, shown_indices  # noqa: F401

# ruff: noqa: F811

SIZE = (24, 32)
FRAME_BYTES = 24 * 32 * 3


def frames_of(path, sampling, span=None):
    request = FrameRequest(sampling, SIZE, span=span)
    return decode(path, [request])[request]


def shown(frames):
    return np.array(shown_indices(frames.pixels))[frames.positions].tolist()


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counting(*given, **named):
        calls.append(given)
        return original(*given, **named)

    monkeypatch.setattr(owner, name, counting)
    return calls


@pytest.mark.parametrize("name", ["bframes.mp4", "transport.ts", "mpeg4.avi", "animated.gif"])
def test_sampling_works_inside_a_span(awkward, name):
    frames = frames_of(awkward(name), Spread(5), (1, 2))
    assert shown(frames) == frames.indices.tolist() == [[27], [32], [37], [42], [47]]
    assert frames.moments == pytest.approx([1.08, 1.28, 1.48, 1.68, 1.88])
    assert shown(frames_of(awkward(name), Clips(1, 6), (3.88, None))) == [[97] * 3 + [98, 99, 99]]
    assert shown(frames_of(awkward(name), Spread(1), (1.01, 1.02))) == [[25]]


def test_a_span_outside_the_file_fails_alone(awkward):
    spans = {(4.5, 5): False, (3, 60): False, (3, 5): True, (0, 1): True, (9, None): False}
    requests = [FrameRequest(Spread(1), SIZE, span=span) for span in spans]
    requests += [SoundRequest(8000, span=span) for span in spans]
    for request, result in decode(awkward("plain.mp4"), requests).items():
        assert isinstance(result, Frames | Sound) == spans[request.span]
        if not spans[request.span]:
            assert "lasts 4.0" in result.reason
            assert f"segment from {request.span[0]} s" in result.reason


def test_a_span_that_only_one_stream_reaches(tmp_path):
    for picture, sound, kinds in [(3, 1, (Frames, Absent)), (1, 3, (Failure, Sound))]:
        inputs = f"-f lavfi -i color=s=32x32:d={picture} -f lavfi -i sine=d={sound}"
        ffmpeg(inputs, H264, tmp_path / "a.mp4")
        requests = FrameRequest(Spread(1), span=(2, 3)), SoundRequest(8000, span=(2, 3))
        results = decode(tmp_path / "a.mp4", requests)
        assert tuple(type(results[request]) for request in requests) == kinds


def test_a_spans_sound_is_that_stretch_of_the_whole(tmp_path):
    ffmpeg("-f lavfi -i anoisesrc=d=20:seed=1", tmp_path / "a.flac")
    (whole,) = read_sound(tmp_path / "a.flac", 8000).windows
    sound = read_sound(tmp_path / "a.flac", 8000, window=2, span=(3, 7.5))
    assert sound.times.tolist() == [[3, 5], [5, 7], [7, 7.5]]
    assert np.array_equal(np.concatenate(sound.windows), whole[24000:60000])


def test_data_lost_from_a_spans_sound_is_noticed(tmp_path):
    ffmpeg("-f lavfi -i anoisesrc=d=30:seed=1", tmp_path / "a.ogg")
    data = bytearray((tmp_path / "a.ogg").read_bytes())
    data[len(data) // 5 : len(data) // 5 + 9000] = bytes(9000)
    (tmp_path / "a.ogg").write_bytes(data)
    request = SoundRequest(8000, span=(2, 12))
    assert "lost data" in decode(tmp_path / "a.ogg", [request])[request].reason


@pytest.mark.parametrize("room", [2**28, 6 * FRAME_BYTES])
def test_many_spans_share_one_opening_and_give_what_each_gives_alone(awkward, monkeypatch, room):
    path, spans = awkward("plain.mp4"), [(at / 5, at / 5 + 1) for at in reversed(range(15))]
    requests = [FrameRequest(Clips(2, 2), SIZE, span=span) for span in spans]
    requests += [SoundRequest(8000, span=span) for span in spans]
    alone = {request: decode(path, [request])[request] for request in requests}
    monkeypatch.setattr(gathering, "_OPEN_BYTES", room)
    openings, decodes = counted(monkeypatch, av, "open"), counted(monkeypatch, Cursor, "decode")
    found = list(pieces(path, requests))
    assert len(openings) == 2  # for the picture and for the sound
    assert (len(decodes) <= 5) == (room == 2**28)  # the probe, and each group of pictures once
    assert sorted(piece.span for piece in found) == sorted(spans)
    for piece in found:
        assert piece.last and [request.span for request in piece.results] == [piece.span] * 2
        for request, result in piece.results.items():
            np.testing.assert_equal(vars(result), vars(alone[request]))


def test_a_damaged_frame_fails_only_the_spans_that_need_it(awkward, tmp_path):
    ffmpeg("-i", awkward("no_audio.mp4"), H264, "-bf 0 -x264-params slices=2", tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as file:
        at = list(file.demux())[30].pos
    data = bytearray((tmp_path / "a.mp4").read_bytes())
    data[at + 8 + int.from_bytes(data[at : at + 4])] = 12  # its second slice becomes filler
    (tmp_path / "a.mp4").write_bytes(data)
    expected = {(0, 1): [[6], [18]], (0, 4): [[25], [75]], (1, 2): None, (2, 3): [[56], [68]]}
    requests = [FrameRequest(Spread(2), SIZE, span=span) for span in expected]
    results = decode(tmp_path / "a.mp4", requests)
    assert "damaged near 1.2 s" in results.pop(requests[2]).reason
    assert all(shown(frames) == expected[request.span] for request, frames in results.items())


def test_a_fixed_rate_goes_by_timestamps(awkward):
    frames = frames_of(awkward("vfr.mp4"), Rate(2))  # from 2 s on, only every fifth frame is there
    assert frames.moments.tolist() == [0.25, 0.75, 1.25, 1.75, 2.25, 2.75, 3.25, 3.75]
    assert np.ravel(shown(frames)).tolist() == [6, 18, 31, 43, 55, 65, 80, 90]
    assert shown(frames_of(awkward("matroska.mkv"), Rate(25))) == [[i] for i in range(100)]
    runs = frames_of(awkward("start_5s.mp4"), Rate(2, 16), (1, 2))
    assert shown(runs) == [[25, 25, *range(25, 39)], [*range(35, 50), 49]]
    assert shown(frames_of(awkward("five_frames.mp4"), Rate(1))) == [[2]]
    assert "lower fps" in frames_of(awkward("plain.mp4"), Rate(1e9)).reason


@pytest.mark.parametrize("name", ["bframes.mp4", "mpeg4.avi"])
def test_a_fixed_rate_comes_in_bounded_pieces_from_one_pass(awkward, monkeypatch, name):
    rates = [FrameRequest(Rate(5), SIZE), FrameRequest(Rate(5, 8), SIZE)]
    requests = [*rates, FrameRequest(Clips(), SIZE)]
    at_once = decode(awkward(name), requests)
    monkeypatch.setattr(stream, "KEPT_PIXELS", 0)  # as with a long video
    monkeypatch.setattr(gathering, "_PIECE_BYTES", 18 * FRAME_BYTES)
    decodes = counted(monkeypatch, Cursor, "decode")
    found = list(pieces(awkward(name), requests))
    assert len(decodes) <= 5
    assert [piece.last for piece in found] == [False] * 9 + [True]
    assert [len(piece.results) for piece in found] == [2] * 9 + [3]
    assert all(len(piece.results[rate].moments) == 2 for piece in found for rate in rates)
    for request, joined in decode(awkward(name), requests).items():
        np.testing.assert_equal(vars(joined), vars(at_once[request]))


def test_the_pieces_of_overlapping_spans_do_not_mingle(awkward, monkeypatch):
    monkeypatch.setattr(gathering, "_PIECE_BYTES", 2 * FRAME_BYTES)
    monkeypatch.setattr(audio, "_PIECE_SAMPLES", 8000)
    spans = [(0, 3), (1, 4), (1.5, 1.7)]
    requests = [FrameRequest(Rate(5), SIZE, span=span) for span in spans]
    requests += [SoundRequest(8000, 0.5, max_windows=1, span=span, streamed=True) for span in spans]
    found = list(pieces(awkward("plain.mp4"), requests))
    groups = [(span, list(group)) for span, group in groupby(found, key=lambda piece: piece.span)]
    assert sorted(span for span, _ in groups) == spans
    for (start, end), group in groups:
        assert [piece.last for piece in group] == [False] * (len(group) - 1) + [True]
        sounds = [s for piece in group for s in piece.results.values() if isinstance(s, Sound)]
        assert max(len(sound.windows) for sound in sounds) <= 2
        starts = np.concatenate([sound.times[:, 0] for sound in sounds])
        assert starts == pytest.approx(np.arange(start, end, 0.5))


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_ten_hours_at_a_fixed_rate_in_bounded_memory(tmp_path):
    ffmpeg("-f lavfi -i color=s=64x48:d=10 -f lavfi -i sine=d=10:r=8000", H264, tmp_path / "a.mp4")
    ffmpeg("-stream_loop 3599 -i", tmp_path / "a.mp4", "-c copy", tmp_path / "long.mp4")
    script = """if True:
        import sys
        from reelcache.extract.media.decoding import pieces
        from reelcache.extract.media.requests import FrameRequest, SoundRequest
        from reelcache.extract.media.sampling import Rate
        counts = {FrameRequest(Rate(1), (224, 224)): 0, SoundRequest(8000, 1, streamed=True): 0}
        for piece in pieces(sys.argv[1], list(counts)):
            for request, result in piece.results.items():
                counts[request] += len(result.times)
        print(*counts.values(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "long.mp4"])
    frames, windows, kibibytes = map(int, output.split())
    assert (frames, windows) == pytest.approx((36_000, 36_000), rel=0.03)  # AAC pads each repeat
    assert kibibytes < 400 * 1024  # the frames alone are 5 GiB
