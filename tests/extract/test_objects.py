import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from reelcache.extract.extractor import Sample
from reelcache.extract.extractors.appearance.extractors import BoxedImage
from reelcache.extract.extractors.detection.detectors import compare_detections
from reelcache.extract.extractors.detection.objects import Objects
from reelcache.extract.stages import MediaItem
from reelcache.features.annotations import MediaFiles
from reelcache.features.common.rows import Failure
from tests.extract import models
from tests.extract.seeded import assert_close, item_of, pictures, row_of, uniform, write_media


def pooled(appearance_maps, motion_maps, found, categories=3):
    """`found` holds (clip, label, score, box)."""
    clips, labels, scores, boxes = zip(*found, strict=True) if found else [()] * 4
    detections = {
        "scores": np.array(scores, np.float32),
        "boxes": np.array(boxes, np.float32).reshape(-1, 4),
        "labels": np.array(labels, np.int32),
        "clips": np.array(clips, np.int32),
        "frames": np.arange(len(motion_maps)),
        "times": np.arange(len(motion_maps)) / 10,
    }
    inputs = ({"maps": appearance_maps}, {"maps": motion_maps}, detections)
    return Objects(categories=categories).extract(None, [Sample(None, None, inputs)])[0]


def ramps(side):
    """Two clips whose channels are each cell's column and row; the second has 100 added."""
    rows, columns = np.mgrid[:side, :side]
    return np.stack([[columns, rows], [columns + 100, rows + 100]]).astype(np.float32)


def test_a_case_worked_out_on_paper():
    # On a ramp, a box's mean is the ramp at its centre. Cell i's centre is at i + 1/2, so a centre
    # at the fraction f of a map of side S reads f * S - 1/2.
    row = pooled(
        ramps(8),
        ramps(4),
        [
            (0, 7, 0.9, (0.25, 0.5, 0.75, 0.75)),  # centre (1/2, 5/8)
            (0, 2, 0.6, (0.125, 0.125, 0.375, 0.375)),  # centre (1/4, 1/4)
            (0, 2, 0.6, (0.625, 0.125, 0.875, 0.875)),  # centre (3/4, 1/2)
            (1, 2, 0.5, (0.25, 0.25, 0.5, 0.5)),  # centre (3/8, 3/8)
        ],
    )
    assert row["categories"].tolist() == [2, 7, -1]  # by summed confidence
    assert row["mask"].tolist() == [[True, True], [True, False], [False, False]]
    none = [0, 0]
    assert_close(
        row["features"], [[[3.5, 2.5], [102.5, 102.5]], [[3.5, 4.5], none], [none] * 2], 1e-6
    )
    assert_close(
        row["motion"], [[[1.5, 1.0], [101.0, 101.0]], [[1.5, 2.0], none], [none] * 2], 1e-6
    )
    assert row["boxes"][0, 0].tolist() == [0.375, 0.125, 0.625, 0.625]


@given(*[st.lists(st.floats(0, 1, width=16), min_size=2, max_size=2).map(sorted)] * 2)
def test_it_equals_roi_align_on_every_channel(across, down):
    maps = uniform("maps", (1, 16, 5, 7)).astype(np.float32)
    box = (across[0], down[0], across[1], down[1])
    on_map = torch.tensor([box]) * torch.tensor([7, 5, 7, 5])
    bins = torchvision.ops.roi_align(
        torch.tensor(maps), [on_map], 7, sampling_ratio=2, aligned=True
    )
    assert_close(pooled(maps, maps, [(0, 1, 0.9, box)])["features"][0], bins.mean((2, 3)), 1e-5)


def test_only_the_most_confident_categories_are_kept():
    found = [(0, label, score, (0, 0, 1, 1)) for label, score in [(0, 0.7), (5, 0.6), (9, 0.8)]]
    assert pooled(ramps(4), ramps(4), found, categories=2)["categories"].tolist() == [9, 0]


def test_a_video_without_detections_has_an_empty_mask():
    row = pooled(ramps(4), ramps(4), [])
    assert row["features"].shape == (3, 2, 2)
    assert not row["mask"].any() and not row["features"].any()
    assert row["categories"].tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("box", "window"),
    [
        ((600, 300, 680, 340), (590, 270, 690, 370)),  # squared, and enlarged by a quarter
        ((0, 640, 40, 720), (0, 620, 100, 720)),  # slid inside
    ],
)
def test_the_square_around_a_box(box, window):
    frame = np.random.default_rng(0).integers(0, 200, (720, 1280, 3), np.uint8)
    fractions = tuple(np.divide(box, (1280, 720, 1280, 720)))
    left, top, right, bottom = window
    clean = BoxedImage(model="", outline=False).picture(frame, fractions, 100)
    np.testing.assert_array_equal(clean, frame[top:bottom, left:right])
    drawn = BoxedImage(model="").picture(frame, fractions, 100)
    x, y = box[2] - left, box[1] - top + 10
    assert np.flatnonzero((drawn[y] == (255, 0, 0)).all(1))[-3:].tolist() == [x - 1, x, x + 1]
    np.testing.assert_array_equal(drawn[y, x - 9 : x - 1], clean[y, x - 9 : x - 1])


def test_a_square_larger_than_the_frame_is_clipped_and_then_centre_cropped():
    frame = np.random.default_rng(0).integers(0, 200, (72, 128, 3), np.uint8)
    box = (24 / 128, 0.1, 104 / 128, 0.9)  # its square has a side of 100, from x = 14
    picture = BoxedImage(model="", outline=False).picture(frame, box, 72)
    np.testing.assert_array_equal(picture, frame[:, 28:100])


def detections(*found):
    """One frame's, each (score, label, left edge)."""
    scores, labels, lefts = np.array(found).T
    boxes = np.stack([lefts, 0 * lefts, lefts + 0.2, 0 * lefts + 0.2], 1)
    return {"scores": scores[None], "labels": labels[None], "boxes": boxes[None]}


@pytest.mark.parametrize(
    ("fast", "agrees"),
    [
        ([(0.98, 1, 0.1), (0.89, 2, 0.5), (0.3, 3, 0.7)], True),
        ([(0.99, 1, 0.1), (0.91, 2, 0.5), (0.6, 4, 0.2)], True),
        ([(0.99, 1, 0.3), (0.91, 2, 0.5), (0.3, 3, 0.7)], False),
        ([(0.99, 5, 0.1), (0.91, 2, 0.5), (0.3, 3, 0.7)], False),
        ([(0.99, 1, 0.1), (0.70, 2, 0.5), (0.3, 3, 0.7)], False),
        ([(0.99, 1, 0.1), (0.91, 2, 0.5), (0.95, 3, 0.7)], False),
    ],
    ids=["rounded across min_score", "unstored", "moved", "renamed", "lost", "added"],
)
def test_speed_ups_are_judged_by_the_detections_that_are_stored(fast, agrees):
    plain = detections((0.99, 1, 0.1), (0.91, 2, 0.5), (0.3, 3, 0.7))
    assert (not compare_detections(detections(*fast), plain, min_score=0.9)) == agrees


def test_a_published_middle_frame_gives_what_the_video_gives(tmp_path):
    from PIL import Image

    frames, box = pictures(0), (0.2, 0.3, 0.6, 0.7)
    Image.fromarray(frames[12]).save(tmp_path / "middle.png")
    still = MediaItem("still", MediaFiles(image=tmp_path / "middle.png"), {"image": "0"}, box)
    video = item_of(write_media(tmp_path / "video.mkv", frames), box)
    from_video = row_of("image", video, model=models.vit())
    assert_close(row_of("image", still, model=models.vit())["features"], from_video["features"])
    assert from_video["times"].tolist() == [1.2]
    assert row_of("appearance", still, model=models.vit()) == Failure("it has no video file")

    outside = row_of("image", video._replace(box=(1.1, 0.2, 1.3, 0.4)), model=models.vit())
    assert outside == Failure("its box (1.1, 0.2, 1.3, 0.4) is empty or outside the frame")
