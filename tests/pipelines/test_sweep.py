import csv
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from reelcache.features.common.errors import UsageError
from reelcache.features.store import Store
from reelcache.pipelines.cluster.dask_cluster import local_cluster
from reelcache.pipelines.sweep.command import check_rows, sweep
from reelcache.pipelines.sweep.file import BUILT_IN, read_sweep
from reelcache.train.experiment import Experiment
from reelcache.train.runs.folder import Run
from tests.conftest import ROOT
from tests.train.pairs import in_process, write_pairs

PLAN = """
title: A <b>|test
dataset: pairs
seeds: [3, 5]
settings: {epochs: 4, width: 16, lr: 1e-2, holdout: 0.1}
groups: [qa]
rows:
  - {name: =Blind|, model: late-fusion, settings: {inputs: question}, paper: 51.2}
  - {model: cfpacr+late-fusion, grid: {lr: [1e-9, 1e-2]}, baseline: =Blind|, paper: 57.8 ± 0.9}
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("store"))


def plan_file(folder, **changes):
    path = folder / "plan.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(PLAN) | changes))
    return path


def test_the_table_and_its_resumption(store, tmp_path, monkeypatch):
    plan, out = plan_file(tmp_path), tmp_path / "out"
    result = sweep(plan, store, out, report=False)
    blind, untrained, trained = result["rows"]
    assert (blind["accuracy"], blind["deviation"], blind["seeds"]) == (50, 0, 2)
    low, high = trained["gain"]["interval"]
    assert (trained["accuracy"], trained["gain"]["points"]) == (100, 50) and 0 < low < 50 < high
    assert trained["chosen"] and "chosen" not in untrained

    markdown = (out / "table.md").read_text()
    assert markdown.startswith(r"# A \<b\>\|test")
    span = "{:.2f} to {:.2f}".format(*blind["interval"])
    assert rf"| =Blind\| | 50.00 | 50.00 ± 0.00 | {span} |  |  | 50.00 |" in markdown
    assert "| 50.00 | 50.00 | 100.00 | 51.20 |" in markdown and "| Probe | Paper |" in markdown
    assert f"+50.00 ({low:+.2f} to {high:+.2f})" in markdown and "57.8 ± 0.9" in markdown
    lines = list(csv.DictReader((out / "table.csv").read_text("utf-8-sig").splitlines()))
    assert (lines[0]["name"], lines[2]["gain_low"], lines[2]["qa"]) == (
        "'=Blind|",
        str(low),
        "100.0",
    )

    unfinished, seen, train = next(out.glob("runs/blind-*/seed-5")), [], Experiment.train
    (unfinished / "result.json").unlink()
    monkeypatch.setattr(Experiment, "train", lambda *a: seen.append(a[1].folder) or train(*a))
    assert sweep(plan, store, out, report=False) == result
    assert seen == [unfinished]

    with pytest.raises(UsageError, match="epochs=4 there and 5 here"):
        sweep(plan, store, out, settings={"epochs": 5})
    with pytest.raises(UsageError, match=r"holdout=0\.1 there"):
        sweep(plan, store, out, settings={"holdout": 0.2})
    monkeypatch.delattr(Experiment, "__init__")  # a finished sweep reads no question
    assert sweep(plan, store, out, report=False) == result


@pytest.mark.long
def test_dask_workers_give_what_one_process_gives(store, tmp_path, monkeypatch):
    @contextmanager
    def two_workers(gpus, scheduler):
        with local_cluster(["cpu", "cpu"]) as cluster:
            yield cluster

    plan = plan_file(tmp_path, rows=[{"model": "late-fusion"}])
    sweep(plan, store, tmp_path / "alone", report=False, gpus="none")
    monkeypatch.setattr("reelcache.pipelines.sweep.command.open_cluster", two_workers)
    sweep(plan, store, tmp_path / "spread", report=False)
    alone, spread = (Run.open_all(next(tmp_path.glob(f"{n}/runs/*"))) for n in ("alone", "spread"))
    for expected, found in zip(alone, spread, strict=True):
        assert found.scored().scores == pytest.approx(expected.scored().scores, abs=1e-3)


def test_a_diverged_run_fails_alone(store, tmp_path):
    rows = [{"model": "late-fusion", "grid": {"lr": [1e30, 0.01]}}]
    command = [
        "sweep",
        plan_file(tmp_path, rows=rows, groups=["qaa"]),
        "--store",
        store,
        "--out",
        tmp_path / "out",
    ]
    result = json.loads(in_process(*command, "--seeds", 1, "--json", status=1))
    assert [row["accuracy"] for row in result["rows"]] == [None, 100]
    assert "not finite" in result["failures"][0]["reason"]
    assert "Did you mean 'qa'" in result["warnings"][0]
    assert "failed" in Path(result["markdown"]).read_text()
    assert len(list(tmp_path.glob("out/runs/*/seed-0/report.html"))) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, "Did you mean 'seeds'"),
        ({"seeds": []}, "no seeds"),
        ({"dataset": None}, "--dataset"),
        ({"settings": {"seed": 1}}, "takes `seeds`"),
        ({"rows": [{"model": "clip"}, {"model": "clip"}]}, "two rows named 'clip'"),
        ({"rows": [{"model": "clip", "baseline": "clap"}]}, "Did you mean 'clip'"),
        ({"rows": [{"model": "clip", "gird": {}}]}, "row 1.*Did you mean 'grid'"),
        ({"rows": [{"model": "clip", "grid": {"lr": []}}]}, "no value for lr"),
        ({"rows": [{"model": "clip", "grid": {"lr": [1, -1]}}]}, "row 'clip lr=-1'"),
        ({"rows": [{"model": "clip"}, {"model": "clipp"}]}, "row 'clipp'"),
        ({"rows": [{"model": "clip", "grid": {k: [*range(99)] for k in "abcdef"}}]}, "smaller"),
    ],
)
def test_mistakes_are_found_before_any_training(store, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        sweep(plan_file(tmp_path, **changes), store, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name.startswith("pacs")])
def test_the_shipped_sweeps_are_valid(store, name, tmp_path):
    plan = read_sweep(name, "pairs")
    assert len({row.folder for row in plan.rows}) == len(plan.rows) >= 8
    assert all(row.stands_in_for for row in plan.rows if "MERLOT" in str(row.paper))
    assert read_sweep(ROOT / "sweeps" / f"{name}.yaml", "pairs").rows == plan.rows  # as in 0.2
    check_rows([plan], Store.open(store), tmp_path)


def test_the_documented_sweep_is_valid(store, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/sweeps.md").read_text(encoding="utf-8")
    file = tmp_path / "plan.yaml"
    file.write_text(page.split("```yaml\n")[1].split("```")[0], encoding="utf-8")
    plan = read_sweep(file, "pairs", {"epochs": 1})
    assert plan.rows[2].settings == {"epochs": 1, "fusion": "hm", "beta": 1}
    check_rows([plan], Store.open(store), tmp_path)
