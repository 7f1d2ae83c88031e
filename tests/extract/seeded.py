"""Generated media, made-up weights that no library's version changes, and a way to run stages."""

from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image

from benchmarks.support.seeded import calmed, made_up, seeded, uniform  # noqa: F401
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.stages import Job, MediaItem, resolve_stages
from reelcache.features.annotations import MediaFiles, Text
from reelcache.features.common.hashing import digest_file

FPS, RATE = 10, 16_000


def pictures(seed, count=24, height=72, width=96):
    """A smooth pattern that drifts to the left."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 12, 3), np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((width + 2 * count, height), Image.BILINEAR))
    return np.stack([wide[:, 2 * index : 2 * index + width] for index in range(count)])


def chirp(seed, seconds):
    time = np.arange(round(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).normal(0, 0.02, len(time))
    wave = 0.5 * np.sin(2 * np.pi * (200 + 100 * seed + 90 * time) * time) + noise
    return (wave * 32767).astype(np.int16)


def write_media(path, frames=None, sound=None):
    """Without loss, so that tests know every pixel and sample."""
    with av.open(str(path), "w") as file:
        if frames is not None:
            height, width = frames.shape[1:3]
            video = file.add_stream("ffv1", rate=FPS, height=height, width=width, pix_fmt="bgr0")
        if sound is not None:
            audio = file.add_stream("pcm_s16le", rate=RATE, layout="mono")
            block = av.AudioFrame.from_ndarray(sound[None], format="s16", layout="mono")
            block.sample_rate, block.pts, block.time_base = RATE, 0, Fraction(1, RATE)
            file.mux([*audio.encode(block), *audio.encode()])
        if frames is not None:
            for pixels in frames:
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
            file.mux(video.encode())
    return path


def item_of(path, box=None):
    return MediaItem(path.name, MediaFiles(path), {"video": digest_file(path)}, box)


def sample_items(folder):
    """Two videos of one size, a short upright one between them, and four texts."""
    paths = [
        write_media(folder / "first.mkv", pictures(0), chirp(0, 2.4)),
        write_media(folder / "short.mkv", pictures(1, 3, 96, 64), chirp(1, 0.3)),
        write_media(folder / "last.mkv", pictures(2), chirp(2, 2.4)),
    ]
    texts = [
        Text("0", "why did the dog run", "to get the ball"),
        Text("1", "which is heavy"),
        Text("2", "why did the boy run", "to get the dog"),
        Text("3", "why", "no"),
    ]
    return {"media": [item_of(path, (0.25, 0.25, 0.5, 0.75)) for path in paths], "text": texts}


def run(specs, items, **options):
    """{(item id, stage): result} of every stage."""
    with Engine(resolve_stages(specs), decoders=1, **options) as engine:
        return results_of(engine, items)


def results_of(engine, items):
    jobs = (Job(item, frozenset(engine.stages)) for item in items)
    return {(outcome.item.id, outcome.stage): outcome.result for outcome in engine.run(jobs)}


def row_of(extractor, item, **settings):
    return run({"stage": {"extractor": extractor, **settings}}, [item])[item.id, "stage"]


def cosine(found, expected):
    """The least similarity of any two vectors that should be equal."""
    found, expected = (torch.as_tensor(np.asarray(x, np.float64)) for x in (found, expected))
    assert found.shape == expected.shape
    return float(torch.cosine_similarity(found, expected, dim=-1).min())


def assert_close(found, expected, tolerance=2e-3):
    """Within float16's rounding, relative to the largest value."""
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    assert found.shape == expected.shape
    assert np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


def assert_contract(specs, items):
    """What holds for every extractor. Returns the first item's row of the last stage."""
    stages = resolve_stages(specs)
    name, stage = list(stages.items())[-1]
    items = items[stage.per]
    with Engine(stages, batch_size=3, decoders=1) as engine:
        together = results_of(engine, items)
        alone = results_of(engine, items[2:3])[items[2].id, name]
    rows = [together[item.id, name] for item in items]
    for row in rows:
        assert isinstance(row, dict), row
        assert len(row) <= 9
        assert list(row) == list(rows[0])
        assert ("times" in row) == (stage.per == "media")
        for key, array in row.items():
            assert array.ndim and array.size and np.isfinite(array).all()
            assert (array.shape[1:], array.dtype) == (rows[0][key].shape[1:], rows[0][key].dtype)
            kinds = {"times": "float64", "boxes": "float32", "scores": "float32"}
            assert array.dtype.kind in "ib" or array.dtype == kinds.get(key, "float16")
    for key, array in alone.items():
        assert_close(array, rows[2][key])
    main = next(iter(alone))
    assert not np.array_equal(rows[0][main], rows[2][main])
    return rows[0]
