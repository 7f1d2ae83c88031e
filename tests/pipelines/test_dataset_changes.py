"""Which source a dataset holds after `extract`, and with which recipe."""

import os
import shutil
import subprocess
import sys

import pytest

import reelcache
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError
from reelcache.features.store.history import History
from reelcache.features.store.tables import Tables
from reelcache.pipelines.extraction import command
from tests.features.stores import files_of
from tests.pipelines import toy
from tests.pipelines.toy import true_features, write_files, write_recipe


class Desk:
    def __init__(self, folder):
        self.folder, self.store, self.recipe = folder, folder / "store", write_recipe(folder)

    def table(self, path, word="why", videos=None, count=4, answer=0):
        """Questions on 0.mp4, 1.mp4, ..., whose bytes start with `videos`."""
        path = self.folder / path
        path.parent.mkdir(exist_ok=True)
        rows = [f"{n},{n}.mp4,{word} {n},yes,no,{answer}\n" for n in range(count)]
        path.write_text("qid,video,question,a0,a1,answer\n" + "".join(rows))
        for number in range(count) if videos else ():
            (path.parent / f"{number}.mp4").write_text(f"{videos} {number}")
        return path

    def extract(self, source, store=None, **options):
        options = {"recipe": self.recipe, "name": "d", "gpus": "none", **options}
        return reelcache.extract_features(source, store or self.store, **options)

    @property
    def data(self):
        return reelcache.open(self.store).dataset("d")

    @property
    def words(self):
        return sorted(question.text for question in self.data.annotations.questions.values())

    def meanwhile(self, monkeypatch, action):
        """Makes `action` happen once, after the next extraction has computed its rows."""
        execute = command.execute

        def slowly(*arguments):
            execute(*arguments)
            monkeypatch.setattr(command, "execute", execute)
            action()

        monkeypatch.setattr(command, "execute", slowly)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Desk(tmp_path)


def numbered(word, count=4):
    return [f"{word} {number}" for number in range(count)]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("b/q.csv", {"word": "how", "videos": "other"}),
        ("b/q.csv", {"videos": "other"}),  # the very same table, beside other videos
        ("b/q.csv", {"word": "how"}),  # its videos are not found
        ("b/q.csv", {"word": "how", "videos": "first"}),  # a colleague's, on copies of the videos
        ("a/q_v2.csv", {"count": 3}),
        ("a/second_opinion.csv", {"answer": "no"}),
    ],
)
def test_another_source_is_refused_and_nothing_changes(desk, path, options):
    desk.extract(desk.table("a/q.csv", videos="first"))
    before = files_of(desk.store)
    with pytest.raises(UsageError, match=r"a/q\.csv.*--add.*--replace"):
        desk.extract(desk.table(path, **options))
    assert files_of(desk.store) == before


def test_added_sources_keep_their_own_videos_and_are_edited_apart(desk):
    first, second = desk.table("a/q.csv", "a", "a"), desk.table("b/q.csv", "b", "b")
    desk.extract(first)
    desk.extract(second, add=True)
    desk.extract(desk.table("a/q.csv", "a", count=2), prune=True)
    data = desk.data
    assert desk.words == numbered("a", 2) + numbered("b")
    for question in data.annotations.questions.values():
        assert (data["bytes"][question.media[0]] == true_features(question.text.encode())).all()
        assert data["letters"][question.texts[0].id].tobytes().decode() == f"{question.text} yes"
        assert data.folder_of(question.media[0]) == str(desk.folder / question.text[0])
    desk.extract(second, replace=True, prune=True)
    assert desk.words == numbered("b")


def served(desk):
    """For each question, the bytes whose row it gets."""
    data = desk.data
    contents = {true_features(t.encode()).tobytes(): t for t in numbered("jan") + numbered("feb")}
    rows = {id: contents[data["bytes"][id].tobytes()] for id in data["bytes"].ids}
    return {q.text: rows.get(q.media[0]) for q in data.annotations.questions.values()}


def test_a_path_that_was_added_twice_stands_for_two_sources(desk):
    desk.extract(desk.table("a/q.csv", "jan", "jan"))
    table = desk.table("a/q.csv", "feb", "feb")
    (table.parent / "0.mp4").unlink()
    for options in ({"add": True}, {"add": True}, {}):
        desk.extract(table, **options)
    assert served(desk) == {t: t for t in numbered("jan") + numbered("feb")} | {"feb 0": None}
    desk.extract(desk.table("a/q.csv", "feb", "feb", count=2), add=True)
    assert desk.words == numbered("feb") + numbered("jan")
    for options in ({}, {"replace": True}, {"source_name": str(table)}):
        with pytest.raises(UsageError, match=r"q\.csv#1, .*q\.csv#2.*--source"):
            desk.extract(table, **options)
    desk.extract(table, source_name=f"{table}#2")
    assert served(desk) == {text: text for text in numbered("jan") + numbered("feb", 2)}


def test_add_changes_no_question_of_a_named_source_and_adds_none_twice(desk):
    desk.extract(desk.table("a/q.csv", "jan", "jan", count=2), source_name="first")
    with pytest.raises(UsageError, match="--add changes no question"):
        desk.extract(desk.table("a/q.csv", "jan", answer="no"), source_name="first", add=True)
    desk.extract(desk.table("a/q.csv", "jan", "jan"), source_name="first", add=True)
    desk.extract(desk.table("b/q.csv", "feb", "feb"), add=True)
    rows = [
        f"{f}/{n}.mp4,{m} {n},yes,no,0" for f, m in (["a", "jan"], ["b", "feb"]) for n in range(4)
    ]
    (desk.folder / "all.csv").write_text("\n".join(["video,question,a0,a1,answer", *rows]))
    desk.extract(desk.folder / "all.csv", add=True)
    assert desk.words == numbered("feb") + numbered("jan")
    names = reelcache.ls(desk.store)["datasets"]["d"]["sources"]
    assert names == ["first", str(desk.folder / "b/q.csv")]


def test_without_a_source_every_recorded_one_gets_the_new_stage_from_its_own_bytes(desk):
    desk.extract(desk.table("a/q.csv", "jan", "jan"), stages=["letters"])
    desk.extract(desk.table("b/q.csv", "old", "feb"), stages=["letters"], add=True)
    (desk.folder / "a/q.csv").unlink()
    (desk.folder / "a/0.mp4").write_text("feb 3")
    before = desk.data.annotations
    result = reelcache.extract_features(store=desk.store, stages=["bytes"], gpus="none")
    assert [failure["id"] for failure in result["failures"]] == ["0.mp4"]
    expected = dict(
        zip(numbered("jan") + numbered("old"), numbered("jan") + numbered("feb"), strict=True)
    )
    assert (served(desk), desk.data.annotations) == (expected | {"jan 0": None}, before)
    shutil.rmtree(desk.store / "bytes")
    assert len(reelcache.verify(desk.store)["items"]) == 7


def test_a_name_that_two_folders_lacked_gets_each_folders_own_file_later(desk):
    for month in ("jan", "feb"):
        table = desk.table(f"{month}/q.csv", month, month)
        (table.parent / "0.mp4").rename(desk.folder / month.upper())
        desk.extract(table, add=True)
    for month in ("jan", "feb"):
        (desk.folder / month.upper()).rename(desk.folder / month / "0.mp4")
    desk.extract(None)
    assert served(desk) == {text: text for text in numbered("jan") + numbered("feb")}


@pytest.mark.parametrize("path", ["a/q.csv", "b/q.csv"])
def test_equal_captions_or_none_do_not_make_two_videos_one(desk, path):
    captions = desk.folder / "captions.csv"
    captions.write_text("video,caption\n0.mp4,a cup falls\n")
    desk.extract(table := desk.table("a/q.csv", "jan", "jan"))
    reelcache.import_features(table, captions, desk.store, "d")
    for video in table.parent.glob("*.mp4"):
        video.unlink()
    reelcache.import_features(desk.table(path, "feb"), captions, desk.store, "d", add=True)
    assert served(desk) == {text: text for text in numbered("jan")} | dict.fromkeys(numbered("feb"))


def test_add_gives_no_video_to_another_source_that_lacks_one_of_that_name(desk):
    first = desk.table("a/q.csv", "why", "jan")
    (first.parent / "0.mp4").unlink()
    desk.extract(first)
    desk.extract(desk.table("b/q.csv", "why", "feb", count=1), add=True)
    data = desk.data
    assert ["0.mp4" in data["bytes"], len(data["bytes"].ids)] == [False, 4]
    assert desk.words == ["why 0", *numbered("why")]


def test_a_question_on_other_boxes_of_the_same_videos_is_another_question(desk):
    write_files(desk.folder, "ab")
    for name, box in (("left", "0,0,0.5,1"), ("right", "0.5,0,1,1")):
        row = f'a.mp4,b.mp4,"{box}","{box}",which is heavier,0'
        (desk.folder / f"{name}.csv").write_text(f"video,video2,box,box2,question,answer\n{row}\n")
    desk.extract(desk.folder / "left.csv")
    with pytest.raises(UsageError, match="holds another source"):
        desk.extract(desk.folder / "right.csv")
    desk.extract(desk.folder / "right.csv", add=True)
    found = desk.data.annotations
    assert [found.media[q.media[0]].box[0] for q in found.questions.values()] == [0, 0.5]


def test_other_columns_last_through_merges_and_copies_of_a_split(desk):
    table, theirs = desk.table("a/q.csv", videos="jan"), desk.folder / "theirs"
    header = "qid,video,question,a0,a1,answer,split,camera\n"
    table.write_text(header + "0,0.mp4,why,y,n,0,train,old\n1,1.mp4,how,y,n,0,val,hidden\n")
    desk.extract(table, stages=["bytes"])
    shutil.copytree(desk.store, theirs)
    desk.extract(table, stages=["other"])
    table.write_text(table.read_text().replace("old", "new"))
    desk.extract(table, theirs, stages=["bytes"])
    reelcache.copy(theirs, desk.store)
    assert desk.data.columns == {"0": {"camera": "new"}, "1": {"camera": "hidden"}}
    reelcache.copy(desk.store, desk.folder / "some", splits=["train"])
    [source] = reelcache.open(desk.folder / "some").dataset("d").catalog.version.sources
    assert source.others == {"0": {"camera": "new"}}


def test_set_adds_to_the_recorded_settings_and_can_add_a_stage(desk):
    table = desk.table("a/q.csv", videos="a")
    desk.extract(table, stages=["letters"], settings={"scale": 2})
    desk.extract(table, stages=["bytes"], settings={"bytes.seconds": 0})
    second = {"second.extractor": f"{toy.__file__}:Bytes", "second.seconds": 0.001}
    result = desk.extract(None, recipe=None, settings=second)
    assert result["stages"].keys() == {"letters", "bytes", "second"}
    for stage in ("bytes", "second"):
        assert (desk.data[stage]["1.mp4"] == true_features(b"a 1", 2)).all()
    with pytest.raises(UsageError, match=r"third\.extractor="):
        desk.extract(None, recipe=None, settings={"third.model": "x"})
    with pytest.raises(UsageError, match=r"scale: 2\.0 → 3\.0.*--replace"):
        desk.extract(None, recipe=None, settings={"scale": 3})


def test_a_partial_copy_neither_drops_nor_reverts_what_it_left_out(desk):
    table, part = desk.table("a/q.csv", videos="a"), desk.folder / "part"
    desk.extract(table)
    reelcache.copy(desk.store, part, stages=["other"])
    desk.extract(table, settings={"other.scale": 5}, replace=True)
    with pytest.raises(UsageError, match=r"destination's other.*--stages"):
        reelcache.copy(desk.store, part, stages=["letters"])
    desk.extract(desk.table("a/q.csv", "how"), part, stages=["other"])
    reelcache.copy(part, desk.store)
    assert (desk.words, len(desk.data.stages)) == (numbered("how"), 4)
    assert (desk.data["other"]["0.mp4"] == true_features(b"a 0", 5)).all()


def test_a_copy_of_one_split_serves_each_source_its_own_videos(desk):
    for month, splits in (("jan", ["train", "val"]), ("feb", ["val", "train"])):
        table = desk.table(f"{month}/q.csv", videos=month)
        rows = [f"{n}.mp4,{month} {n},yes,no,0,{split}" for n, split in enumerate(splits)]
        table.write_text("\n".join(["video,question,a0,a1,answer,split", *rows]))
        desk.extract(table, desk.folder / "whole", stages=["bytes"], add=True)
    reelcache.copy(desk.folder / "whole", desk.store, splits=["train"])
    assert served(desk) == {"jan 0": "jan 0", "feb 1": "feb 1"}
    reelcache.copy(desk.store, desk.folder / "whole")
    reelcache.copy(desk.folder / "whole", desk.store)
    assert served(desk) == {text: text for text in numbered("jan", 2) + numbered("feb", 2)}


def test_two_copies_that_each_replaced_the_source_conflict(desk):
    desk.extract(desk.table("a/q.csv", videos="a"), stages=["letters"])
    fork = shutil.copytree(desk.store, desk.folder / "fork")
    desk.extract(desk.table("b/q.csv", "b"), stages=["letters"], replace=True)
    desk.extract(desk.table("c/q.csv", "c"), fork, stages=["letters"], replace=True)
    with pytest.raises(UsageError, match="Nothing was copied"):
        reelcache.copy(fork, desk.store)
    reelcache.copy(fork, desk.store, replace=True)
    assert desk.words == numbered("c")


def test_two_copies_that_settled_a_conflict_in_opposite_ways_conflict_again(desk):
    desk.extract(desk.table("a/q.csv"), stages=["letters"])
    fork = shutil.copytree(desk.store, desk.folder / "fork")
    desk.extract(desk.table("a/q.csv", "ours"), stages=["letters"])
    desk.extract(desk.table("a/q.csv", "theirs"), fork, stages=["letters"])
    ours = shutil.copytree(desk.store, desk.folder / "ours")
    reelcache.copy(fork, desk.store, replace=True)
    reelcache.copy(ours, fork, replace=True)
    with pytest.raises(UsageError, match="Nothing was copied"):
        reelcache.copy(fork, desk.store)


def test_a_folder_of_frames_counts_as_its_pictures_in_natural_order(tmp_path):
    def digest(folder, **frames):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, content in frames.items():
            (tmp_path / folder / f"{name}.png").write_text(content)
        return remembered_digest(tmp_path / folder)

    first = digest("one", f2="a", f10="b")
    (tmp_path / "one" / "notes.txt").touch()
    assert first == digest("one") == digest("two", x="a", y="b")
    assert first != digest("one", f10="c")


def test_a_replacement_gets_no_rows_for_videos_that_it_lacks(desk):
    desk.extract(desk.table("a/q.csv", videos="a"))
    shutil.copytree(desk.store, desk.folder / "fork")
    desk.extract(
        desk.folder / "a/q.csv", desk.folder / "fork", settings={"other.scale": 9}, replace=True
    )
    assert len(desk.extract(desk.table("b/q.csv", "how"), replace=True)["failures"]) == 4
    reelcache.copy(desk.folder / "fork", desk.store)
    assert (desk.words, desk.data["bytes"].ids) == (numbered("how"), [])


@pytest.mark.parametrize("is_gone", [True, False])
@pytest.mark.parametrize("has_videos", [True, False])
def test_a_source_under_a_new_name_is_a_moved_one_only_with_every_question(
    desk, has_videos, is_gone
):
    desk.extract(desk.table("a/q.csv", videos="a"))
    if is_gone:
        shutil.rmtree(desk.folder / "a")
    with pytest.raises(UsageError, match=r"--source.*--add.*--replace"):
        desk.extract(desk.table("b/q.csv", videos=has_videos and "a", count=3))
    result = desk.extract(desk.table("b/q.csv", videos=has_videos and "a"))
    assert (result["failures"], result["stages"]["bytes"]["cached"]) == ([], 4)
    desk.extract(desk.table("b/q.csv", count=3))
    assert desk.words == numbered("why", 3)
    desk.extract(desk.table("c/r.csv", count=2), source_name=str(desk.folder / "b/q.csv"))
    assert (desk.words, len(desk.data["bytes"])) == (numbered("why", 2), 2)


def test_a_file_deleted_from_a_class_folder_keeps_its_rows_and_loses_its_label(desk):
    for label, names in (("cat", "ab"), ("dog", "cd")):
        write_files(desk.folder / "pets" / label, names)
    desk.extract(desk.folder / "pets")
    (desk.folder / "pets/cat/a.mp4").unlink()
    (desk.folder / "pets/dog/c.mp4").rename(desk.folder / "pets/cat/c.mp4")
    desk.extract(desk.folder / "pets")
    assert list(desk.data.annotations.questions) == ["cat/b.mp4", "cat/c.mp4", "dog/d.mp4"]
    assert sorted(desk.data.ids) == ["cat/a.mp4", "cat/b.mp4", "cat/c.mp4", "dog/d.mp4"]


def test_shards_that_ran_side_by_side_add_up(desk):
    table = desk.table("a/q.csv", videos="a", count=12)
    for shard in range(3):
        desk.extract(table, desk.folder / f"node-{shard}", shard=f"{shard}/3")
        shutil.copytree(desk.folder / f"node-{shard}", desk.store, dirs_exist_ok=True)
        assert reelcache.verify(desk.store)["ok"]
    desk.extract(table, desk.folder / "whole")
    whole = reelcache.open(desk.folder / "whole").dataset("d")
    assert desk.data.annotations == whole.annotations
    assert all(desk.data.keys(stage) == whole.keys(stage) for stage in whole.stages)


@pytest.mark.parametrize("edit", [{"word": "how"}, {"videos": "recut"}])
def test_two_edits_conflict_until_one_is_chosen(desk, edit):
    desk.extract(desk.table("a/q.csv", videos="a"))
    fork = shutil.copytree(desk.store, desk.folder / "fork")
    desk.extract(desk.table("a/q.csv", **edit), fork)
    table = desk.table(
        "a/q.csv", "when" if "word" in edit else "why", "b" if "videos" in edit else ""
    )
    desk.extract(table)
    words, keys = desk.words, desk.data.keys("bytes")
    for options in ({}, {"stages": ["bytes"]}):
        with pytest.raises(UsageError, match="Nothing was copied"):
            reelcache.copy(fork, desk.store, **options)
    shutil.copytree(fork, desk.store, dirs_exist_ok=True)
    for use in (lambda: desk.data, lambda: desk.extract(table)):
        with pytest.raises(UsageError, match=r"disagree.*--replace"):
            use()
    desk.extract(table, replace=True)
    reelcache.copy(fork, desk.store, stages=["bytes"])
    assert (desk.words, desk.data.keys("bytes")) == (words, keys)


def test_a_slow_job_does_not_undo_a_correction(desk, monkeypatch):
    table = desk.table("a/q.csv", videos="a")
    desk.extract(table, stages=["letters"])
    desk.meanwhile(
        monkeypatch, lambda: desk.extract(desk.table("a/q.csv", "how", count=3), stages=["letters"])
    )
    desk.extract(table, stages=["bytes"])
    assert (desk.words, len(desk.data["bytes"])) == (numbered("how", 3), 3)

    desk.meanwhile(monkeypatch, lambda: desk.extract(desk.table("a/q.csv", "newest")))
    with pytest.raises(UsageError, match="changed while this ran"):
        desk.extract(desk.table("a/q.csv", "slow"))
    assert desk.words == numbered("newest")


def test_rows_that_gc_removes_beside_a_job_are_computed_again(desk, monkeypatch):
    desk.extract(desk.table("a/q.csv", videos="a"), name="old", stages=["bytes"])
    fingerprint = reelcache.open(desk.store).dataset("old").stages["bytes"].fingerprint
    named = {"datasets": ["old"], "fingerprints": [fingerprint], "yes": True}
    desk.meanwhile(monkeypatch, lambda: reelcache.gc(desk.store, **named))
    result = desk.extract(desk.table("a/q.csv", videos="a", count=6), stages=["bytes"])
    assert (result["stages"]["bytes"]["computed"], len(desk.data["bytes"])) == (6, 6)
    assert reelcache.verify(desk.store)["ok"]


def test_gc_keeps_what_a_run_was_trained_on(desk):
    table, run = desk.table("a/q.csv", videos="a"), write_files(desk.folder / "run", "")
    desk.extract(table)
    old = desk.data.stages["other"].fingerprint
    desk.data.protect(run)
    desk.extract(table, settings={"other.scale": 2}, replace=True)
    for named in ({"fingerprints": [old]}, {"datasets": ["d"]}):
        with pytest.raises(UsageError, match=f"{run}.*--ignore-runs"):
            reelcache.gc(desk.store, **named, yes=True)
        assert reelcache.gc(desk.store, **named, ignore_runs=True)["entries"]
    run.rmdir()
    assert reelcache.gc(desk.store, fingerprints=[old], yes=True)["entries"]


def test_a_rerun_takes_the_recorded_recipe_and_says_so(desk, capsys):
    table = desk.table("a/q.csv", videos="a")
    desk.extract(table, stages=["bytes"], settings={"scale": 2, "batch_size": 3})
    desk.table("a/q.csv", videos="a", count=5)
    assert list(desk.extract(table, recipe=None)["stages"]) == ["bytes"]
    said = capsys.readouterr().err
    assert f"recorded recipe {desk.recipe} --set scale=2, for bytes" in said
    assert (desk.data["bytes"]["4.mp4"] == true_features(b"a 4", 2)).all()
    desk.extract(table, recipe=None, stages=["negated"])
    assert (desk.data["negated"]["4.mp4"] == -true_features(b"a 4", 2)).all()
    assert desk.extract(table)["stages"]["other"]["cached"] == 5  # at scale 2, it is `bytes`


@pytest.mark.parametrize(
    "options", [{"recipe": None}, {"recipe": None, "settings": {"scale": 1}}, {}]
)
def test_code_that_someone_else_recorded_never_runs_unasked(desk, monkeypatch, options):
    theirs, marker = desk.folder / "theirs.py", desk.folder / "it ran"
    theirs.write_text("from tests.pipelines.toy import Bytes\nclass Own(Bytes): pass\n")
    table = desk.table("a/q.csv", videos="a")
    desk.extract(table, stages=["other"], settings={"other.extractor": f"{theirs}:Own"})
    theirs.write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.setenv("REELCACHE_CACHE", str(desk.folder / "another user's cache"))
    with pytest.raises(UsageError, match=r"--recipe|--set"):
        desk.extract(table, **options)
    assert not marker.exists()


def test_a_name_that_is_too_long_fails_that_item_alone(desk):
    table = desk.table("a/q.csv", videos="a")
    table.write_text(f"{table.read_text()}9,{'n' * 300}.mp4,how,yes,no,0\n")
    [failure] = desk.extract(table)["failures"]
    assert (failure["id"], len(desk.data.ids)) == ("n" * 300 + ".mp4", 4)


def test_litter_in_a_store_is_passed_over(desk):
    desk.extract(desk.table("a/q.csv", videos="a"))
    for folder in [desk.store, *(path for path in desk.store.rglob("*") if path.is_dir())]:
        (folder / "desktop.ini").touch()
        write_files(folder / "@eaDir" / "zarr.json", "")
        (folder / "@eaDir" / "thumbnail").touch()
    assert list(reelcache.ls(desk.store)["datasets"]) == ["d"]
    assert reelcache.verify(desk.store) == {
        "ok": True,
        "damage": [],
        "items": [],
        "unfinished": [],
        "repaired": False,
    }
    assert reelcache.copy(desk.store, desk.folder / "backup")["failures"] == []


def test_daily_extensions_take_little_room_and_few_reads(desk):
    sizes = {}
    for day in range(1, 17):
        desk.extract(desk.table("a/q.csv", count=day * 80), stages=["letters"])
        sizes[day] = sum(map(len, files_of(desk.store / "datasets").values()))
    history = History(reelcache.open(desk.store).storage, "d")
    tables = Tables(history.storage, history.folder)
    assert len(list(tables.chain(history.snapshots[history.heads[0]].tables["questions"]))) <= 5
    assert sizes[16] < 16 * sizes[2]  # whole copies would take 45 times as much
    assert desk.words == sorted(numbered("why", 16 * 80))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", 130, ""),
        (
            "raise RuntimeError('DefaultCPUAllocator: can\\'t allocate memory')",
            1,
            "not enough memory",
        ),
    ],
)
def test_ctrl_c_and_lack_of_memory_give_no_traceback(fault, status, message):
    module = "typer" if status == 130 else "reelcache.features.store"
    program = (
        "import os, signal, sys\n"
        "def hook(event, arguments):\n"
        f"  if event == 'import' and arguments[0] == {module!r}: {fault}\n"
        "sys.addaudithook(hook); sys.argv[1:] = ['ls', 'store']\n"
        "from reelcache.pipelines.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert message in result.stderr
