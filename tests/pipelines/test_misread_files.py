"""Rows of files that reelcache 0.1 misread are never trained on unawares."""

import shutil
import zlib

import pytest
from PIL import Image

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.features.common.hashing import canonical_json, digest_bytes
from reelcache.features.store import Store
from tests.pipelines.test_dataset_changes import Desk

CLEAR, OTHERS = "clear.png", [f"{number}.png" for number in range(7)]


def forget_release(desk):
    """Move the rows into a part that does not name reelcache's version, as 0.1 and 0.2 wrote."""
    rows, record = desk.data.rows("bytes"), desk.data.stages["bytes"]
    writer = Store.open(desk.store).part_writer("bytes", record.fingerprint, lambda: {"written": 0})
    for key in rows.numbers:
        writer.add(key, rows.read(key))
    writer.flush()
    for part in rows.parts:
        shutil.rmtree(desk.store / part.folder)


def extract_as_released(desk, names):
    """The dataset as 0.1 wrote it: one file of tables, and keys without a picture's revision."""
    (desk.folder / "a").mkdir()
    desk.source = desk.folder / "a" / "q.csv"
    rows = (f"{name},{n % 2},{'val' if n > 5 else 'train'}\n" for n, name in enumerate(names))
    desk.source.write_text("video,label,split\n" + "".join(rows))
    for shade, name in enumerate(names):
        picture = Image.effect_noise((32, 32), 50 + shade).convert("RGBA")
        picture.putalpha(255 if name in OTHERS else 0)
        picture.save(desk.folder / "a" / name, "PNG")
    desk.extract(desk.source, stages=["bytes"])
    data, folder = desk.data, desk.store / "datasets" / "d"
    record, [source] = data.stages["bytes"], data.catalog.version.sources
    forget_release(desk)
    tables = {
        "media": {id: [None, []] for id in data.ids},
        "questions": {id: list(q[1:7]) for id, q in data.annotations.questions.items()},
        f"keys/bytes/{record.fingerprint}": data.keys("bytes"),
        **{name: source.table(name) for name in ("paths", "digests", "origins")},
    }
    entries, body = {}, b""
    for name, table in tables.items():
        block = zlib.compress(canonical_json(table))
        entries[name] = {"start": len(body), "size": len(block), "digest": digest_bytes(block)}
        body += block
    stage = {"name": "bytes", "record": record.to_json() | {"sources": []}}
    about = {"kind": source.kind, "videos": source.videos, "stages": [stage]}
    line = canonical_json({**about, "ancestors": [], "tables": entries})
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / digest_bytes(line)).write_bytes(line + b"\n" + body)


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    extract_as_released(desk, [CLEAR, *OTHERS])
    return desk


def warnings(store):
    return reelcache.open(store).dataset("d").check_rows(["bytes"])


def computed(desk):
    return desk.extract(desk.source, stages=["bytes"])["stages"]["bytes"]["computed"]


def test_a_file_that_is_absent_at_the_next_extract_stays_in_doubt(desk, tmp_path):
    with pytest.raises(UsageError, match=r"wrongly: clear\.png\. Run"):
        warnings(desk.store)
    older = shutil.copytree(desk.store, tmp_path / "older")
    away = (tmp_path / "a" / CLEAR).rename(tmp_path / CLEAR)
    assert computed(desk) == computed(desk) == 0
    reelcache.copy(desk.store, tmp_path / "part", splits=["train"])
    reelcache.copy(desk.store, older, stages=["bytes"])
    for name in OTHERS:  # they have been seen, and so are no longer needed
        (tmp_path / "a" / name).unlink()
    for store in (desk.store, tmp_path / "part", older):
        [warning] = warnings(store)
        assert "not here to tell: clear.png." in warning

    away.rename(tmp_path / "a" / CLEAR)
    with pytest.raises(UsageError, match=r"wrongly: clear\.png\. Run"):
        warnings(desk.store)
    assert computed(desk) == 1
    (tmp_path / "a" / CLEAR).unlink()
    reelcache.copy(desk.store, older, stages=["bytes"])
    assert warnings(desk.store) == warnings(older) == []


def test_another_dataset_is_not_served_their_rows(desk):
    result = desk.extract(desk.source, name="other", stages=["bytes"])
    assert result["stages"]["bytes"]["computed"] == 1


def test_the_rows_that_the_second_release_mended_stay_cached(desk):
    computed(desk)
    forget_release(desk)
    for name in ("d", "other"):
        assert (
            desk.extract(desk.source, name=name, stages=["bytes"])["stages"]["bytes"]["cached"] == 8
        )
        assert reelcache.open(desk.store).dataset(name).keys("bytes") == desk.data.keys("bytes")


def test_a_new_store_opens_no_file_to_tell(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "open", None)
    desk.extract(desk.source, tmp_path / "new", stages=["bytes"])
    assert warnings(tmp_path / "new") == []


def test_a_copy_brings_the_right_row_to_a_store_that_has_the_wrong_one(desk, tmp_path):
    desk.extract(desk.source, tmp_path / "new", name="new", stages=["bytes"])
    assert reelcache.copy(tmp_path / "new", desk.store)["rows"] == 8
    assert warnings(desk.store) == []


def test_they_are_not_exported(desk, tmp_path):
    with pytest.raises(UsageError, match=r"wrongly: clear\.png"):
        reelcache.export_features(desk.store, "d", "npy", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    computed(desk)
    assert reelcache.export_features(desk.store, "d", "npy", tmp_path / "out")["notes"] == []


def test_another_file_under_the_name_vouches_for_nothing(desk, tmp_path):
    shutil.copy(tmp_path / "a" / OTHERS[0], tmp_path / "a" / CLEAR)
    assert "not here to tell: clear.png." in warnings(desk.store)[0]


def test_an_absent_file_of_a_kind_that_was_always_misread_is_refused(tmp_path):
    desk = Desk(tmp_path)
    extract_as_released(desk, ["phone.HEIC", *OTHERS])
    (tmp_path / "a" / "phone.HEIC").unlink()
    assert computed(desk) == 0
    with pytest.raises(UsageError, match=r"phone\.HEIC.*remove its row"):
        warnings(desk.store)
    desk.source.write_text(desk.source.read_text().replace("phone.HEIC,0,train\n", ""))
    assert (computed(desk), warnings(desk.store)) == (0, [])


def test_what_cannot_be_checked_is_in_the_result_and_the_report(desk, tmp_path, monkeypatch):
    def train(out):
        return reelcache.train_model("probe", desk.store, "d", tmp_path / out)

    away = (tmp_path / "a" / CLEAR).rename(tmp_path / CLEAR)
    computed(desk)
    # As for a model of an unknown name, whose files are not on this machine.
    monkeypatch.setattr("reelcache.features.store.legacy.models._may_be_wrong", lambda record: True)
    monkeypatch.setattr("reelcache.features.store.legacy.models._model_files", lambda record: None)
    result, report = train("run"), (tmp_path / "run" / "report.html").read_text()
    for text in (result["warnings"], reelcache.evaluate(tmp_path / "run")["warnings"], report):
        assert "here to tell: clear.png" in str(text) and "s files are not here" in str(text)

    away.rename(tmp_path / "a" / CLEAR)
    with pytest.raises(UsageError, match="wrongly"):
        train("refused")
    assert "wrongly: clear.png" in str(reelcache.evaluate(tmp_path / "run")["warnings"])
