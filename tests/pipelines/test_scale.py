import cProfile
import pstats

import pytest

import reelcache
from benchmarks.support.large_store import extract_many
from reelcache.features.store import part_writer
from tests.features.stores import files_of, part_folders


def count_calls(action):
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


def work_done(folder, videos, texts):
    """Function calls, which unlike seconds do not depend on what else the machine does."""
    source, store, recipe = extract_many(folder, videos, texts)

    def plan():
        result = reelcache.extract_features(source, store, recipe=recipe, name="clips")
        assert result["stages"]["tiny-text"]["cached"] == texts

    def read():
        data = reelcache.open(store).dataset("clips")
        assert len(data["tiny-motion"].batch(data.ids)) == min(videos, texts // 5)
        assert len(data["tiny-text"].batch(data["tiny-text"].ids)) == texts

    def verify():
        assert reelcache.verify(store)["ok"]

    assert all(len(files_of(part)) <= 20 for part in part_folders(store, "tiny-*"))
    plan()
    return {action.__name__: count_calls(action) for action in (plan, read, verify)}


@pytest.mark.parametrize(
    ("videos", "texts", "part_rows"),
    [(400, 2000, 40), pytest.param(270_000, 1_350_000, 5000, marks=pytest.mark.long)],
)
def test_planning_opening_and_verifying_grow_linearly(
    tmp_path, monkeypatch, videos, texts, part_rows
):
    monkeypatch.setattr(part_writer, "PART_ROWS", part_rows)
    small = work_done(tmp_path / "small", videos // 10, texts // 10)
    large = work_done(tmp_path / "large", videos, texts)
    for action, calls in large.items():
        assert small[action] < calls <= 11 * small[action], action
