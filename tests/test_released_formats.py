"""What users stored must open in every later version, so these fixtures are never regenerated.

They hold `light` features of generated videos. Format 1 has two heads, a repaired part, an absent
row, a failure, and a run of each method. Format 2 has an edited and an added source, every task,
segments at a fixed rate, imported captions, and blended runs, one of them on a seeded text model.
"""

import hashlib
import json
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import DatasetWriter, Store
from reelcache.pipelines.sweep.file import read_sweep
from reelcache.train.inference import predict
from reelcache.train.runs.folder import Run
from tests.conftest import ROOT
from tests.features.stores import files_of, fill, served


@pytest.fixture
def released(tmp_path, request):
    fixture = ROOT / "tests" / "fixtures" / f"format-{getattr(request, 'param', 1)}"
    return shutil.copytree(fixture, tmp_path / "released")


def contents_of(data, arrays):
    values = {array: data[array].concatenated(sorted(data[array].ids)) for array in arrays}
    return {
        "ids": data.ids,
        "questions": json.loads(json.dumps([q[:8] for q in data.annotations.questions.values()])),
        "arrays": {array: hashlib.sha256(v.tobytes()).hexdigest() for array, v in values.items()},
    }


@pytest.mark.parametrize("released", [1, 2, 3], indirect=True)
def test_a_released_store_opens_whole(released):
    store = reelcache.open(released / "store")
    expected = json.loads((released / "expected.json").read_text())
    assert store.datasets == list(expected)
    for name, contents in expected.items():
        found = contents_of(store.dataset(name), contents["arrays"])
        assert (found["ids"], found["questions"]) == (contents["ids"], contents["questions"])
        for array, digest in contents["arrays"].items():
            assert found["arrays"][array].startswith(digest), array
    assert reelcache.verify(store.location)["ok"]


@pytest.mark.parametrize("released", [2], indirect=True)
def test_heads_of_format_2_merge_by_their_histories_and_can_be_extended(released):
    store = reelcache.open(released / "store")
    before = store.dataset("choices")
    expected = contents_of(before, before.stages)
    for path in (released / "store" / "datasets" / "choices").glob("*.snapshot"):
        if json.loads(path.read_bytes())["depth"] == 1:
            path.unlink()  # so that the first and the last have no common ancestor
    merged = store.dataset("choices")
    assert (len(merged.snapshots), contents_of(merged, before.stages)) == (2, expected)
    fill(store.location, "a", name="choices", stage="further", add=True)
    found = contents_of(store.dataset("choices"), before.stages)
    assert found == expected | {"ids": [*expected["ids"], "a"]}


def test_a_format_1_store_keeps_its_gaps_and_can_be_extended(released):
    store = reelcache.open(released / "store")
    gaps = store.dataset("My clips")["audio"].gaps(["mute.mp4", "empty.mp4"])
    assert [type(gap) for gap in gaps.values()] == [Absent, Failure]

    fill(store.location, ["0.mp4"], name="My clips")
    assert served(store.location, ["0.mp4"], name="My clips")
    assert reelcache.verify(store.location)["ok"]


def with_another_file(store):
    """The dataset "choices" as 0.1 left it after more.csv, which repeats the questions' rows."""
    [path] = (store / "datasets" / "choices").iterdir()
    line, _, body = path.read_bytes().partition(b"\n")
    header, blocks = json.loads(line), []
    for name, entry in header["tables"].items():
        table = json.loads(zlib.decompress(body[entry["start"] :][: entry["size"]]))
        if name in ("questions", "origins") or name.startswith("keys/text"):
            table |= {f"more-{i}": "more.csv" if name == "origins" else v for i, v in table.items()}
        start, block = sum(map(len, blocks)), zlib.compress(json.dumps(table).encode())
        entry.update(start=start, size=len(block), digest=digest_bytes(block), count=len(table))
        blocks.append(block)
    line = canonical_json(header | {"ancestors": [path.name]})
    path.with_name(digest_bytes(line)).write_bytes(b"".join([line, b"\n", *blocks]))


def test_editing_one_file_of_a_format_1_dataset_keeps_the_others_and_every_row(released, capsys):
    store = released / "store"
    with_another_file(store)
    older, before = shutil.copytree(store, released / "older"), files_of(store)
    annotations = reelcache.open(store).dataset("choices").annotations
    deleted, *own = [q for q in annotations.questions.values() if q.origin == "choices.csv"]
    edited = replace(annotations, questions={q.id: q._replace(split="") for q in own})
    with pytest.raises(UsageError, match=r"choices\.csv, 0\.1.*--source"):
        DatasetWriter(Store.open(store), "choices", edited, source=released / "choices.csv")
    with DatasetWriter(
        Store.open(store),
        "choices",
        edited,
        source=released / "choices.csv",
        source_name="choices.csv",
    ):
        pass
    assert "split by the videos' bytes" in capsys.readouterr().err
    assert before.items() <= files_of(store).items()
    reelcache.copy(older, store, stages=["text"])
    reelcache.copy(store, older, stages=["motion"])
    for location in (store, older):
        data = reelcache.open(location).dataset("choices")
        assert data.annotations.questions.keys() == annotations.questions.keys() - {deleted.id}
        assert set(data["text"].ids) == {text.id for text in data.annotations.texts()}
        assert set(data["appearance"].ids) == set(annotations.media)


def test_add_of_a_format_1_table_that_has_grown_lists_no_question_twice(released):
    store = Store.open(released / "store")
    annotations = store.dataset("choices").annotations
    rows = [q._replace(split="", fold="1") for q in annotations.questions.values()]
    rows.append(rows[0]._replace(id="further", text="and then"))
    grown = replace(annotations, questions={q.id: q for q in rows})
    table = f"{store.dataset('choices').videos}/choices.csv"
    with DatasetWriter(store, "choices", grown, source=table, add=True):
        pass
    assert store.dataset("choices").annotations.questions.keys() == grown.questions.keys()


def test_the_first_release_finds_heads_that_it_refuses_once_its_dataset_is_extended(released):
    """It reads the files named by a digest alone, and stops at heads of two kinds."""
    folder = released / "store" / "datasets" / "=4dy=20clips"
    before = set(folder.iterdir())
    fill(released / "store", "a", name="My clips", stage="further")
    files = [path for path in set(folder.iterdir()) - before if not path.suffix]
    assert len({json.loads(path.read_bytes())["kind"] for path in files} - {"media"}) == 2


def test_gc_takes_nothing_unasked_and_says_that_old_runs_left_no_note(released):
    store = released / "store"
    assert reelcache.gc(store, yes=True)["entries"] == []
    fill(store, "a")
    entries = reelcache.gc(store, datasets=["choices", "clips"])["entries"]
    assert ["0.1" in entry["reason"] for entry in entries[:2]] == [True, False]


@pytest.mark.parametrize(
    ("released", "name"),
    [(1, "mcr"), (1, "cfpacr"), (2, "mcr"), (2, "cfpacr"), (2, "probe"), (2, "lm")],
    indirect=["released"],
)
def test_a_released_run_gives_its_old_scores_and_a_report(released, name):
    moved, store = {"lm": released / "text-model"} if name == "lm" else {}, released / "store"
    run = Run.open(released / "runs" / name).with_text_model(moved.get("lm"))
    result = reelcache.evaluate(run.folder, store=store, settings=moved)
    assert result["accuracy"] == run.result["accuracy"]
    data, scored = run.open_dataset(store), run.scored()
    rows = {
        stage: {id: data.rows(stage).read(key) for id, key in data.keys(stage).items()}
        for stage in run.scoring_stages
    }
    for question, scores in zip(scored.questions, scored.scores, strict=True):
        found = predict(run, question, rows)["scores"]
        np.testing.assert_allclose(found, scores[: len(found)], atol=1e-4)
    assert reelcache.report(run.folder, store=store)["pages"]


@pytest.mark.parametrize("released", [2], indirect=True)
def test_further_seeds_of_a_released_sweep_are_of_the_same_model(released):
    """Blends were the default then. A row's mean must not mix them with plain networks."""
    row = {"name": "old", "model": "cfpacr+late-fusion", "settings": {"epochs": 2, "width": 8}}
    (released / "plan.yaml").write_text(json.dumps({"dataset": "pairs", "rows": [row]}))
    folder = released / "out/runs" / read_sweep(released / "plan.yaml").rows[0].folder
    shutil.copytree(released / "runs/cfpacr", folder / "seed-0")
    reelcache.sweep(
        released / "plan.yaml", released / "store", released / "out", seeds=2, report=False
    )
    old, new = Run.open_all(folder)
    assert new.names == old.names and "blended" in new.names["model"]
    assert old.result["verdict"].startswith("cfpacr+late-fusion (form=apart) blended with a probe ")
