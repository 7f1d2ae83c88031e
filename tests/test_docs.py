"""The manual: its links resolve, its commands exist, and those of the tutorial run."""

import csv
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer.main

import reelcache
from reelcache.features.store import Store
from reelcache.pipelines.cli import main
from reelcache.pipelines.cli.commands import app
from reelcache.pipelines.demo.scenes import Scene, write_video
from tests.conftest import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for language, text in fenced if language in languages.split()]


def commands(page, languages):
    lines = "".join(blocks(page, languages)).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("reelcache ")]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def run(*command):
        monkeypatch.setattr(sys, "argv", list(command))
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert not stopped.value.code, (command, printed)
        return printed.out

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_commands_and_options_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    known = typer.main.get_command(app).commands
    for _, name, *words in commands(page, "sh bash"):
        options = {option for parameter in known[name].params for option in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    names = [page.relative_to(DOCS) for page in PAGES[1:] if page != index]
    assert [name for name in names if f"({name})" not in index.read_text()] == []


def test_the_generated_reference_is_fresh():
    pages = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "Run `python scripts/write_reference.py`."


def test_every_option_setting_and_extractor_is_described():
    for name, command in typer.main.get_command(app).commands.items():
        assert [each.name for each in command.params if not each.help] == [], name
    for section in reelcache.settings()["sections"]:
        assert section["about"] or section["group"] != "stages" or section["tables"][1:]
        rows = [row for table in section["tables"] for row in table["rows"]]
        bare = [row[0] for row in rows if row[-1][:1] in ("", " ")]
        assert not bare, f"{section['title']}: put a docstring under each of {bare}."


def test_settings_gives_what_a_new_run_takes(run):
    printed = run("reelcache", "settings", "mcr+hga")
    assert re.search(r"alternate +false", printed) and re.search(r"lr +varies", printed)
    assert "recipe" not in printed and "tau" not in printed
    assert "siglip2" in run("reelcache", "settings", "modern")
    assert "late-fusion" in run("reelcache", "settings")
    assert "fps" in run("reelcache", "settings", "zero-shot")
    with pytest.raises(reelcache.Error, match="Did you mean 'appearance'"):
        reelcache.settings("apperance")


def test_the_store_may_always_be_given_as_an_option(run):
    Store.create("store")
    assert "empty" in run("reelcache", "ls", "--store", "store")
    assert '"datasets": {}' in run("reelcache", "ls", "--json", "--store=store")


@pytest.mark.hub
def test_the_pages_on_running_and_keeping_a_store_run(run):
    """Their blocks marked `sh` and `python` need nothing but a folder of videos."""
    Path("videos").mkdir()
    write_video(Scene("the cat", "the cup", "grass", "wood", 0), Path("videos/cat.mp4"))
    for job in ("cluster", "share", "upkeep"):
        for command in commands(DOCS / "how-to" / f"{job}.md", "sh"):
            run(*command)
    names = {}
    exec(*blocks(DOCS / "internals" / "store.md", "python"), names)
    [by_zarr] = names["rows"].values()
    assert (by_zarr == reelcache.open("store").dataset("videos")["motion"]["cat.mp4"]).all()


@pytest.mark.hub
def test_the_tutorial_runs_and_finds_what_it_says(run, monkeypatch):
    page = DOCS / "tutorial.md"
    first, *others = commands(page, "sh")
    run(*first)
    monkeypatch.chdir("tutorial")
    printed = [run(*command) for command in others]

    def without_figures(text):
        """A cosine's last digits depend on the CPU, and with them the order of like frames."""
        lines = re.sub(r"(\d\.mp4)? +0\.\d{3} .*", "", text).splitlines()
        return {" ".join(line.split()) for line in lines}

    for shown in blocks(page, "text"):
        assert any(without_figures(shown) <= without_figures(each) for each in printed), shown
    for name, expected in {
        "guesses.csv": "cup cat",
        "predictions.csv": "cup cat",
        "events.csv": "cup cat motorcycle cat",
    }.items():
        rows = csv.DictReader(Path(name).read_text("utf-8-sig").splitlines())
        assert [row["prediction"] for row in rows] == expected.split(), name
    starts = set(re.findall(r'day.mp4#t=([\d.]+)"', Path("hits.html").read_text("utf-8")))
    assert sorted(map(float, starts)) == pytest.approx([8, 24], abs=1.5)
    assert "day.mp4#t=16" in Path("timeline.html").read_text("utf-8")
    names = {}
    exec(*blocks(page, "python"), names)
    assert names["features"].shape == (12, 2, 2, 768)
