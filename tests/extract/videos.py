"""Generated files whose frames show their own index; make-awkward-videos.sh describes them."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from reelcache.extract.media.video import Video

H264 = "-c:v libx264 -preset veryfast -g 25 -sc_threshold 0 -pix_fmt yuv420p"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=error:keyint=25:scenecut=0"


def ffmpeg(*arguments):
    """Runs the ffmpeg program. Strings are split into words; paths are not."""
    if not shutil.which("ffmpeg"):
        pytest.skip("the ffmpeg program is not installed")
    words = [word for a in arguments for word in (a.split() if isinstance(a, str) else [a])]
    done = subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *words], capture_output=True)
    if b"Unknown encoder" in done.stderr:
        pytest.skip(done.stderr.decode())
    assert done.returncode == 0, done.stderr
    return done.stdout


@cache
def _make_awkward(base):
    ffmpeg("-version")
    script = Path(__file__).with_name("make-awkward-videos.sh")
    subprocess.run(["bash", script, base / "awkward"], check=True, capture_output=True)
    return base / "awkward"


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    def find(name):
        path = _make_awkward(tmp_path_factory.getbasetemp()) / name
        if not path.exists():
            pytest.skip(f"this ffmpeg has no encoder for {name}")
        return path

    return find


def cells(frames, row):
    _, height, width, _ = frames.shape
    return frames[:, (2 * row + 1) * height // 6, (2 * np.arange(8) + 1) * width // 16]


def shown_indices(frames):
    bits, inverted = (cells(frames, row).mean(-1) > 128 for row in (0, 1))
    assert (bits != inverted).all(), "a frame is garbled or turned"
    return np.packbits(bits, axis=1)[:, 0].tolist()


def assert_reads(path, expected, threads=1):
    """All at once, one by one, and at random: the same pixels, showing the expected indices."""
    expected = list(expected)
    with Video(path, threads) as video:
        assert len(video) == len(expected)
        everything = video.frames(range(len(video)))
        assert shown_indices(everything) == expected
        assert video.times[0] >= 0
        assert (np.diff(video.times) > 0).all()
        random = np.random.default_rng(0).integers(len(video), size=(3, 4)).tolist()
        backward = [[len(video) - 1], [len(video) // 2], [len(video) // 4], [0]]
        onward = [[index] for index in range(len(video) // 2, len(video))]
        for indices in random + backward + onward:
            assert np.array_equal(video.frames(indices), everything[indices])
    return everything
