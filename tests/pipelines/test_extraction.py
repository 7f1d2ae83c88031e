import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import reelcache
from reelcache.features.common import digests
from reelcache.features.common.errors import UsageError
from tests.features.stores import files_of, flip_bit, part_folders
from tests.pipelines.toy import check_rows, true_features, write_files, write_recipe


class Job:
    def __init__(self, folder):
        self.folder, self.store, self.log = folder, folder / "store", folder / "log"
        self.videos, self.recipe = write_files(folder / "videos", "abc"), write_recipe(folder)

    def extract(self, source=None, **options):
        self.log.write_text("")
        options = {"recipe": self.recipe, "name": "clips", "gpus": "none", **options}
        self.result = reelcache.extract_features(source or self.videos, self.store, **options)
        return {stage: n["computed"] for stage, n in self.result["stages"].items() if n["computed"]}

    @property
    def calls(self):
        return sorted(line.rsplit(" ", 1)[0] for line in self.log.read_text().splitlines())

    @property
    def data(self):
        return reelcache.open(self.store).dataset("clips")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    return Job(tmp_path)


def test_a_rerun_computes_nothing_and_writes_nothing(job):
    assert job.extract() == {"bytes": 3, "negated": 3, "other": 3}
    assert check_rows(job.store) == {"a.mp4", "b.mp4", "c.mp4"}
    before = files_of(job.store)
    assert (job.extract(), job.calls) == ({}, [])
    assert job.result["stages"]["bytes"] == {"computed": 0, "cached": 3, "absent": 0, "failed": 0}
    assert files_of(job.store) == before


def test_a_rerun_reads_no_video_and_imports_no_torch(job):
    job.extract()
    job.extract()  # a file that was only just written is not remembered the first time
    program = (
        "import sys, hashlib, reelcache; del hashlib.file_digest\n"
        "reelcache.extract_features(*sys.argv[1:3], recipe=sys.argv[3], name='clips')\n"
        "assert not {'torch', 'av', 'dask'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, job.videos, job.store, job.recipe], check=True)


def test_moves_batch_sizes_and_other_datasets_recompute_nothing(job, capsys):
    job.extract()
    moved = job.videos.rename(job.folder / "moved")
    (moved / "a.mp4").rename(moved / "renamed.mp4")
    assert job.extract(moved, settings={"batch_size": 2, "other.batch_size": 1}) == {}
    assert job.extract(moved, name="second") == {}
    np.testing.assert_array_equal(job.data["bytes"]["renamed.mp4"], true_features(b"a"))
    (moved / "b.mp4").unlink()
    job.extract(moved)
    assert job.data["bytes"].ids == ["b.mp4", "c.mp4", "renamed.mp4"]
    assert re.findall(r"give --prune \((.*)", capsys.readouterr().err) == ["1): b.mp4."]
    job.extract(moved, prune=True)
    assert job.data.ids == ["c.mp4", "renamed.mp4"]


def test_equal_files_are_computed_once(job):
    shutil.copy(job.videos / "a.mp4", job.videos / "copy.mp4")
    job.extract(stages=["bytes"])
    assert job.calls == ["bytes a.mp4", "bytes b.mp4", "bytes c.mp4"]
    np.testing.assert_array_equal(job.data["bytes"]["copy.mp4"], true_features(b"a"))


def test_a_changed_video_is_recomputed_even_with_its_old_size_and_time(job):
    job.extract()
    status = (job.videos / "b.mp4").stat()
    (job.videos / "b.mp4").write_bytes(b"B")
    os.utime(job.videos / "b.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert job.extract() == {"bytes": 1, "negated": 1, "other": 1}
    np.testing.assert_array_equal(job.data["negated"]["b.mp4"], -true_features(b"B"))


def test_stages_that_were_not_rerun_stop_serving_a_changed_video(job):
    job.extract()
    (job.videos / "b.mp4").write_bytes(b"B")
    job.extract(stages=["other"])
    assert job.data["bytes"].ids == ["a.mp4", "c.mp4"]


def test_a_video_that_broke_is_no_longer_served(job):
    job.extract()
    (job.videos / "b.mp4").write_bytes(b"broken")
    job.extract()
    assert job.data.ids == ["a.mp4", "c.mp4"]
    with pytest.raises(reelcache.Error, match="it is broken"):
        job.data["bytes"]["b.mp4"]


def test_a_changed_setting_needs_replace_and_recomputes_what_depends_on_it(job):
    job.extract()
    with pytest.raises(UsageError, match=r"scale: 1\.0 → 2\.0.*--replace"):
        job.extract(settings={"bytes.scale": 2})
    assert job.calls == []
    assert job.extract(settings={"bytes.scale": 2}, replace=True) == {"bytes": 3, "negated": 3}
    np.testing.assert_array_equal(job.data["negated"]["a.mp4"], -true_features(b"a", 2))
    assert job.extract(replace=True) == {}


def test_replacing_a_stage_unlists_those_made_from_it(job):
    job.extract()
    job.extract(stages=["bytes"], settings={"bytes.scale": 2}, replace=True)
    assert list(job.data.stages) == ["bytes", "other"]


def test_weights_count_by_their_contents(job):
    (job.folder / "one").write_bytes(b"1")
    job.extract(settings={"other.table": job.folder / "one"})
    moved = (job.folder / "one").rename(job.folder / "two")
    assert job.extract(settings={"other.table": moved}) == {}
    moved.write_bytes(b"2")
    assert job.extract(settings={"other.table": moved}, replace=True) == {"other": 3}


def test_a_later_stage_reads_its_input_from_the_store(job):
    job.extract(stages=["bytes"])
    assert job.extract(stages=["negated"]) == {"negated": 3}
    assert job.calls == ["negated a.mp4", "negated b.mp4", "negated c.mp4"]
    np.testing.assert_array_equal(job.data["negated"]["c.mp4"], -true_features(b"c"))


def test_bad_files_are_reported_and_only_they_are_tried_again(job, cli):
    write_files(job.videos, ["broken", "mute", "infinite", "growing"])
    shutil.copy(job.videos / "broken.mp4", job.videos / "broken too.mp4")
    (job.videos / "link.mp4").symlink_to("nowhere")
    command = ["extract", job.videos, "--store", job.store, "--recipe", job.recipe]
    result = json.loads(cli(*command, "--name=clips", "--stages=bytes", "--json", status=1).stdout)
    assert result["stages"] == {"bytes": {"computed": 3, "cached": 0, "absent": 1, "failed": 5}}
    reasons = {failure["id"]: failure["reason"] for failure in result["failures"]}
    assert reasons["broken.mp4"] == reasons["broken too.mp4"] == "it is broken"
    assert "not finite" in reasons["infinite.mp4"]
    assert "changed while" in reasons["growing.mp4"]
    assert "cannot be read" in reasons["link.mp4"]
    assert check_rows(job.store) == {"a.mp4", "b.mp4", "c.mp4"}
    assert reelcache.verify(job.store)["ok"]

    job.extract(stages=["bytes"])
    assert job.calls == ["bytes broken too.mp4", "bytes growing.mp4", "bytes infinite.mp4"]


def test_after_repair_just_the_damaged_row_is_recomputed(job):
    write_files(job.videos, range(60))
    job.extract()
    flip_bit(part_folders(job.store, "other")[0] / "features" / "c.0.0.0", 5)
    lost = {item["id"] for item in reelcache.verify(job.store, repair=True)["items"]}
    assert 0 < len(lost) < 63
    assert job.extract() == {"other": len(lost)}
    assert job.calls == sorted(f"bytes {id}" for id in lost)
    assert reelcache.verify(job.store)["ok"]


def test_questions_are_keyed_by_their_words_and_need_no_videos_once_cached(job):
    questions = job.videos / "questions.csv"
    rows = "video,question,a0,a1,answer,split\na.mp4,why,yes,no,yes,train\nb.mp4,{},yes,no,no,val\n"
    questions.write_text(rows.format("why"))
    assert job.extract(questions)["letters"] == 2
    questions.write_text(rows.format("how"))
    (job.videos / "a.mp4").unlink()
    assert job.extract(questions) == {"letters": 2}
    assert not job.result["failures"]
    texts = [job.data["letters"][text.id].tobytes() for text in job.data.annotations.texts()]
    assert texts == [b"why yes", b"why no", b"how yes", b"how no"]

    job.extract(questions, settings={"other.scale": 5}, replace=True)
    [failure] = job.result["failures"]
    assert (failure["id"], failure["stages"]) == ("a.mp4", ["other"])
    assert "no file a.mp4" in failure["reason"]


@pytest.mark.parametrize("first", [0, 1])
def test_shards_counted_from_zero_or_one_add_up(job, first):
    write_files(job.videos, range(20))
    computed = [job.extract(shard=f"{i}/3")["bytes"] for i in range(first, first + 3)]
    assert sum(computed) == len(check_rows(job.store)) == 23


def test_a_dry_run_stores_nothing_and_says_why(job):
    job.extract(dry_run=True)
    assert not job.store.exists()
    assert job.result["stages"]["bytes"]["bytes"] == 3 * 2 * 40 * 2
    job.extract()
    before = files_of(job.store)
    write_files(job.videos, "d")
    (job.videos / "a.mp4").write_bytes(b"A")
    assert job.extract(dry_run=True, settings={"bytes.scale": 2}) == {
        "bytes": 4,
        "negated": 4,
        "other": 2,
    }
    why = {stage: counts["why"] for stage, counts in job.result["stages"].items()}
    assert why == {
        "bytes": "scale: 1.0 → 2.0 (needs --replace)",
        "negated": "it reads bytes, which changed (needs --replace)",
        "other": "1 new, 1 changed",
    }
    assert files_of(job.store) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": ["byte"]}, "Did you mean 'bytes'"),
        ({"settings": {"bytes.scal": 1}}, "Did you mean 'scale'"),
        ({"settings": {"bytes.scale": "big"}}, "scale='big'"),
        ({"settings": {"batch_size": 0}}, "greater than 0"),
        ({"settings": {"other.table": "nothing.pt"}}, "nothing.pt"),
        ({"recipe": "lihgt"}, "Did you mean 'light'"),
        ({"shard": "4/3"}, "--shard"),
        ({"gpus": "first"}, "--gpus"),
        ({"gpus": "99"}, "GPU 99"),
        ({"name": ""}, "cannot name a dataset"),
    ],
)
def test_a_wrong_call_is_explained_before_any_work(job, options, message):
    with pytest.raises(UsageError, match=message):
        job.extract(**options)
    assert not job.store.exists()


def test_a_cache_that_cannot_be_written_costs_only_time(job, monkeypatch):
    monkeypatch.setenv("REELCACHE_CACHE", str(job.recipe / "not a folder"))
    assert len(digests.remembered_digest(job.recipe)) == 32
    assert job.extract(stages=["bytes"]) == {"bytes": 3}


def test_weights_can_be_fetched_for_a_whole_recipe_or_a_text_stage(job):
    assert len(reelcache.fetch_weights(job.recipe)["stages"]) == 4
    assert list(reelcache.fetch_weights(job.recipe, stages=["letters"])["stages"]) == ["letters"]
