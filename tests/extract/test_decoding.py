"""Requests on one file, in this process, with decord and in the pool."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image, ImageCms

from benchmarks.support.whole_results import decode
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.readers.stream import StreamReader
from reelcache.extract.media.requests import FrameRequest, Frames, Sound, SoundRequest
from reelcache.extract.media.sampling import Clips, Segments, Spread
from reelcache.features.common.rows import Absent, Failure
from tests.extract.test_video import PLAYABLE
from tests.extract.videos import awkward, ffmpeg, shown_indices  # noqa: F401

# ruff: noqa: F811

CLIPS = FrameRequest(Clips(), (48, 64))
SOUND = SoundRequest(16000)


def test_one_decode_answers_every_request(awkward, monkeypatch):
    reads, read = [], StreamReader.read
    monkeypatch.setattr(StreamReader, "read", lambda *given: reads.append(1) or read(*given))
    requests = [CLIPS, FrameRequest(Segments(), (24, 32), "pillow"), FrameRequest(Spread(1))]
    results = decode(awkward("plain.mp4"), [*requests, CLIPS, SOUND, SoundRequest(8000)])
    assert len(reads) == 1
    for request in requests:
        frames = results[request]
        assert np.array_equal(frames.indices, request.sampling(100))
        assert shown_indices(frames.pixels) == np.unique(frames.indices).tolist()
        assert shown_indices(frames.pixels[frames.positions.ravel()]) == list(frames.indices.flat)
        assert frames.times == pytest.approx(frames.indices / 25)
        assert frames.pixels.shape[1:3] == (request.size or frames.full_size)
    assert len(results[SoundRequest(8000)].windows[0]) == pytest.approx(32000, abs=200)


def test_what_is_absent_and_what_fails(awkward, tmp_path):
    ffmpeg("-f lavfi -i sine=d=1", tmp_path / "a.WAV")
    cases = {
        awkward("no_audio.mp4"): (Frames, Absent),
        tmp_path / "a.WAV": (Absent, Sound),
        awkward("cover_only.mp4"): (Failure, Sound),
        awkward("cut_off.mkv"): (Failure, Failure),
        tmp_path / "missing.wav": (Failure, Failure),
    }
    for path, kinds in cases.items():
        results = decode(path, [CLIPS, SOUND])
        assert (type(results[CLIPS]), type(results[SOUND])) == kinds
        assert not any(os.sep in getattr(result, "reason", "") for result in results.values())


DECORD_REFUSES = {
    "edit_list.mp4": "edit list",
    "mpeg4.avi": "container",
    "transport.ts": "container",
    "animated.gif": "container",
    "open_gop.mp4": "open groups",
    "size_change.mkv": "irregular",
    "av1.mp4": "codec",
    "vp9_no_count.webm": "codec or header",
}


@pytest.mark.parametrize("name", PLAYABLE)
def test_decord_is_right_or_refuses(awkward, name):
    pytest.importorskip("decord")
    request = FrameRequest(Clips(4, 3), (48, 64), decoder="decord")
    result = decode(awkward(name), [request])[request]
    if name in DECORD_REFUSES:
        assert DECORD_REFUSES[name] in result.reason
        assert "use decoder=pyav" in result.reason
    else:
        assert shown_indices(result.pixels) == [
            PLAYABLE[name][i] for i in np.unique(result.indices)
        ]


def test_the_pool_gives_the_same_results(awkward):
    paths = [awkward(name) for name in ("plain.mp4", "empty.mp4", "rotate90.mp4", "mpeg4.avi")]
    with DecoderPool(2) as pool:
        futures = [pool.submit(path, [CLIPS, SOUND]) for path in paths]
        for path, future in zip(paths, futures, strict=True):
            for request, expected in decode(path, [CLIPS, SOUND]).items():
                np.testing.assert_equal(vars(future.result()[request]), vars(expected))
        assert futures[0].result()[CLIPS].pixels.flags.writeable
        workers = decoders()
        assert len(workers) == 2
    assert not any(worker.is_running() for worker in workers)


def decoders(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "reelcache.extract.media.worker" in child.cmdline()]


def started(pool, path):
    """The pool's one process, once it has answered."""
    others = decoders()
    assert isinstance(pool.submit(path, [CLIPS]).result()[CLIPS], Frames)
    (worker,) = set(decoders()) - set(others)
    return worker


def test_a_crash_or_a_hang_costs_one_file(awkward):
    path = awkward("plain.mp4")
    with DecoderPool(1, patience=4) as pool:
        worker = started(pool, path)
        worker.suspend()
        assert "hung" in pool.submit(path, [CLIPS]).result()[CLIPS].reason
        worker = started(pool, path)
        worker.suspend()
        future = pool.submit(path, [CLIPS])
        time.sleep(0.5)
        worker.kill()
        assert "crashed (Killed" in future.result()[CLIPS].reason
        worker = started(pool, path)
        worker.send_signal(signal.SIGINT)
        assert isinstance(pool.submit(path, [CLIPS]).result()[CLIPS], Frames)
        assert worker in decoders()


def _decode_in_a_pool(path):
    with DecoderPool(1) as pool:
        sys.exit(len(pool.submit(path, [CLIPS]).result()[CLIPS].pixels))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_pool_starts_inside_a_daemon(awkward):
    context = multiprocessing.get_context("fork")
    daemon = context.Process(target=_decode_in_a_pool, args=[awkward("five_frames.mp4")])
    daemon.daemon = True
    daemon.start()
    daemon.join(60)
    assert daemon.exitcode == 5


UNGUARDED_SCRIPT = """
import sys, time
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.media.requests import SoundRequest
pool = DecoderPool(1)
print(pool.submit(sys.argv[1], [SoundRequest(8000)]).result()[SoundRequest(8000)].rate, flush=True)
time.sleep(120)
"""


def test_decoders_of_a_plain_script_load_no_torch_and_die_with_it(awkward, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", awkward("plain.mp4")]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert script.stdout.readline() == b"8000\n"
            (worker,) = decoders(script.pid)
            if psutil.LINUX:
                assert not any("libtorch" in mapped.path for mapped in worker.memory_maps())
        finally:
            script.kill()
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_frames_with_a_colour_profile_do_not_crash_the_process(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("RGB", (64, 48), "red").save(tmp_path / "0.png", icc_profile=profile)
    ffmpeg("-i", tmp_path / "0.png", "-c copy", tmp_path / "a.mov")
    program = """import gc, sys, reelcache
for _ in range(5):
    with reelcache.Video(sys.argv[1]) as video:
        assert video.frames([0])[0, 0, 0].tolist() == [255, 0, 0]
    gc.collect()"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.mov"], check=True)
