import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import reelcache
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
                "score": pytest.approx(score, abs=1e-5),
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
        cosines = unit(data["appearance"][match["id"]].astype(float))[:, 0] @ query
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
