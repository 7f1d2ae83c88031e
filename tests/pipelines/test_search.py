import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import reelcache
from reelcache.features.captions import Caption, captions_to_row
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Absent
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines import text_embedding
from reelcache.pipelines.cli.commands import app
from reelcache.pipelines.search import search
from tests.extract import models
from tests.extract.seeded import pictures, write_media
from tests.features.stores import media

WIDTH = 24


def write(store, **stages):
    ids = dict.fromkeys(id for rows in stages.values() for id in rows)
    with DatasetWriter(Store.create(store), "d", media(ids)) as writer:
        for stage, rows in stages.items():
            writer.add_stage(stage, {"stage": stage})
            for id, row in rows.items():
                writer.add(stage, id, row)
    return store


def unit(values):
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def videos(count, dtype="f2", longest=30):
    """Rows whose length follows the video: two frames a second, from a segment's own start."""
    random, rows = np.random.default_rng(0), {}
    for number in range(count):
        seconds = random.integers(1, longest)
        rows[f"{number}.mp4"] = {
            "features": random.normal(size=(seconds, 2, WIDTH)).astype(dtype),
            "times": number * 100 + np.arange(seconds * 2.0).reshape(seconds, 2) / 2,
        }
    return rows


def plainly(rows, query, whole):
    found = []
    for id, row in rows.items():
        moments = row["features"].reshape(-1, WIDTH).astype(float)
        cosines = unit(moments) @ query
        score = max(cosines.max(), unit(moments.mean(0)) @ query if whole else -1)
        found.append(
            {
                "id": id,
                "score": pytest.approx(score, abs=2e-4),
                "time": row["times"].flat[cosines.argmax()],
            }
        )
    return sorted(found, key=lambda match: -match["score"].expected)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("longest", [30, 100_000])  # more than is read, or compared, at once
def test_an_example_ranks_as_plain_cosines_do(tmp_path, dtype, longest):
    rows = videos(12, dtype, longest)
    result = search(write(tmp_path, appearance=rows), "d", like="3.mp4", top=99)
    query = unit(rows.pop("3.mp4")["features"].astype(float).mean((0, 1)))
    assert result["matches"] == plainly(rows, query, whole=True)


def test_a_copy_and_a_moment_in_a_long_video_both_come_first(tmp_path):
    rows = videos(20)
    still = rows["0.mp4"]["features"][:1, :1].repeat(2, 1)
    rows["still"] = {"features": still, "times": np.zeros((1, 2))}
    rows["7.mp4"]["features"][3, 1] = still[0, 0] * 2
    rows["copy"], rows["0.mp4"] = rows["5.mp4"], Absent("it has no picture")
    store = write(tmp_path, appearance=rows)
    assert search(store, "d", like="still", top=1)["matches"] == [
        {"id": "7.mp4", "score": pytest.approx(1), "time": 703.5}
    ]
    [best] = search(store, "d", like="5.mp4", top=1)["matches"]
    assert (best["id"], best["score"]) == ("copy", pytest.approx(1))


def test_a_text_is_compared_with_each_moment(tmp_path, monkeypatch):
    rows, query = videos(12), unit(np.random.default_rng(1).normal(size=WIDTH)).astype("f4")
    store = write(tmp_path, motion=videos(3), tower=rows)
    with pytest.raises(UsageError, match="--recipe modern"):
        search(store, "d", text="a dog")
    monkeypatch.setattr(
        "reelcache.pipelines.search.has_text_tower", lambda r: r.identity["stage"] == "tower"
    )
    monkeypatch.setattr(text_embedding, "embed_texts", lambda *_: query[None])
    assert search(store, "d", text="a dog", top=5)["matches"] == plainly(rows, query, False)[:5]


def planted(seconds, scenes, seed=0):
    """One frame a second of noise, to which each (start, end, strength) adds the first axis."""
    features = unit(np.random.default_rng(seed).normal(size=(seconds, 1, 400)))
    for start, end, strength in scenes:
        features[start:end, 0, 0] += strength
    return {"features": features.astype("f2"), "times": np.arange(seconds)[:, None] + 0.5}


def test_each_planted_scene_is_one_moment(tmp_path):
    flickering_with_a_slope = [(20, 30, 3), (31, 40, 3), (40, 50, 0.4)]
    rows = {
        "a": planted(300, [*flickering_with_a_slope, (200, 204, 1)]),
        "b": planted(60, [(0, 8, 1.6), (55, 60, 0.8)], seed=1),
        "query": planted(1, [(0, 1, 100)]),
    }
    store = write(tmp_path, appearance=rows)
    matches = search(store, "d", like="query", moments=True, top=999)["matches"]
    scenes = [("a", 20, 40), ("b", 0, 8), ("a", 200, 204), ("b", 55, 60)]
    assert [(m["id"], m["start"], m["end"]) for m in matches[:4]] == scenes
    assert [m["score"] for m in matches] == sorted((m["score"] for m in matches), reverse=True)
    assert all(match["score"] < 0.2 for match in matches[4:])
    others = search(store, "d", like="a#t=22,28", moments=True, top=4)["matches"]
    assert search(store, "d", like="a#t=0:22,0:00:28.0", moments=True, top=4)["matches"] == others
    assert [(m["id"], m["start"], m["end"]) for m in others] == [("query", 0, 1), *scenes[1:]]


def test_words_are_found_whole_in_any_case_and_across_lines(tmp_path):
    lines = ["The Red", "ball, rolls.", "A ball that is RED", "Hundred balls", "Straße 红球在滚"]
    spoken = captions_to_row(Caption(text, at, at + 1) for at, text in enumerate(lines))
    store = write(
        tmp_path, transcript={"a": spoken}, captions={"b": captions_to_row([Caption("red ball")])}
    )

    def found(said):
        matches = search(store, "d", said=said, moments=True)["matches"]
        return {(m["id"], m["score"], m["start"], m["end"]) for m in matches}

    assert found("red BALL!") == {("a", 1, 0, 2), ("b", 1, 0, None), ("a", 0.5, 2, 3)}
    assert found("STRASSE") == found("红球") == {("a", 1, 4, 5)}
    assert found("roll") == set()
    assert search(store, "d", said="ball", stage="transcript")["matches"] == [
        {"id": "a", "score": 1, "time": 1, "text": "ball, rolls."}
    ]


def test_a_stretch_of_a_new_file_is_found_and_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dark, light = np.zeros((20, 32, 32, 3), "u1"), np.full((20, 32, 32, 3), (250, 40, 0), "u1")
    Path("videos").mkdir()
    write_media(Path("videos/<i>.mkv"), np.concatenate([dark, dark, light, dark]))
    write_media(Path("new.mkv"), np.concatenate([dark, light]))
    settings = {"appearance.model": str(models.siglip()), "fps": 2}
    reelcache.extract_features("videos", "s", stages=["appearance"], settings=settings, gpus="none")
    command = ["search", "s", "--dataset", "videos", "--like", "new.mkv#t=2,4", "--top", "1"]
    printed = CliRunner().invoke(app, [*command, "--moments", "--out", "hits.html"]).stdout
    assert printed.splitlines()[2].split() == ["<i>.mkv", "1.000", "0:00:04.0", "0:00:06.0"]
    page = Path("hits.html").read_text()
    assert page.count("<img") == 4 and 'href="./videos/%3Ci%3E.mkv#t=4.0"' in page
    assert "<i>.mkv" not in page
    search("s", "videos", like=Path("new.mkv"), out="hits.html")
    assert Path("hits.html").read_text().count("<img") == 1


def test_each_layout_of_rows_gives_its_time(tmp_path):
    a, b, c = np.eye(3, 4, dtype="f2")
    spans = np.array([[0.0, 2], [2, 6]])
    layouts = {
        "motion": ({"features": np.stack([b, a]), "times": spans}, 4),
        "audio": ({"features": c, "windows": np.stack([b, a]), "times": spans}, 4),
        "objects": ({"features": np.array([[b, b], [b, a], [c, c]]), "times": spans[1]}, 6),
        "image": ({"features": a, "times": np.array([1.5])}, 1.5),
        "imported": ({"features": np.stack([b, a])}, None),
    }
    stages = {}
    for stage, (row, _) in layouts.items():
        example = {n: v if n == "times" else np.broadcast_to(a, v.shape) for n, v in row.items()}
        stages[stage] = {"example": example, "other": row}
    store = write(tmp_path, **stages)
    for stage, (_, time) in layouts.items():
        matches = search(store, "d", like="example", stage=stage)["matches"]
        assert matches == [{"id": "other", "score": 1, "time": time}], stage


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --text"),
        ({"text": "a", "like": "0.mp4"}, "either --text"),
        ({"text": " "}, "some words"),
        ({"like": "0.mp5"}, "Did you mean '0.mp4'"),
        ({"like": "0.mp5", "stage": "appearance"}, "Did you mean '0.mp4'"),
        ({"like": "0.mp4", "top": 0}, "1 or more"),
        ({"like": "0.mp4", "stage": "apearance"}, "Did you mean 'appearance'"),
        ({"like": "0.mp4", "stage": "tags"}, "no feature vectors"),
        ({"like": "mute"}, "it has no picture"),
        ({"like": "0.mp4#t=9,2"}, "does not end after"),
        ({"like": "0.mp4#t=900,901"}, "No moment"),
        ({"like": __file__}, "were imported"),
        ({"like": "0.mp4", "out": "0.mp4"}, "must end in .html"),
        ({"said": "dog"}, "no transcript or captions"),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, options, message):
    rows = videos(2) | {"mute": Absent("it has no picture")}
    store = write(tmp_path, appearance=rows, tags={"0.mp4": {"features": np.ones(3, "u1")}})
    with pytest.raises(UsageError, match=message):
        search(store, "d", **options)


def test_the_command_prints_a_table_or_json(tmp_path):
    store = write(tmp_path, appearance=videos(40))
    command = ["search", str(store), "--dataset", "d", "--like", "0.mp4", "--top", "39"]
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert result == reelcache.search(store, "d", like="0.mp4", top=39)
    assert "1:05:" in CliRunner().invoke(app, command).stdout


def test_words_that_are_not_found_and_items_without_words_are_mentioned(tmp_path):
    rows = {"a": captions_to_row([Caption("two dogs")]), "b": Absent("it has no subtitles")}
    store = write(tmp_path, transcript=rows)
    said = CliRunner().invoke(app, ["search", str(store), "--dataset", "d", "--said", "dog"]).output
    assert 'No line has "dog"' in said and "lack of transcript: 1 of 2 items" in said


@pytest.mark.parametrize(
    ("id", "stage", "advice"),
    [
        ("a.mp4", "appearance", "modern --stages appearance under another --name"),
        ("a.mp4", "motion", "modern --stages appearance under the same --name"),
        ("a.ogg", "audio", "pacs --stages clap under the same --name"),
    ],
)
def test_a_text_without_a_model_for_it_names_the_stage_to_add(tmp_path, id, stage, advice):
    store = write(tmp_path, **{stage: {id: videos(1)["0.mp4"]}})
    with pytest.raises(UsageError, match=advice):
        search(store, "d", text="a dog")


def test_segments_at_a_fixed_rate_are_searched_on_their_files_clock(tmp_path):
    write_media(tmp_path / "a.mp4", pictures(0))
    (tmp_path / "d.csv").write_text("video,start,end\na.mp4,0,0.5\na.mp4,0.5,1\n")
    settings = {"appearance.model": str(models.siglip()), "fps": 4}
    options = {"stages": ["appearance"], "settings": settings, "gpus": "none"}
    assert not reelcache.extract_features(tmp_path / "d.csv", tmp_path / "s", **options)["failures"]
    data = reelcache.open(tmp_path / "s").dataset("d")

    [query] = text_embedding.embed_texts(data.stages["appearance"], ["the dog"])
    matches = search(tmp_path / "s", "d", text="the dog")["matches"]
    assert len(matches) == 2
    for match in matches:
        cosines = unit(data["appearance"][match["id"]].astype(float))[:, 0] @ unit(query)
        item = data.annotations.media[match["id"]]
        assert match["score"] == pytest.approx(cosines.max(), abs=1e-4)
        assert item.start <= match["time"] <= item.end


@pytest.mark.parametrize("setting", ["model", "weights"])
def test_a_text_is_searched_for_after_the_models_folder_has_moved(tmp_path, setting, monkeypatch):
    write_media(tmp_path / "a.mp4", pictures(0))
    (tmp_path / "d.csv").write_text("video\na.mp4\n")
    folder, store = shutil.copytree(models.siglip(), tmp_path / "model"), tmp_path / "s"
    settings = {"appearance.model": "google/siglip", f"appearance.{setting}": str(folder)}
    options = {"stages": ["appearance"], "settings": settings, "gpus": "none"}
    reelcache.extract_features(tmp_path / "d.csv", store, **options)
    before = search(store, "d", text="the dog")
    moved = folder.rename(tmp_path / "moved")
    assert search(store, "d", text="the dog") == before  # its vector is remembered
    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "another cache"))
    for given, message in [
        ({}, str(folder)),
        ({"appearance.weights": models.clip()}, "not those that the rows were extracted with"),
        ({"clips": 2}, "only setting of this search is appearance.weights"),
    ]:
        with pytest.raises(UsageError, match=message):
            search(store, "d", text="the dog", settings=given)
    command = ["search", str(store), "--dataset", "d", "--text", "the dog", "--json"]
    found = CliRunner().invoke(app, [*command, "--set", f"appearance.weights={moved}"])
    assert json.loads(found.stdout) == before
