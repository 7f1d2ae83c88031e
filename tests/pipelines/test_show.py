"""`show` on captions, silence, segments and rows at a fixed rate."""

import json

import numpy as np
import pytest
from PIL import Image

import reelcache
from benchmarks.support import large_store
from reelcache.features.captions import captions_from_row
from reelcache.features.common.documents import write_csv
from tests.extract import models
from tests.extract.seeded import RATE, chirp, write_media
from tests.pipelines.test_pages import Page

GREYS = np.arange(0, 240, 8, np.uint8)  # three seconds


def shown(tmp_path, source, **options):
    options |= {"recipe": "modern", "name": "x"}
    options["settings"] |= {"appearance.model": models.vit(), "captions.model": models.llava()}
    assert not reelcache.extract_features(source, tmp_path / "store", **options)["failures"]
    reelcache.show(tmp_path / "store", "x", tmp_path / "x.html", count=1)
    return Page(tmp_path / "x.html")


@pytest.fixture
def clips(tmp_path):
    """The first video is silent for two seconds, and the second is shorter."""
    (folder := tmp_path / "clips").mkdir()
    frames = np.broadcast_to(GREYS[:, None, None, None], (len(GREYS), 48, 64, 3))
    write_media(folder / "a.mkv", frames, np.pad(chirp(0, 1), (2 * RATE, 0)))
    write_media(folder / "b.mkv", frames[:10])
    return folder


def test_captions_and_rows_of_varying_length(clips, tmp_path):
    settings = {"fps": 2, "captions.count": 2, "captions.most_tokens": 4}
    page = shown(tmp_path, clips, stages=["appearance", "captions"], settings=settings)
    page.assert_inert()
    assert [frame.mean() for frame in page.images("Frame")] == pytest.approx(
        GREYS[[2, 7, 12, 17, 22, 27]], abs=3
    )
    data = reelcache.open(tmp_path / "store").dataset("x")
    row = {name: data[f"captions.{name}"]["a.mkv"] for name in data.arrays("captions")}
    for caption in captions_from_row(row):
        assert f"{caption.start:.1f} s to {caption.end:.1f} s {caption.text}" in page.text
    assert "*×1×32" in page.text and "Nearest by appearance b.mkv" in page.text
    assert len(page.images("Spectrogram")) == 1


@pytest.mark.parametrize("stage", ["appearance", "captions"])
def test_a_segment_shows_its_own_frames_and_its_silence(clips, tmp_path, stage):
    write_csv(clips / "x.csv", ["video", "start", "end"], [("a.mkv", 1, 1.8)])
    settings = {"clips": 2, "frames": 1, "captions.most_tokens": 4}
    page = shown(tmp_path, clips / "x.csv", stages=[stage], settings=settings)
    levels = [frame.mean() for frame in page.images("Frame")]
    assert levels and all(GREYS[10] - 3 < level < GREYS[17] + 3 for level in levels)
    assert "digital silence from 1.00 to 1.80 s" in page.text
    assert not page.images("Spectrogram")


def test_a_folder_of_frames_is_shown(tmp_path):
    (tmp_path / "walk").mkdir()
    for grey in (40, 80, 120, 160):
        Image.new("RGB", (32, 24), (grey,) * 3).save(tmp_path / "walk" / f"{grey}.png")
    write_csv(tmp_path / "x.csv", ["video"], [("walk",)])
    stages = {"tiny": {"extractor": f"{large_store.__file__}:Tiny"}}
    (recipe := tmp_path / "x.yaml").write_text(json.dumps({"stages": stages}))
    reelcache.extract_features(tmp_path / "x.csv", tmp_path / "store", recipe=recipe)
    reelcache.show(tmp_path / "store", "x", tmp_path / "x.html")
    levels = [frame.mean() for frame in Page(tmp_path / "x.html").images("Frame")]
    assert levels == pytest.approx([40, 80, 120, 160], abs=3)
