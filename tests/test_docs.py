"""The manual: its links resolve, and its commands exist. Those of two pages are also run."""

import re
import runpy
import shlex
import sys

import pytest
import typer.main

import reelcache
from reelcache.features.store import Store
from reelcache.pipelines.cli import main
from reelcache.pipelines.cli.commands import app
from reelcache.pipelines.demo.scenes import Scene, write_video
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    known = typer.main.get_command(app).commands
    for _, name, *words in commands(page, "sh bash"):
        options = {option for parameter in known[name].params for option in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    names = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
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
    with pytest.raises(reelcache.Error, match="Did you mean 'appearance'"):
        reelcache.settings("apperance")


def test_the_store_may_always_be_given_as_an_option(run):
    Store.create("store")
    assert "empty" in run("reelcache", "ls", "--store", "store")
    assert '"datasets": {}' in run("reelcache", "ls", "--json", "--store=store")


@pytest.mark.hub
def test_the_operations_and_store_pages_run(tmp_path, monkeypatch):
    """Blocks marked `sh` and `python` need nothing but a folder of videos."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    (tmp_path / "videos").mkdir()
    write_video(Scene("the cat", "the cup", "grass", "wood", 0), tmp_path / "videos" / "cat.mp4")
    for command in commands(ROOT / "docs/how-to/operations.md", "sh"):
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as stopped:
            main()
        assert not stopped.value.code, command
    names = {}
    for program in blocks(ROOT / "docs/internals/store.md", "python"):
        exec(program, names)
    [by_zarr] = names["rows"].values()
    assert (by_zarr == names["data"]["motion"]["cat.mp4"]).all()
