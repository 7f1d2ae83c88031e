from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.extractor import Extractor
from reelcache.extract.extractors.pixels import DifferenceEncoder
from reelcache.extract.media.pool import DecoderPool
from reelcache.extract.stages import Job, resolve_stages
from reelcache.features.annotations import MediaFiles, Text
from reelcache.features.common.errors import Error
from reelcache.features.common.rows import Failure
from tests.extract import models
from tests.extract.seeded import assert_close, item_of, results_of, run, sample_items


class Number(Extractor):
    """The number that a question spells."""

    reads = "text"

    def extract(self, model, samples):
        return [{"features": np.array([float(sample.text.question)])} for sample in samples]


NUMBER = {"number": {"extractor": f"{__name__}:Number"}}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return sample_items(tmp_path_factory.mktemp("media"))["media"]


@pytest.fixture(scope="module")
def specs():
    frames = {"model": models.timm_folder(), "clips": 2, "frames": 4, "size": 64}
    return {
        "objects": {},
        "appearance": frames,
        "motion": {"extractor": "differences", **frames},
        "detections": {"model": models.detector(), "clips": 2, "min_score": 0.1},
        "audio": {"model": models.whisper()},
    }


def test_a_file_is_opened_once_for_all_its_stages_and_segments(specs, videos, monkeypatch):
    opened, stream = [], DecoderPool.stream
    monkeypatch.setattr(
        DecoderPool, "stream", lambda *call: opened.append(call[1]) or stream(*call)
    )
    spans = {"early": (0, 0.8), "late": (1.6, None), "same": (1.6, None), "outside": (9, 10)}
    segments = [videos[0]._replace(id=id, span=span) for id, span in spans.items()]
    rows = run(specs, [videos[0], *segments, *videos[1:]])
    assert opened == [video.files.video for video in videos]
    assert len(rows) == 35 and not any("maps" in rows[v.id, "motion"] for v in videos)
    for stage in specs:
        early, late = (rows[id, stage]["times"] for id in ("early", "late"))
        assert early.max() <= 0.801 and 1.599 <= late.min() <= late.max() <= 2.401
        assert isinstance(rows["outside", stage], Failure)
        np.testing.assert_array_equal(rows["same", stage]["times"], late)


def test_an_item_with_several_files_waits_for_all(specs, videos):
    both = videos[0]._replace(files=MediaFiles(videos[0].files.video, audio=videos[2].files.video))
    rows = run(specs, [both, videos[2]._replace(id="sound"), videos[0]._replace(id="picture")])
    for stage, id in {"audio": "sound", "appearance": "picture"}.items():
        assert_close(rows[both.id, stage]["features"], rows[id, stage]["features"])


def test_an_engine_that_was_left_midway_goes_on(specs, videos):
    jobs = [Job(videos[n % 3]._replace(id=str(n)), frozenset(["motion"])) for n in range(30)]
    with Engine(resolve_stages({"motion": specs["motion"]}), decoders=2) as engine:
        with closing(engine.run(jobs)) as outcomes:
            next(outcomes)
        ids = [outcome.item.id for outcome in engine.run(jobs) if isinstance(outcome.result, dict)]
    assert sorted(ids) == sorted(job.item.id for job in jobs)


class Brightest(Extractor):
    """Reads another stage's maps, as one's own extractor may."""

    inputs: tuple[str, ...] = ("appearance",)

    def extract(self, model, samples):
        return [{"features": sample.inputs[0]["maps"].max(axis=(2, 3))} for sample in samples]


def test_ones_own_extractor_gets_arrays_from_other_stages(specs, videos, gpu):
    own = {"appearance": specs["appearance"], "own": {"extractor": f"{__name__}:Brightest"}}
    rows = run(own, videos[:1], device=gpu)
    assert (
        rows["first.mkv", "own"]["features"] >= rows["first.mkv", "appearance"]["features"][:, 2]
    ).all()


def test_batches_span_videos_and_their_size_changes_nothing(specs, videos):
    stages, sizes = resolve_stages({"motion": specs["motion"]}), []

    def note(module, inputs):
        if isinstance(module, DifferenceEncoder):
            sizes.append(len(inputs[0]))

    with Engine(stages, batch_size=4, decoders=1) as engine:
        results_of(engine, videos[:1])
        with register_module_forward_pre_hook(note):
            together = results_of(engine, videos)
        assert engine.provenance("motion")["precision"] == "float32"
        assert "precision" not in engine.provenance("appearance")  # it was never loaded
    assert sizes == [3, 3]  # three videos of two clips
    for key, row in run({"motion": specs["motion"]}, videos, batch_size=1).items():
        assert_close(together[key]["features"], row["features"])


def test_objects_added_later_use_stored_detections_and_give_the_same_row(specs, videos):
    fused, video = run(specs, videos[:1]), videos[0]
    stages = resolve_stages(specs)
    assert stages["objects"].stored_inputs == ("detections",)
    job = Job(video, frozenset(["objects"]), {"detections": fused[video.id, "detections"]})
    with Engine(stages, decoders=1) as engine:
        [outcome] = engine.run([job])
        loaded = {name for name in engine.stages if "precision" in engine.provenance(name)}
        assert loaded == {"appearance", "motion"}
    for name, array in fused[video.id, "objects"].items():
        np.testing.assert_array_equal(outcome.result[name], array)


def test_a_broken_video_fails_alone_in_every_stage(specs, videos, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    rows = run(specs, [videos[0], item_of(tmp_path / "broken.mp4"), videos[2]])
    assert {key for key, row in rows.items() if isinstance(row, Failure)} == {
        ("broken.mp4", name) for name in specs
    }


def test_an_item_that_raises_or_overflows_fails_alone():
    questions = ["1", "x", "65504", "70000", "nan", "2"]
    rows = run(NUMBER, [Text(question, question) for question in questions])
    assert [rows[q, "number"]["features"].tolist() for q in ("1", "65504", "2")] == [
        [1],
        [65504],
        [2],
    ]
    assert rows["x", "number"].reason.startswith("ValueError: could not convert")
    assert "overflows float16" in rows["70000", "number"].reason
    assert "not finite" in rows["nan", "number"].reason


def test_jobs_are_pulled_a_bounded_number_ahead():
    numbers = count()
    jobs = (Job(Text(str(n), "1"), frozenset(NUMBER)) for n in numbers)
    with Engine(resolve_stages(NUMBER), decoders=1) as engine:
        outcomes = list(islice(engine.run(jobs), 3000))
    assert [outcome.item.id for outcome in outcomes] == [str(n) for n in range(3000)]
    assert next(numbers) < 4200


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"detections": {"model": "owner/detr", "clips": 3}}, "same clips.*detections.clips=3"),
        (
            {"detections": {"model": "owner/detr", "clips": 2, "fps": 1}},
            "same fps.*detections.fps=1",
        ),
        ({"motion": {"model": "tdn-resnet101"}}, "maps of whole frames"),
        ({"detections": {"extractor": "audio", "model": "log-mel"}}, "no detector"),
        ({"objects": {"inputs": ["appearance", "moton", "detections"]}}, "Did you mean 'motion'"),
        ({"audio": {"model": "log-mel", "inputs": ["audio"]}}, "read each other"),
        ({"text": {"model": "glove", "inputs": ["audio"]}}, "one reads text"),
    ],
)
def test_stages_that_do_not_go_together_are_refused(specs, change, message):
    with pytest.raises(Error, match=message):
        resolve_stages(specs | change)
