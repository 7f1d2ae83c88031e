"""Reading clips, segments and a fixed rate at 224×224 against decord, and sound against librosa.

Decoding runs on the CPU whatever the device.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from PIL import Image

from benchmarks.harness import Comparison, compare, measure
from benchmarks.support.inputs import DATA
from benchmarks.support.whole_results import decode
from reelcache.extract.media.audio import read_sound
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.readers.stream import StreamReader
from reelcache.extract.media.requests import FrameRequest, Frames
from reelcache.extract.media.sampling import Clips, Rate
from reelcache.extract.media.video import Video
from reelcache.features.common.rows import Array

_SIDE, _RATE = 224, 16000
_REQUEST = FrameRequest(Clips(), (_SIDE, _SIDE))
# Real H.264 clips that decord reads correctly.
_TUNED_ON = (
    *("6037747123.mp4", "anet_GGSY1Qvo990.mp4", "mmaction_test.mp4"),
    *("intel_bottles.mp4", "intel_asl_book.mkv"),
)
_OTHERS = ("intel_cars.mp4", "intel_people.mp4", "nasa_13013.mp4", "skateboarding_dog.mp4")


def run(device: str, quick: bool = False) -> Iterator[Comparison]:
    repeats = 1 if quick else 3
    with tempfile.TemporaryDirectory() as scratch:
        if DATA.is_dir() and not quick:
            groups = {
                "5 real clips that it was tuned on": [DATA / "videos" / n for n in _TUNED_ON],
                "4 other real clips": [DATA / "videos" / name for name in _OTHERS],
            }
            sounds, kind = sorted(DATA.glob("esc10/*.ogg"))[:50], "50 real 5 s Vorbis files"
        else:
            sizes = ["160x120", "320x240"] if quick else ["340x256", "640x480", "1280x720"]
            clips = [_generate(Path(scratch, f"{size}.mp4"), size, quick) for size in sizes]
            groups, sounds, kind = {"generated clips": clips}, clips, "generated AAC tracks"
        yield from _picture_rows(groups, repeats)
        if find_spec("decord"):
            yield from _timed_rows(*groups.popitem(), repeats)
        yield _sound_row(sounds, kind, repeats)


def _picture_rows(groups: dict[str, list[Path]], repeats: int) -> Iterator[Comparison]:
    for name, paths in groups.items():
        work, ours = f"Decode 8×16 frames at 224×224, one core, {name}", _each(_ours, paths)
        if not find_spec("decord"):
            yield replace(measure(work, ours, repeats), note="decord is not installed")
            continue
        # Its filter is not the papers', so this checks the frames and not the last level.
        loosely = partial(_agree, levels=3, block=8)
        yield compare(work, "decord", _each(_decord, paths), ours, loosely, repeats)
    if not find_spec("decord"):
        return
    baseline, closely = _each(_decord_and_pillow, paths), partial(_agree, levels=0.5, block=1)
    yield compare(work, "decord + Pillow", baseline, ours, closely, repeats)
    yield measure("The same frames, not resized", _each(_unsized, paths), repeats)

    every_core = _each(partial(_decord, threads=0), paths), _each(partial(_ours, threads=0), paths)
    yield compare(work.replace("one core", "`Video` on all cores"), "decord", *every_core, loosely)

    with DecoderPool() as pool, ThreadPoolExecutor(pool.processes) as threads:
        many = paths * pool.processes
        _pooled(pool, many)  # a run starts its processes once
        yield compare(
            f"Decode 8×16 frames at 224×224, {pool.processes} cores, {name}",
            "decord, a thread for each core",
            lambda: list(threads.map(_decord, many)),
            lambda: _pooled(pool, many),
            lambda theirs, found: loosely(theirs, [f.pixels[f.positions.ravel()] for f in found]),
            repeats,
        )


def _timed_rows(name: str, paths: list[Path], repeats: int) -> Iterator[Comparison]:
    """decord opens each file once, and is handed the indices that the timestamps lead to."""
    by_second = {path: [replace(_REQUEST, sampling=Rate(1))] for path in paths}
    segments = {path: _segments(path) for path in paths}
    for work, requests in ("a frame a second", by_second), ("16 frames of each 2 s", segments):
        wanted = [
            np.concatenate([frames.indices.ravel() for frames in _answers(path, asked)])
            for path, asked in requests.items()
        ]
        yield compare(
            f"Decode {work} at 224×224, one core, {name}",
            "decord",
            partial(_pairwise, _decord_at, paths, wanted),
            partial(_pairwise, _answers, paths, list(requests.values())),
            lambda theirs, found: _agree(theirs, [*map(_joined, found)], levels=3, block=8),
            repeats,
        )


def _segments(path: Path) -> list[FrameRequest]:
    with Video(path) as video:
        starts = range(0, int(video.times[-1]) - 1, 2)
    return [replace(_REQUEST, sampling=Clips(1), span=(start, start + 2)) for start in starts]


def _answers(path: Path, requests: list[FrameRequest]) -> list[Frames]:
    results = decode(path, requests)
    return [cast(Frames, results[request]) for request in requests]


def _joined(answers: list[Frames]) -> Array:
    """Only for the comparison: extractors take the frames as they come."""
    return np.concatenate([frames.pixels[frames.positions.ravel()] for frames in answers])


def _decord_at(path: Path, indices: Array) -> Array:
    import decord

    video = decord.VideoReader(str(path), width=_SIDE, height=_SIDE, num_threads=1)
    frames: Array = video.get_batch(indices).asnumpy()
    return frames


def _pairwise(read: Callable[..., Array], paths: list[Path], asked: list[Any]) -> list[Array]:
    return list(map(read, paths, asked))


def _each(read: Callable[[Path], Any], paths: Sequence[Path]) -> Callable[[], list[Any]]:
    return lambda: [read(path) for path in paths]


def _ours(path: Path, threads: int = 1) -> Array:
    with Video(path, threads) as video:
        return video.frames(Clips()(len(video)).ravel(), (_SIDE, _SIDE))


def _unsized(path: Path) -> int:
    with closing(StreamReader(path)) as reader:
        return sum(1 for _ in reader.read(np.unique(Clips()(len(reader.times)))))


def _pooled(pool: DecoderPool, paths: Sequence[Path]) -> list[Frames]:
    futures = [pool.submit(path, [_REQUEST]) for path in paths]
    results = [future.result()[_REQUEST] for future in futures]
    return [frames for frames in results if isinstance(frames, Frames)]


def _decord(path: Path, side: int = _SIDE, threads: int = 1) -> Array:
    import decord

    video = decord.VideoReader(str(path), width=side, height=side, num_threads=threads)
    frames: Array = video.get_batch(Clips()(len(video)).ravel()).asnumpy()
    return frames


def _decord_and_pillow(path: Path) -> Array:
    """The plain way to the papers' pixels."""
    photos = map(Image.fromarray, _decord(path, side=-1))
    return np.stack([photo.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC) for photo in photos])


def _agree(expected: Sequence[Array], found: Sequence[Array], levels: float, block: int) -> None:
    """Every frame's mean error, after averaging over squares of `block` pixels."""
    for theirs_NHWC, ours_NHWC in zip(expected, found, strict=True):
        for theirs_HWC, ours_HWC in zip(theirs_NHWC, ours_NHWC, strict=True):
            theirs, ours = (Image.fromarray(x).reduce(block) for x in (theirs_HWC, ours_HWC))
            assert np.abs(np.asarray(theirs, np.int16) - ours).mean() < levels


def _sound_row(paths: Sequence[Path], kind: str, repeats: int) -> Comparison:
    import librosa

    def plain(path: Path) -> Array:
        if path.suffix == ".ogg":
            return librosa.load(path, sr=_RATE)[0]
        with av.open(path) as file:  # librosa reads MP4 only through the ffmpeg program
            samples = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)
            rate = file.streams.audio[0].rate
        return librosa.resample(samples.mean(0), orig_sr=rate, target_sr=_RATE)

    def agree(expected: list[Array], found: list[Array]) -> None:
        for theirs, ours in zip(expected, found, strict=True):
            assert abs(len(theirs) - len(ours)) < _RATE // 20
            assert np.abs(theirs[: 2 * _RATE] - ours[: 2 * _RATE]).max() < 1e-3

    plain(paths[0])  # librosa imports most of itself on the first call
    ours = _each(lambda path: read_sound(path, _RATE).windows[0], paths)
    work = f"Read sound as mono at 16 kHz, one core, {kind}"
    return compare(work, "librosa", _each(plain, paths), ours, agree, repeats)


def _generate(path: Path, size: str, quick: bool) -> Path:
    """A moving pattern with grain, in H.264 as x264 writes it by default, and noise to hear."""
    seconds = 6 if quick else 15
    graph = f"testsrc2=s={size}:d={seconds},noise=alls=6:allf=t[out0];anoisesrc=d={seconds}[out1]"
    with av.open(graph, format="lavfi") as source, av.open(path, "w") as file:
        picture = file.add_stream("libx264", 25, {"preset": "veryfast"})
        picture.codec_context.width, picture.codec_context.height = map(int, size.split("x"))
        sound = file.add_stream("aac", 48000)
        for frame in source.decode():
            if isinstance(frame, av.VideoFrame):
                frame.pict_type = av.video.frame.PictureType.NONE  # or all would be keyframes
                file.mux(picture.encode(frame))
            elif isinstance(frame, av.AudioFrame):
                file.mux(sound.encode(frame))
        file.mux([*picture.encode(), *sound.encode()])
    return path
