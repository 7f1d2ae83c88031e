import base64
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from reelcache.features.annotations import Annotations, Media
from reelcache.features.common.documents import write_csv
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import read_source
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.extraction.command import extract_features
from reelcache.pipelines.pages import dataset_page, report, show, write_answer
from reelcache.pipelines.pages.charts import line_chart, spectrogram
from reelcache.pipelines.training import train_model
from reelcache.train.inference import predict
from reelcache.train.runs.folder import Run
from tests.extract.videos import H264, ffmpeg
from tests.pipelines.toy import write_recipe
from tests.train import pairs

HOSTILE = '<script>document.title="run"</script><img src=x> $\\frac{$ & "q"'
CHOICES = ["a red <b>ball</b>", "a blue cup"]
LABELS = ["<i>dog</i>", "cup"]
FRAMES, BOX = np.array([2, 7], np.int32), [0.25, 0.5, 0.75, 1]
IDS = [f"{number}<u>.mp4" for number in range(8)]
QUICK = {"epochs": 2, "width": 8, "block_chunks": 2, "block_width": 4, "k1": 1, "device": "cpu"}


class Page(HTMLParser):
    """A page's text, and the attributes of its elements by tag."""

    def __init__(self, source):
        super().__init__()
        self.text, self.tags = "", {}
        self.source = source if isinstance(source, str) else source.read_text()
        self.feed(re.sub(r"<style>.*?</style>", "", self.source, flags=re.S))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.setdefault(tag, []).append(dict(attributes))

    def handle_data(self, data):
        self.text += data

    def images(self, alt):
        found = [img for img in self.tags.get("img", []) if img["alt"].startswith(alt)]
        return [np.asarray(Image.open(io.BytesIO(payload(img["src"])))) for img in found]

    def boxes(self, tone):
        return [div["style"] for div in self.tags["div"] if div.get("class") == f"box {tone}"]

    def assert_inert(self):
        assert not {"script", "u", "a", "link"} & self.tags.keys()
        assert all(img["src"].startswith("data:image/") for img in self.tags.get("img", []))


def payload(uri):
    return base64.b64decode(uri.partition(",")[2])


def video_rows(number):
    """Videos 0 and 1 point nearly the same way, as do 2 and 3, and so on."""
    features = np.tile(np.eye(4)[number // 2] + 0.01 * number, (2, 1)).astype("f2")
    timed = {"frames": FRAMES, "times": FRAMES / 10}
    return {
        "appearance": {"features": features[:, None], **{k: v[:, None] for k, v in timed.items()}},
        "motion": {"features": features},
        "detections": {
            "scores": np.array([0.9, 0.1], "f4"),
            "boxes": np.array([BOX, BOX], "f4"),
            "labels": np.array([0, 1]),
            "clips": np.array([1, 1]),
            **timed,
        },
        "objects": {
            "features": np.stack([features, -features]),
            "motion": np.stack([features, -features]),
            "boxes": np.tile(np.array(BOX, "f4"), (2, 2, 1)),
            "categories": np.array([0, 1]),
            "mask": np.array([[True, True], [False, True]]),
            **timed,
        },
    }


def text_row(text):
    offsets = np.array([word.span() for word in re.finditer(r"\S+", text.joined)], np.int32)
    asked = len(text.question.split())
    return {
        "features": np.random.default_rng(len(text.joined)).random((len(offsets), 4)).astype("f2"),
        "offsets": offsets,
        "spans": np.array([[0, asked], [asked, len(offsets)]], np.int32),
    }


class World(NamedTuple):
    videos: object
    store: object
    runs: dict


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Frame n of each video is grey level 20 n. The rows are made up."""
    folder = tmp_path_factory.mktemp("pages")
    videos, store = folder / "videos", folder / "store"
    videos.mkdir()
    inputs = "-f lavfi -i color=s=64x48:r=10:d=1,format=gray,geq=20*N -f lavfi -i sine=d=1"
    ffmpeg(inputs, H264, videos / IDS[0])
    for id in IDS[1:]:
        shutil.copy(videos / IDS[0], videos / id)
    rows = [
        (id, f"{HOSTILE} {answer}", *CHOICES, answer, "val" if id in IDS[6:] else "train", "<u>why")
        for id in IDS
        for answer in (0, 1)
    ]
    write_csv(videos / "q.csv", ["video", "question", "a0", "a1", "answer", "split", "type"], rows)
    extract_features(
        videos / "q.csv", store, recipe=write_recipe(folder), name="q", stages=["bytes"]
    )
    annotations = read_source(videos / "q.csv").annotations
    with DatasetWriter(Store.open(store), "q", annotations) as writer:
        for stage in video_rows(0):
            writer.add_stage(stage, {}, "media", {"labels": LABELS, "random_weights": True})
            for number, id in enumerate(IDS):
                writer.add(stage, id, video_rows(number)[stage])
        writer.add_stage("text", {}, "text", {"pooling": "mean"})
        for text in annotations.texts():
            writer.add("text", text.id, text_row(text))
        writer.add_stage("audio", {}, "media")
        writer.add("audio", IDS[0], {"features": np.ones(3, "f2")})
        writer.fail("audio", IDS[1], f"it is {HOSTILE}")
    runs = {model: folder / model for model in ("hga", "mcr+hga", "igv+hga")}
    for model, out in runs.items():
        train_model(model, store, "q", out, settings={**QUICK, "holdout": 0}, report=False)
    return World(videos, store, runs)


def test_show(world, tmp_path):
    assert show(world.store, "q", tmp_path / "a.html", ids=[IDS[2]])["shown"] == [IDS[2]]
    page = Page(tmp_path / "a.html")
    page.assert_inert()
    assert [frame.mean() for frame in page.images("Frame")] == pytest.approx([40, 140], abs=3)
    assert "0.20 s · frame 2" in page.text
    assert page.boxes("found") == ["left: 25.00%; top: 50.00%; width: 50.00%; height: 50.00%"]
    assert "<i>dog</i> 0.90" in page.text
    assert len(page.images("Spectrogram")) == 1
    assert f"{HOSTILE} 1 {CHOICES[0]}" in page.text
    assert f"Nearest by motion {IDS[3]}cosine 1.000" in page.text
    assert "The motion features come from RANDOM weights" in page.text
    assert "6 Bytes 1016" in page.text  # audio: stored, absent, failed, missing
    assert f"{IDS[1]}it is {HOSTILE}audio" in page.text


def test_show_without_the_videos(world, tmp_path):
    show(world.store, "q", tmp_path / "a.html", count=2, videos=tmp_path)
    page = Page(tmp_path / "a.html")
    assert not page.images("")
    assert len(page.boxes("found")) == 2
    assert "No frames: the file is not here" in page.text
    assert "Nearest by motion" in page.text


def test_boxes_are_not_drawn_on_another_video(world, tmp_path):
    ffmpeg("-f lavfi -i color=s=64x48:r=25:d=1", tmp_path / IDS[0])
    show(world.store, "q", tmp_path / "a.html", ids=[IDS[0]], videos=tmp_path)
    assert not Page(tmp_path / "a.html").images("Frame")
    assert "not the one that the features came from" in Page(tmp_path / "a.html").text


def test_a_store_cannot_point_outside_the_folder(world, tmp_path):
    (tmp_path / "videos").mkdir()
    shutil.copy(world.videos / IDS[0], tmp_path / "private.mp4")
    paths = ["../private.mp4", str(tmp_path / "private.mp4"), "a\0b"]
    annotations = Annotations("media", {str(n): Media(str(n), p) for n, p in enumerate(paths)})
    with DatasetWriter(Store.create(tmp_path / "s"), "x", annotations) as writer:
        writer.add_stage("motion", {}, "media")
        for id in annotations.media:
            writer.add("motion", id, {"features": np.ones(2, "f2")})
    show(tmp_path / "s", "x", tmp_path / "a.html", videos=tmp_path / "videos")
    assert not Page(tmp_path / "a.html").images("")
    assert Page(tmp_path / "a.html").text.count("lies outside the folder") == 2


def test_the_folder_that_a_store_names_yields_only_the_extracted_files(world, tmp_path):
    videos, recipe = tmp_path / "videos", write_recipe(tmp_path)
    videos.mkdir()
    for name in ("kept.mp4", "linked.mp4", "swapped.mp4"):
        shutil.copy(world.videos / IDS[0], videos / name)
    extract_features(videos, tmp_path / "s", recipe=recipe, name="x", stages=["bytes"])
    (videos / "linked.mp4").unlink()
    (videos / "linked.mp4").symlink_to(world.videos / IDS[0])
    ffmpeg("-f lavfi -i color=s=64x48:d=1", videos / "swapped.mp4")
    for named, expected in ((None, {"kept.mp4"}), (videos, {p.name for p in videos.iterdir()})):
        show(tmp_path / "s", "x", tmp_path / "a.html", videos=named)
        assert (
            set(re.findall(r'alt="Frame \d+ of (.*?)"', Page(tmp_path / "a.html").source))
            == expected
        )


def test_a_large_stage_is_searched_in_part_and_says_so(world, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_page, "_READ_BYTES", 64)
    show(world.store, "q", tmp_path / "a.html", ids=[IDS[5]], videos=tmp_path)
    assert f"Nearest by motion among 4 of 8 {IDS[4]}" in Page(tmp_path / "a.html").text


def test_wrong_calls(world, tmp_path):
    with pytest.raises(UsageError, match=r"must end in \.html"):
        show(world.store, "q", world.videos / "q.csv")
    with pytest.raises(UsageError, match=r"Did you mean '3<u>\.mp4'"):
        show(world.store, "q", tmp_path / "a.html", ids=["3<u>"])
    with pytest.raises(UsageError, match="Cannot write"):
        show(world.store, "q", world.videos / "q.csv" / "a.html", count=0)


def test_the_report_of_mcr(world, tmp_path):
    folder = shutil.copytree(world.runs["mcr+hga"], tmp_path / "run")
    run = Run.open(folder)
    objects = [
        {"slot": 0, "label": LABELS[0], "causal": True, "probability": 0.8},
        {"slot": 1, "label": LABELS[1], "causal": False, "probability": 0.3},
    ]
    explanation = {"objects": objects, "keywords": [[[2, 5]], []]}
    assert all(found.keys() == explanation.keys() for found in run.explanations.values())
    run.write("explanations.json", dict.fromkeys(run.explanations, explanation))
    (folder / "report.html").symlink_to(tmp_path / "precious")
    (tmp_path / "precious").write_text("kept")

    assert report(folder, baseline=world.runs["hga"]) == {"pages": [str(folder / "report.html")]}
    page, result, baseline = Page(folder / "report.html"), run.result, Run.open(world.runs["hga"])
    page.assert_inert()
    assert (tmp_path / "precious").read_text() == "kept"
    assert f"Accuracy on val{result['accuracy']:.2f}%" in page.text
    assert f"Baseline: hga{baseline.result['accuracy']:.2f}%" in page.text
    assert f"<u>why 4 {result['accuracy']:.1f}" in page.text
    assert "Gain over it" in page.text
    assert "RANDOM weights" in page.text
    assert HOSTILE in page.text
    assert page.source.count("a <mark>red</mark> &lt;b&gt;ball") == 4
    assert (len(page.boxes("causal")), len(page.boxes("ignored"))) == (8, 4)
    assert len(page.images("Frame")) == 8


def test_the_report_of_igv_greys_the_clips_left_out(world, tmp_path):
    run = Run.open(shutil.copytree(world.runs["igv+hga"], tmp_path / "run"))
    run.write("explanations.json", {id: {"clips": [True, False]} for id in run.explanations})
    report(run.folder)
    assert Page(run.folder / "report.html").text.count("frame 7 · left out") == 4


def test_the_report_of_cfpacr_needs_no_store(tmp_path):
    gaps = {("audio", "object0001"): "it is broken"}
    store = pairs.write_pairs(tmp_path / "s", gaps=gaps)
    pairs.train(store, tmp_path / "run", "cfpacr+late-fusion", seeds=2, skip_missing=True)
    shutil.rmtree(store)
    run = Run.open(tmp_path / "run")
    gain = {"materials": ["glass", "wood"], "rows": 12, "training_pairs": 3, "interval": [5, 45]}
    gain |= {"before": 50, "after": 75, "gain": 25}
    by_pair = {"minimum_rows": 10, "gains": [gain], "losses": []}
    cases = [next(iter(run.explanations))]
    run.write("analysis.json", {**run.analysis, "material_pairs": by_pair, "cases": cases})

    assert len(report(tmp_path / "run")["pages"]) == 2
    page = Page(run.folder / "report.html")
    assert f"Accuracy at τ = 0{run.result['without_cf']['accuracy']:.2f}%" in page.text
    assert f"Rows dropped from train{run.result['dropped']['train']}" in page.text
    assert "Accuracy by τ" in [img["alt"] for img in page.tags["img"]]
    assert "glass and wood123 50.075.0+25.0 5.0 to 45.0" in page.text
    assert "Answers that debiasing changed" in page.text
    assert "visualaudiovisualdebiased" in page.text
    assert "store is not at hand" in page.text


def test_a_baseline_on_other_questions_gives_no_gain(world, tmp_path):
    pairs.train(pairs.write_pairs(tmp_path / "s"), tmp_path / "run")
    report(tmp_path / "run", baseline=world.runs["hga"], out=tmp_path / "a.html")
    assert "scored on other questions" in Page(tmp_path / "a.html").text
    assert "Gain over it" not in Page(tmp_path / "a.html").text


def test_a_malformed_run_is_one_error(world, tmp_path):
    run = Run.open(shutil.copytree(world.runs["hga"], tmp_path / "run"))
    run.write("result.json", {**run.result, "interval": ['"><script>', None]})
    with pytest.raises(UsageError, match="Cannot draw"):
        report(run.folder)


def test_the_page_of_one_answer(world, tmp_path):
    run = Run.open(world.runs["mcr+hga"])
    question = run.scored().questions[0]._replace(answer=None)
    (id,) = question.media
    rows = {stage: {id: row} for stage, row in video_rows(6).items()}
    rows["text"] = {text.id: text_row(text) for text in question.texts}
    prediction = predict(run, question, rows)
    write_answer(tmp_path / "a.html", run, question, prediction, {id: world.videos / id}, rows)
    page = Page(tmp_path / "a.html")
    page.assert_inert()
    assert f"{CHOICES[np.argmax(prediction['scores'])]} model's choice" in page.text
    assert len(page.boxes("causal") + page.boxes("undecided") + page.boxes("ignored")) == 3
    assert len(page.images("Frame")) == 2


def test_names_in_a_chart_stay_text():
    chart = line_chart({"_cost $\\frac{$": [(1, 2.0)]}, "epoch", 1)
    assert b"_cost $\\frac{$" in payload(chart)


def test_a_higher_tone_is_higher_in_the_spectrogram():
    seconds = np.arange(16000) / 16000
    samples = np.sin(2 * np.pi * np.where(seconds < 0.5, 500, 2000) * seconds)
    brightness = np.asarray(Image.open(io.BytesIO(payload(spectrogram(samples)))).convert("L"))
    heights = 1 - brightness[:, [300, 900]].argmax(0) / len(brightness)
    assert heights == pytest.approx([0.25, 0.5], abs=0.03)  # the root of pitch over 8 kHz


def test_the_commands(world, tmp_path, cli):
    arguments = ("--dataset", "q", "--id", IDS[1], "--out", tmp_path / "a.html", "--json")
    assert json.loads(cli("show", world.store, *arguments).stdout)["shown"] == [IDS[1]]
    assert "no run at" in cli("report", tmp_path, status=2).stderr


def test_in_a_browser(world, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    show(world.store, "q", tmp_path / "a.html", count=1)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1200,1800"),
        *(f"--screenshot={tmp_path / 'a.png'}", "--dump-dom", "--hide-scrollbars"),
    ]
    command = [chromium, *flags, (tmp_path / "a.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=180).stdout)
    page.assert_inert()
    assert page.text.startswith("q · reelcache")
    assert HOSTILE in page.text
    screen = np.asarray(Image.open(tmp_path / "a.png").convert("RGB"), int)
    # Both stills are painted, and the box lies over the second's lower middle.
    first, second = (np.abs(screen - level).max(-1) <= 2 for level in (40, 140))
    assert min(first.sum(), second.sum()) > 30_000
    columns = np.flatnonzero(second.sum(0) > 80)
    box = np.flatnonzero((screen == (0x4B, 0xE0, 0xC2)).all(-1).any(0))
    assert (box[[0, -1]] - columns[0]) / np.ptp(columns) == pytest.approx(BOX[::2], abs=0.02)
