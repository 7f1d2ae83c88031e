"""`fps` and `clips=auto`: rows that are as long as their videos, computed piece by piece."""

import h5py
import numpy as np
import pytest
from PIL import Image

import reelcache
from reelcache.extract.engine.pipeline import Engine
from reelcache.extract.extractor import Extractor
from reelcache.extract.media.requests import FrameRequest
from reelcache.extract.media.sampling import Rate, Spread
from reelcache.extract.registry import build_extractor
from reelcache.extract.stages import Job, resolve_stages
from reelcache.features.common.rows import Failure
from reelcache.pipelines import recipes
from reelcache.train.runs import Run
from tests.extract import models
from tests.extract.seeded import assert_close, item_of, pictures, results_of, run, write_media

FRAMES = pictures(0, count=40)  # four seconds


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return item_of(write_media(tmp_path_factory.mktemp("media") / "video.mkv", FRAMES))


def test_each_entry_is_what_its_frame_gives_alone(video, tmp_path):
    frames = {"model": models.timm_folder(), "size": 64}
    specs = {
        "appearance": frames,
        "motion": {"extractor": "differences", "frames": 4, **frames},
        "detections": {"model": models.detector(), "min_score": 0.1},
    }
    still = item_of(write_media(tmp_path / "still.mkv", FRAMES[27:28]))
    late = video._replace(id="late", span=(2.5, 3.5))
    rows = run({name: {**spec, "fps": 2} for name, spec in specs.items()}, [video, still, late])
    appearance, motion, found = (rows[video.id, name] for name in specs)
    assert appearance["frames"].tolist() == [[index] for index in range(2, 40, 5)]
    np.testing.assert_allclose(appearance["times"][:, 0], np.arange(8) / 2 + 0.25)
    assert_close(appearance["features"][5:6], rows[still.id, "appearance"]["features"])
    assert_close(appearance["features"][5:7], rows["late", "appearance"]["features"])
    assert len(motion["features"]) == 8 and motion["times"][5] == pytest.approx([2.5, 2.8])
    assert_close(found["scores"][found["clips"] == 5], rows[still.id, "detections"]["scores"])


def test_detections_of_later_pieces_name_their_own_entries():
    [stage] = resolve_stages({"detections": {"model": models.detector(), "fps": 1}}).values()
    piece = {"clips": np.array([0, 2, 2], np.int32), "frames": np.arange(3)}
    joined = stage.extractor().join([piece, {"clips": np.int32([]), "frames": np.arange(2)}, piece])
    assert joined["clips"].tolist() == [0, 2, 2, 5, 7, 7] and joined["clips"].dtype == np.int32


class Corner(Extractor):
    """Asks for frames so large that a piece holds only a few."""

    last: float = 99

    def request(self, model):
        return FrameRequest(Rate(10), (1440, 1920))

    def extract(self, model, samples):
        for frames in (sample.frames for sample in samples):
            if frames.moments.max() > self.last:
                raise ValueError("too late")
            held = np.full(len(frames.moments), len(frames.pixels))
            yield {"features": frames.pixels[frames.positions[:, 0], 0, 0], "held": held}


class Count(Extractor):
    inputs: tuple[str, ...] = ("corner",)

    def extract(self, model, samples):
        return [{"features": np.array([len(sample.inputs[0]["features"])])} for sample in samples]


def test_a_long_row_comes_in_pieces_and_later_stages_get_it_whole(video):
    specs = {
        "corner": {"extractor": f"{__name__}:Corner"},
        "count": {"extractor": f"{__name__}:Count"},
        "spoiled": {"extractor": f"{__name__}:Corner", "last": 2},
    }
    with Engine(resolve_stages(specs), decoders=2) as engine:
        rows = results_of(engine, [video, video._replace(id="early", span=(0, 1.5))])
    corner = rows[video.id, "corner"]
    assert corner["held"].max() < 10
    np.testing.assert_allclose(corner["features"], FRAMES[:, 0, 0], atol=8)
    assert [rows[id, "count"]["features"][0] for id in (video.id, "early")] == [40, 15]
    assert rows[video.id, "spoiled"] == Failure("ValueError: too late")
    assert len(rows["early", "spoiled"]["features"]) == 15


@pytest.mark.parametrize("min_score", [0.1, 1])
def test_objects_are_those_of_sixteen_entries_however_the_video_is_cut(video, tmp_path, min_score):
    def specs(**sampling):
        frames = {"model": models.timm_folder(), "size": 64, "frames": 1, **sampling}
        return {
            "appearance": frames,
            "motion": {**frames, "extractor": "appearance"},
            "detections": {"model": models.detector(), "min_score": min_score, **sampling},
            "objects": {},
        }

    entries = Spread(16)(40)[:, 0]
    # Of 17 frames, 16 clips take all but the first.
    chosen = item_of(write_media(tmp_path / "chosen.mkv", FRAMES[[0, *entries]]))
    expected = run(specs(clips=16), [chosen])[chosen.id, "objects"]
    cut_up = specs(fps=10) | {"corner": {"extractor": f"{__name__}:Corner"}}
    with Engine(resolve_stages(cut_up), decoders=1) as engine:
        rows = results_of(engine, [video])
        known = {"detections": rows[video.id, "detections"]}
        [later] = engine.run([Job(video, frozenset(["objects"]), known)])
    for found in (rows[video.id, "objects"], later.result):
        assert list(found) == list(expected) and found["frames"].tolist() == entries.tolist()
        assert found["mask"].any() == (min_score < 1)
        for name in expected.keys() - {"frames", "times"}:
            assert found[name].dtype == expected[name].dtype
            assert_close(found[name], expected[name])


def test_mcr_trains_and_answers_on_videos_of_differing_lengths(tmp_path):
    rows = ["video,question,a0,a1,answer,split"]
    for n in range(6):
        write_media(tmp_path / f"{n}.mkv", pictures(n, count=5 + 9 * n))
        rows.append(f"{n}.mkv,why did the dog run,ball,boy,{n % 2},{'train' if n < 4 else 'val'}")
    (tmp_path / "q.csv").write_text("\n".join(rows))
    settings = {f"{stage}.model": models.timm_folder() for stage in ("appearance", "motion")}
    settings |= {"motion.extractor": "differences", "text.model": models.bert()}
    settings |= {"detections.model": models.detector(), "min_score": 0.1}
    settings |= {"fps": 4, "frames": 2, "size": 64}
    store, out = tmp_path / "store", tmp_path / "run"
    assert not reelcache.extract_features(tmp_path / "q.csv", store, settings=settings)["failures"]
    reelcache.train_model("mcr+hga", store, "q", out, settings={"epochs": 1, "width": 16})
    assert any("visual" in name or "causal" in name for name in Run.open(out).history[0]["losses"])
    asked = {"question": "why", "choices": ["ball", "boy"], "out": tmp_path / "answer.html"}
    assert reelcache.ask(out, tmp_path / "5.mkv", **asked)["explanation"]["objects"]


def modern(tmp_path, stages=None, recipe="modern", replace=False, **settings):
    """Extracts videos of 0.3, 16 and 41 seconds, and a folder of frames that has no clock."""
    rows = ["video,question,a0,a1,answer,split"]
    for n, count in enumerate([3, 160, 410]):
        if not (tmp_path / f"{n}.mkv").exists():
            write_media(tmp_path / f"{n}.mkv", pictures(n, count, 32, 32))
    (tmp_path / "frames").mkdir(exist_ok=True)
    for n, frame in enumerate(FRAMES[:9]):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{n}.png")
    for n, name in enumerate(["0.mkv", "1.mkv", "2.mkv", "frames"] * 2):
        rows.append(f"{name},why did the dog run,ball,boy,{n % 2},{'train' if n < 4 else 'val'}")
    (tmp_path / "q.csv").write_text("\n".join(rows))
    settings |= {f"{stage}.model": models.timm_folder() for stage in ("appearance", "motion")}
    settings |= {"motion.extractor": "differences", "text.model": models.bert()}
    settings |= {"detections.model": models.detector(), "min_score": 0.1, "size": 64, "frames": 2}
    options = {"recipe": recipe, "stages": stages, "settings": settings, "gpus": "none"}
    options |= {"replace": replace}
    assert not reelcache.extract_features(tmp_path / "q.csv", tmp_path / "s", **options)["failures"]
    return reelcache.open(tmp_path / "s").dataset("q")


def test_modern_follows_long_videos_and_all_that_reads_it_goes_on_working(tmp_path):
    data, store = modern(tmp_path, ["objects", "text"]), tmp_path / "s"
    assert data["appearance"].batch(data.ids).shape[:3] == (4, 20, 2)
    for stage in ("appearance", "motion"):
        assert data[stage].lengths(data.ids).tolist() == [8, 8, 20, 8]
    assert data["appearance.times"]["2.mkv"][:, 1] == pytest.approx(np.arange(1, 40, 2))
    assert data["objects"].shape[:2] == (10, 8)

    # The objects of the long video are those of a short one that has just the clips they are from.
    seen = data["objects.frames"]["2.mkv"]
    assert seen.tolist() == [30, 70, 130, 170, 230, 270, 330, 370]
    frames = pictures(2, 410, 32, 32)[(seen[:, None] + [-1, 0]).ravel()]
    short = item_of(write_media(tmp_path / "short.mkv", frames))
    specs = {name: record.recipe for name, record in data.stages.items() if name != "text"}
    expected = run(specs, [short])[short.id, "objects"]
    assert expected["mask"].any()
    for name in ("features", "motion", "boxes"):
        assert_close(data[f"objects.{name}"]["2.mkv"], expected[name])

    settings = {"epochs": 1, "width": 16}
    reelcache.train_model("mcr+hga", store, "q", tmp_path / "run", settings=settings)
    asked = {"question": "why", "choices": ["ball", "boy"], "out": tmp_path / "answer.html"}
    assert reelcache.ask(tmp_path / "run", tmp_path / "2.mkv", **asked)["explanation"]["objects"]
    assert "No frames" not in asked["out"].read_text()
    reelcache.train_model("probe", store, "q", tmp_path / "probe", report=False)
    settings = {"lm": models.bert(), "epochs": 1, "probe": False}
    reelcache.train_model("lm", store, "q", tmp_path / "lm", settings=settings, report=False)
    scored = Run.open(tmp_path / "lm").scored()
    for question, scores in zip(scored.questions, scored.scores, strict=True):
        if question.media[0] in ("0.mkv", "2.mkv"):  # alone, as in a batch of mixed lengths
            posed = {"question": question.text, "choices": question.choices}
            answer = reelcache.ask(tmp_path / "lm", tmp_path / question.media[0], **posed)
            assert answer["scores"] == pytest.approx(scores, abs=1e-3)
    reelcache.export_features(store, "q", "hcrn", tmp_path / "out")
    with h5py.File(tmp_path / "out" / "q_appearance_feat.h5") as file:
        assert file["resnet_features"].shape[:3] == (4, 8, 2)
        np.testing.assert_array_equal(file["resnet_features"][1], data["appearance"]["1.mkv"])


@pytest.mark.parametrize("is_own", [False, True])
def test_a_dataset_from_before_clips_auto_keeps_its_clips_until_told(tmp_path, monkeypatch, is_own):
    (own := tmp_path / "own.yaml").write_text("extends: modern")
    recipe, read = own if is_own else "modern", recipes.read_recipe
    with monkeypatch.context() as patch:
        old = {n: s | {"clips": 8} if "clips" in s else s for n, s in read("modern").items()}
        patch.setattr(recipes, "read_recipe", lambda *_: old)
        before = modern(tmp_path, ["appearance"], recipe).stages["appearance"].fingerprint
    for replace in (False, True):  # as it is given to change some other stage
        data = modern(tmp_path, ["appearance", "motion"], recipe, replace)
        assert data.stages["appearance"].fingerprint == before
        assert [data[stage].shape[0] for stage in ("appearance", "motion")] == [8, 8]
    own.write_text("{extends: modern, stages: {appearance: {clips: auto}}}")
    told = {} if is_own else {"clips": "auto"}
    assert modern(tmp_path, ["appearance"], recipe, True, **told)["appearance"].shape[0] is None


def test_clips_auto_gives_way_to_a_rate_and_to_a_model_without_clips():
    def motion(**settings):
        spec = recipes.load_recipe("modern", "media", ["motion"], settings)["motion"]
        return dict(build_extractor("motion", spec)[1])

    assert motion(fps=1) == motion(fps=1, clips=8)  # so rows at that rate stay cached
    assert "clips" not in motion(**{"motion.model": "tdn-resnet101"})
