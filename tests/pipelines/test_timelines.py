import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.modules.module import register_module_forward_pre_hook

import reelcache
from reelcache.extract.engine.runtime import Runner
from reelcache.extract.extractors.appearance.extractors import Appearance
from reelcache.extract.media.sampling import Windows
from reelcache.features.common.errors import UsageError
from reelcache.pipelines.timelines import merge_events
from tests.extract import models
from tests.extract.seeded import FPS, write_media
from tests.train.pairs import in_process

COLOURS = {"red": (220, 30, 30), "<b>blue": (30, 30, 220)}


def film(path, *seconds_of):
    """With noise, so that no two frames are alike."""
    scenes = [np.full((round(FPS * s), 32, 32, 3), COLOURS[colour]) for s, colour in seconds_of]
    plain = np.concatenate(scenes)
    noise = np.random.default_rng(len(plain)).integers(-30, 30, plain.shape)
    write_media(Path(path), (plain + noise).astype(np.uint8))


@pytest.fixture
def long(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new").mkdir()
    film("new/a b.mkv", (4, "red"), (4, "<b>blue"), (2.6, "red"))
    return "new/a b.mkv"


def extraction(settings):
    model = {"appearance.model": models.vit(), "precision": "float32"}
    return {"settings": model | settings, "gpus": "none"}


def train(stages=("appearance",), **settings):
    rows = ["video,label,split"]
    for number, colour in enumerate([*COLOURS] * 4):
        film(f"{number}.mkv", (1 + number / 5, colour))
        rows.append(f"{number}.mkv,{colour},{'train' if number < 6 else 'val'}")
    Path("t.csv").write_text("\n".join(rows))
    reelcache.extract_features("t.csv", "s", stages=stages, **extraction(settings))
    reelcache.train_model("probe", "s", "t", "run", report=False)


@given(st.floats(0.1, 20), st.floats(0.1, 20), st.floats(0, 50), st.floats(1, 100))
def test_windows_reach_from_start_to_end(length, hop, start, lengths):
    end = start + lengths * length
    spans = np.array(Windows(length, hop).spans(start, end))
    np.testing.assert_allclose(spans[:, 0], start + hop * np.arange(len(spans)), atol=1e-5)
    np.testing.assert_allclose(spans[:-1, 1] - spans[:-1, 0], length, atol=1e-5)
    assert spans[-1, 0] + length / 10 - 1e-5 < spans[-1, 1] <= end + 1e-5
    assert end - spans[-1, 1] <= length / 10 + max(hop - length, 0) + 1e-5


@pytest.fixture
def frames_run(monkeypatch):
    """The size of each stack that a network is given."""
    counts, on_device = [], Runner.on_device

    def counting(self, stacks, *args, **options):
        counts.extend(map(len, stacks))
        return on_device(self, stacks, *args, **options)

    monkeypatch.setattr(Runner, "on_device", counting)
    return counts


@pytest.mark.parametrize(
    ("sampling", "hop"),
    [({"fps": 2}, 1.25), ({"clips": "auto", "frames": 2}, 1), ({}, 1), ({"clips": 2}, 2)],
)
def test_a_window_is_answered_as_its_segment_would_be(long, frames_run, sampling, hop):
    train(**sampling)
    frames_run.clear()
    options = {"settings": {"precision": "float32"}, "gpus": "none", "store": "kept"}
    found = reelcache.predict("run", "new", "said.csv", window=2, hop=hop, **options)
    count = sum(frames_run)
    written = list(csv.DictReader(Path("said.csv").read_text("utf-8-sig").splitlines()))
    assert (written[1]["video"], float(written[1]["start"])) == ("a b.mkv", hop)
    assert float(written[-1]["end"]) == pytest.approx(10.6)
    segments = [f"{long},{row['start']},{row['end']}" for row in written]
    Path("segments.csv").write_text("\n".join(["video,start,end", *segments]))
    alone = reelcache.predict("run", "segments.csv", **options)["predictions"]
    reelcache.extract_features(
        "segments.csv", "kept", stages=["appearance"], **extraction(sampling)
    )
    taken = reelcache.open("kept").dataset("segments")["appearance.frames"]
    assert count == len(np.unique(taken.concatenated(taken.ids)))
    shares = [[row["probabilities"] for row in rows] for rows in (found["predictions"], alone)]
    np.testing.assert_allclose(*shares, atol=2e-5)
    assert [event["prediction"] for event in found["events"]] == ["red", "<b>blue", "red"]
    assert [event["end"] for event in found["events"]] == pytest.approx([4, 8, 10.6], abs=0.7)


def test_windows_share_whole_clips_of_motion(long, frames_run):
    motion = {"motion.model": models.timm_folder(), "motion.extractor": "differences"}
    train(["motion"], **motion, size=32, frames=2, clips="auto")
    frames_run.clear()
    found = reelcache.predict("run", "new", window=4, hop=2, gpus="none")["predictions"]
    assert len(found) == 5 and 0 < sum(frames_run) <= 8 + 3 * 4 + 8  # the last has its own steps
    Path("one.csv").write_text(f"video,start,end\n{long},2,6")
    [alone] = reelcache.predict("run", "one.csv", gpus="none")["predictions"]
    assert found[1]["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-4)


def test_a_gpu_gives_the_timeline_that_a_cpu_gives(long, gpu):
    train(clips="auto", frames=2)
    devices = set()

    def shares(gpus):
        found = reelcache.predict("run", "new", window=2, hop=1, gpus=gpus, store=f"kept-{gpus}")
        return [row["probabilities"] for row in found["predictions"]]

    def note(module, inputs):
        devices.update(weight.device.type for weight in module.parameters(recurse=False))

    with register_module_forward_pre_hook(note):
        on_gpu = shares("0")
    assert gpu in devices and len(on_gpu) == 10
    np.testing.assert_allclose(on_gpu, shares("none"), atol=5e-3)


def test_a_frame_that_fails_costs_only_its_own_windows(long, monkeypatch):
    train(clips="auto", frames=1)
    extract = Appearance.extract

    def failing(self, model, samples):
        if any((sample.frames.times > 10).any() for sample in samples):
            raise reelcache.Error("it is damaged")
        return extract(self, model, samples)

    monkeypatch.setattr(Appearance, "extract", failing)
    found = reelcache.predict("run", "new", window=4, hop=2, gpus="none", store="kept")
    assert [row["start"] for row in found["predictions"]] == [0, 2, 4, 6]
    assert [failure["id"] for failure in found["failures"]] == ["a b.mkv#t=8,10.6"]


def test_zero_shot_writes_events_and_a_page_and_names_a_short_file(long):
    film("new/short.mkv", (1, "red"))
    command = ["predict", "zero-shot", "new", "--classes", "red,<b>blue", "--gpus", "none"]
    command += ["--set", f"appearance.model={models.clip()}", "--out", "said.json", "--json"]
    command += ["--window", "2", "--hop", "1", "--events", "--page", "pages/t.html"]
    found = json.loads(in_process(*command, status=1))
    assert (len(found["predictions"]), found["stages"]["appearance"]["computed"]) == (10, 1)
    assert json.loads(Path("said.json").read_text()) == found["events"] != []
    [failure] = found["failures"]
    assert "short.mkv lasts 1.00 s, less than a window of 2 s" in failure["reason"]
    page = Path("pages/t.html").read_text()
    assert page.count("<img") == 8 and page.count("<polygon") == 2
    assert 'href="./../new/a%20b.mkv#t=0.0"' in page and "<b>blue" not in page


def test_a_sound_has_windows_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tones = {"low": np.sin(np.arange(16000) * 0.1), "high": np.sin(np.arange(16000) * 1.5)}
    for number, name in enumerate([*tones] * 5):
        Path("sounds", name).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"sounds/{name}/{number}.wav", tones[name] / (2 + number / 9), 16000)
    Path("new").mkdir()
    soundfile.write("new/a.wav", np.r_[tones["low"], tones["low"], tones["high"]] / 2, 16000)
    settings = {"audio.model": "log-mel"}
    reelcache.extract_features("sounds", "s", stages=["audio"], settings=settings, gpus="none")
    reelcache.train_model("probe", "s", "sounds", "run", report=False)
    film("new/mute.mkv", (3, "red"))
    found = reelcache.predict("run", "new", window=1, page="t.html", gpus="none")
    [failure] = found["failures"]
    assert failure["id"] == "mute.mkv" and failure["reason"].startswith("mute.mkv has no audio")
    assert [(e["start"], e["end"], e["prediction"]) for e in found["events"]] == [
        (0, 2, "low"),
        (2, 3, "high"),
    ]


def test_each_of_several_labels_has_its_own_events_and_none_crosses_a_gap():
    said = {0: ["a"], 1: ["a", "b"], 2: ["b"], 9: ["b"]}
    about = {"id": "v#t=0,2", "video": "v", "choices": ["a", "b"], "probabilities": [0.75, 0.5]}
    rows = [
        {**about, "start": at, "end": at + 2, "prediction": names} for at, names in said.items()
    ]
    assert [(event["id"], event["prediction"]) for event in merge_events(rows)] == [
        ("v#t=0,2.5", "a"),
        ("v#t=1.5,4", "b"),
        ("v#t=9,11", "b"),
    ]


def test_wrong_windows_are_refused(long):
    options = {"classes": "a,b", "settings": {"appearance.model": models.clip()}, "gpus": "none"}
    for windows, message in [
        ({"window": 60}, "lasts 10.60 s, less than a window of 60 s"),
        ({"window": 0}, "at least"),
        ({"window": 2, "hop": float("nan")}, "at least"),
        ({"hop": 1}, "need --window"),
        ({"window": 2, "page": long}, r"must end in \.html"),
    ]:
        with pytest.raises(UsageError, match=message):
            reelcache.predict("zero-shot", "new", "said.csv", **windows, **options)
    assert not Path("said.csv").exists()
