"""The manual: its links resolve, and its commands exist. Those of two pages are also run."""

import re
import shlex
import sys

import pytest
import typer.main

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
