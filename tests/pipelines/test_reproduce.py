"""Both papers, rehearsed with generated media and seeded weights."""

import csv
import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

import reelcache
from reelcache.features.common.errors import UsageError
from reelcache.features.datasets import read_source
from reelcache.pipelines.reproduction import needs
from reelcache.pipelines.reproduction.plan import BENCHMARKS, make_plan, with_questions
from reelcache.pipelines.sweep.file import BUILT_IN, read_sweep
from reelcache.train.experiment import Experiment
from reelcache.train.runs.folder import Run
from tests.features.published import touch
from tests.pipelines import rehearsal
from tests.train.pairs import in_process

ITEMS = {"nextqa": 1, "causal-vidqa": 2, "pacs": 4}


def source_of(kind, rows, request, root, items=None):
    name = kind.replace("-", "_")
    if rows == "invented":
        return getattr(rehearsal, f"invented_{name}")(root)
    shared = request.getfixturevalue("shared")
    return getattr(rehearsal, f"real_{name}")(shared, root, items or ITEMS[kind])


def small(kind, folder):
    if kind == "pacs":
        return rehearsal.pacs_settings()
    return rehearsal.mcr_settings(folder) | ({"tune.epochs": 1} if kind == "nextqa" else {})


def rehearse(kind, source, folder, **options):
    options = {"seeds": 1, "items": ITEMS[kind], "report": False, "ignore_disk": True} | options
    options.setdefault("settings", small(kind, folder))
    paper = BENCHMARKS[kind].paper
    return reelcache.reproduce(paper, source, folder / "store", folder / "out", **options)


def arguments(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def assert_whole_and_marked(result, kind, out):
    """Every row has a figure beside the paper's, and nothing passes for the real thing."""
    assert not result["failures"]
    names, everything = BENCHMARKS[kind].tables | BENCHMARKS[kind].further, (out / "tables.md")
    for name, table in result["tables"].items():
        rows, page = read_sweep(names[name]).rows, Path(table["markdown"]).read_text()
        lines = list(csv.DictReader(Path(table["csv"]).read_text("utf-8-sig").splitlines()))
        assert [line["paper"] for line in lines] == [str(row.paper or "") for row in rows]
        assert all(0 <= float(line["accuracy"]) <= 100 for line in lines)
        assert all("1 of the table's" in line["caveat"] for line in lines)
        assert "LIMITED RUN" in page.splitlines()[0] and "epochs=1" in page
        assert page in everything.read_text()
        for line in lines:
            assert ("stand-in" in line["title"]) == ("MERLOT" in line["paper"])
            assert line["title"] in page


def runs_in(out):
    return [Run.open(path.parent) for path in sorted(out.glob("runs/*/*/run.json"))]


@pytest.mark.parametrize("rows", ["invented", "real"])
def test_mcr_on_nextqa(rows, gpu, request, tmp_path):
    source = source_of("nextqa", rows, request, tmp_path / "nextqa")
    result = rehearse("nextqa", source, tmp_path)
    assert_whole_and_marked(result, "nextqa", tmp_path / "out")
    runs = runs_in(tmp_path / "out")
    assert len(runs) == 10 and {run.record.versions["device"] for run in runs} == {"cuda"}
    trained = len(runs[0].open_dataset().annotations.split("train"))
    for run in runs:
        assert ("parses" in run.stages) == run.model.endswith("b2a")
        assert run.stages["text"].info["tuned_on"]["count"] == trained
        assert run.result["split"] == "test"


@pytest.mark.parametrize(("rows", "tables"), [("invented", "1-qa"), ("real", "2-material")])
def test_cf_pacr(rows, tables, gpu, request, tmp_path):
    source = source_of("pacs", rows, request, tmp_path / "pacs")
    result = rehearse("pacs", source, tmp_path, tables=tables)
    assert_whole_and_marked(result, "pacs", tmp_path / "out")
    page = (tmp_path / "out" / "tables.md").read_text()
    assert f"names no video for {23 if rows == 'real' else 1} of its objects" in page
    assert "audioclip are seeded" in page and ("motion" in page) == (tables == "1-qa")
    assert all("zero-shot" in row["baselines"] for row in result["tables"][tables]["rows"])
    heard = [run for run in runs_in(tmp_path / "out") if run.model.endswith("audioclip")]
    assert heard and all("audioclip" in run.stages for run in heard)


def test_mcr_on_causal_vidqa_resumes_and_notices_other_data(gpu, tmp_path, monkeypatch):
    source = rehearsal.invented_causal_vidqa(tmp_path / "data")
    call = partial(rehearse, "causal-vidqa", folder=tmp_path, tables="3")
    trained, train = [], Experiment.train

    def stopping_once(experiment, run):
        trained.append(run.folder)
        if len(trained) == 3:
            raise KeyboardInterrupt
        train(experiment, run)

    monkeypatch.setattr(Experiment, "train", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        call(source)
    result = call(source)
    assert sorted(Counter(trained).values()) == [1, 1, 1, 1, 2]
    assert_whole_and_marked(result, "causal-vidqa", tmp_path / "out")
    assert all("tags" in run.stages for run in runs_in(tmp_path / "out"))

    moved = source.rename(tmp_path / "moved")
    assert call(moved) == result and len(trained) == 6
    shutil.copy(moved / "dataset" / "2000.mp4", moved / "dataset" / "1000.mp4")
    with pytest.raises(UsageError, match="holds a run on other data"):
        call(moved)


def test_a_broken_video_stops_the_job_before_training_unless_it_is_skipped(tmp_path):
    source = rehearsal.invented_pacs(tmp_path / "pacs", count=4)
    (source / "videos" / "object2001.mp4").write_text("half a download")
    command = ["reproduce", "cf-pacr", source, "--store", tmp_path / "s", "--out", tmp_path / "o"]
    command += ["--table", "2-qa", "--seeds", 1, "--gpus", "none", "--ignore-disk"]
    printed = in_process(*command, *arguments(rehearsal.pacs_settings()), status=1)
    assert "failed: object2001" in printed and "Nothing was trained" in printed
    assert not list(tmp_path.glob("o/runs/*"))
    settings = rehearsal.pacs_settings() | {"skip_missing": True}
    options = {"tables": "2-qa", "seeds": 1, "gpus": "none", "ignore_disk": True, "report": False}
    result = reelcache.reproduce(
        "cf-pacr", source, tmp_path / "s", tmp_path / "o", settings=settings, **options
    )
    [table] = result["tables"].values()
    assert {row["count"] for row in table["rows"]} == {6} and not result["failures"]
    assert "Extraction failed for 1 of its videos and texts." in table["caveats"]


def free_space(monkeypatch, size):
    usage = shutil.disk_usage("/")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_all_that_is_missing_is_named_at_once(tmp_path, monkeypatch):
    source = rehearsal.invented_causal_vidqa(tmp_path / "data")
    for name in ("dataset/2001.mp4", "visual_feature/ROI_text.h5", "split/test.pkl"):
        (source / name).unlink()
    free_space(monkeypatch, 1000)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    with pytest.raises(UsageError) as error:
        settings = {"parses.model": "no_pipeline"}
        reelcache.reproduce("mcr", source, tmp_path / "s", tmp_path / "o", settings=settings)
    expected = [
        ("answers in test", "github.com/bcmi/Causal-VidQA"),
        ("1 of 4 videos", "2001", "--videos", "skip_missing=true"),
        ("ROI_text.h5", "github.com/bcmi/Causal-VidQA"),
        ("resnext-101-kinetics.pth", "hcrn-videoqa", "--set motion.weights="),
        ("glove.840B.300d.zip", "--set glove.weights="),
        ("spacy",),
        ("Disk space", "1.0 kB is free", "--ignore-disk"),
        ("download by themselves", "maskrcnn"),
    ]
    for line, words in zip(str(error.value).splitlines()[1:], expected, strict=True):
        assert all(word in line for word in words), line
    assert list(tmp_path.iterdir()) == [source]


def test_without_annotations_the_rest_is_named_too(tmp_path):
    touch(tmp_path, "o/notes.txt", "s/notes.txt")
    wanted = r"(?s)samuelyu2002/PACS.*MCG-NJU/TDN.*A store to write to.*holds other files"
    with pytest.raises(UsageError, match=wanted):
        reelcache.reproduce("cf-pacr", tmp_path / "pacs", tmp_path / "s", tmp_path / "o")


@pytest.mark.parametrize(
    ("paper", "options", "message"),
    [
        ("mrc", {}, "Did you mean 'mcr'"),
        ("cf-pacr", {}, "is for `reelcache reproduce mcr`"),
        ("mcr", {"tables": "1"}, "Table 1 is of Causal-VidQA"),
        ("mcr", {"tables": ["2", "9"]}, "no table '9'"),
        ("mcr", {"items": 0}, "at least 1"),
        ("mcr", {"gpus": "7"}, "GPU 7"),
        ("mcr", {"settings": {"epoch": 1}}, "Did you mean 'epochs'"),
        ("mcr", {"settings": {"moton.size": 1}}, "Did you mean 'motion'"),
        ("mcr", {"settings": {"motion.precision": "half"}}, "precision='half'"),
        ("mcr", {"settings": {"tune.lr": 1, "text.weights": "random"}}, "tune.lr has no use"),
        ("mcr", {"settings": {"tune.model": "roberta-base"}}, "give text.model"),
        ("mcr", {"settings": {"tune.epoch": 1}, "dry_run": True}, "Did you mean 'epochs'"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(paper, options, message, tmp_path):
    source = rehearsal.invented_nextqa(tmp_path / "nextqa", count=1)
    options = options | {"settings": rehearsal.mcr_settings(tmp_path) | options.get("settings", {})}
    with pytest.raises(UsageError, match=message):
        reelcache.reproduce(
            paper, source, tmp_path / "s", tmp_path / "o", ignore_disk=True, **options
        )
    assert not (tmp_path / "s").exists() and not (tmp_path / "o").exists()


def test_the_whole_of_pacs_is_no_limited_run(shared, tmp_path):
    root = rehearsal.real_pacs(shared, tmp_path / "pacs", 0)
    filmed = set().union(*json.loads((root / "json" / "youtube_info.json").read_text()).values())
    touch(root / "videos", *(f"{id}.mp4" for id in filmed))
    settings = {"motion.weights": "best8.pth.tar", "motion.batch_size": 2, "memory_gb": 1}
    plan = with_questions(make_plan("pacs", root, [], None, settings), read_source(root), None)
    assert not plan.lacking and len(plan.source.files) == 1503
    assert [sweep.caveats for sweep in plan.sweeps.values()] == [()] * 4
    asked = Counter(q.split for q in plan.source.annotations.questions.values() if q.type == "qa")
    assert asked == {"train": 11_044 - 285, "val": 1_192 - 49, "test": 1_164 - 21}


def test_tables_share_their_common_runs_and_every_sweep_is_a_table(tmp_path):
    runs = [len(make_plan("causal-vidqa", tmp_path, t, 1, {}).runs) for t in (["1"], ["1", "3"])]
    assert runs == [18, 20]  # Table 3 adds each module alone
    listed = [n for each in BENCHMARKS.values() for n in (each.tables | each.further).values()]
    assert sorted(listed) == sorted(BUILT_IN)


def test_what_is_written_already_needs_no_more_space(tmp_path, monkeypatch):
    source = rehearsal.invented_pacs(tmp_path / "pacs", count=4)
    monkeypatch.setitem(needs._RUN_BYTES, "pacs", 0)
    monkeypatch.setattr(needs, "_SCORED_BYTES", 0)
    options = {"tables": "2-qa", "ignore_disk": False, "gpus": "none"}
    size = rehearse("pacs", source, tmp_path, dry_run=True, **options)["bytes"]["store"]
    free_space(monkeypatch, size - 1)
    with pytest.raises(UsageError, match="Disk space"):
        rehearse("pacs", source, tmp_path, **options)
    free_space(monkeypatch, size)
    monkeypatch.setattr(Experiment, "train", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rehearse("pacs", source, tmp_path, **options)
    free_space(monkeypatch, 1)
    assert rehearse("pacs", source, tmp_path, dry_run=True, **options)["dry_run"]


@pytest.mark.long
@pytest.mark.parametrize("kind", BENCHMARKS)
def test_every_table(kind, gpu, request, tmp_path):
    """Causal-VidQA's annotations are not among the third-party data."""
    rows = "invented" if kind == "causal-vidqa" else "real"
    source = source_of(kind, rows, request, tmp_path / "source")
    result = rehearse(kind, source, tmp_path, tables="all", report=True)
    assert result["tables"].keys() == {*BENCHMARKS[kind].tables, *BENCHMARKS[kind].further}
    assert_whole_and_marked(result, kind, tmp_path / "out")
    assert len(list(tmp_path.glob("out/runs/*/*/report.html"))) == result["runs"]


@pytest.mark.long
def test_the_runs_are_spread_over_all_gpus(simulated, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_CUDA_DEVICES", "2")
    source = rehearsal.invented_pacs(tmp_path / "pacs")
    command = ["reproduce", "cf-pacr", source, "--store", tmp_path / "s", "--out", tmp_path / "o"]
    command += ["--table", "2-qa", "--seeds", 1, *arguments(rehearsal.pacs_settings())]
    assert "63.6 ± 0.8" in cli(*command).stdout
    assert {run.settings["device"] for run in runs_in(tmp_path / "o")} == {"cuda:0", "cuda:1"}


@pytest.mark.hub
@pytest.mark.long
@pytest.mark.parametrize("kind", BENCHMARKS)
def test_the_disk_estimate_fits_what_is_written(kind, request, tmp_path):
    items, root = 4 if kind == "pacs" else 1, tmp_path / "source"
    if kind == "causal-vidqa":
        source = rehearsal.invented_causal_vidqa(root, items, width=2048)
    else:
        source = source_of(kind, "real", request, root, items)
    settings = rehearsal.published_widths(kind, tmp_path)
    result = rehearse(kind, source, tmp_path, items=items, settings=settings, gpus="none")
    for place, estimate in result["bytes"].items():
        size = sum(f.stat().st_size for f in (tmp_path / place).rglob("*") if f.is_file())
        print(f"{kind}, {place}: {size:,} bytes, estimated as {estimate:,}")
        assert 0.9 < estimate / size < 1.3
