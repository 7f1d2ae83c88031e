"""An import never joins rows to another source's videos of the same names."""

import shutil

import pytest

import reelcache
from reelcache.features.captions import STAGE
from reelcache.features.common.errors import UsageError
from tests.pipelines.toy import write_recipe


@pytest.fixture
def extract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for month in ("january", "february"):
        (folder := tmp_path / month).mkdir()
        (folder / "0.mp4").write_text(month)
        (folder / "q.csv").write_text("video,question,answer\n0.mp4,Is it cold?,yes\n")
        (folder / "c.csv").write_text(f"video,caption\n0.mp4,{month}\n")

    def extract(month, **options):
        options |= {"recipe": write_recipe(tmp_path), "stages": ["bytes"], "gpus": "none"}
        reelcache.extract_features(f"{month}/q.csv", "store", name="d", **options)

    extract("january")
    return extract


def test_next_months_table_is_another_source_and_a_moved_one_is_not(extract):
    with pytest.raises(UsageError, match="another source"):
        reelcache.import_features("february/q.csv", "february/c.csv", "store", "d")
    shutil.move("january", "moved")
    reelcache.import_features("moved/q.csv", "moved/c.csv", "store", "d")
    data = reelcache.open("store").dataset("d")
    assert data["bytes"].ids == data[STAGE].ids == ["0.mp4"]
    reelcache.import_features("february/q.csv", "february/c.csv", "store", "d", replace=True)
    data = reelcache.open("store").dataset("d")
    assert "bytes" not in data.stages or not data["bytes"].ids


def test_an_export_of_two_sources_with_equal_names_is_not_joined_by_name(extract):
    extract("february", add=True)
    reelcache.export_features("store", "d", "zarr", "out")
    with pytest.raises(UsageError, match="from two sources"):
        reelcache.import_features("february/q.csv", "out", "other", "d")
