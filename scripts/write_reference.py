"""Writes the generated pages of docs/reference/: `python scripts/write_reference.py`."""

from pathlib import Path

import typer.main

from reelcache.pipelines.cli.commands import app
from reelcache.pipelines.reference import settings

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
NOTICE = "<!-- Generated from the code by scripts/write_reference.py. Do not edit it. -->"

COMMANDS = """\
# Commands

`reelcache COMMAND --help` prints the same. Every command takes `--json`, which prints its result as
one JSON object, and is also a [Python function](python.md). Where the store is the first argument,
`--store STORE` works too.

| Exit status | Meaning |
|---|---|
| 0 | All was done. |
| 1 | Some items failed, the store is damaged, or memory ran out. |
| 2 | The call is wrong. The message says how to mend it. |
| 130 | The command was stopped. |"""

SETTINGS = """\
# Settings

`reelcache settings NAME` prints the part of this page for one stage or model.

Give a setting as `--set key=value`, once for each. To `extract`, `--set appearance.clips=16`
changes one stage, and `--set clips=16` changes every stage that has that setting. The defaults of
stages below hold unless the [recipe](recipes.md) gives others."""

RECIPES = """\
# Recipes

A recipe names the stages that `extract --recipe NAME` runs. A stage runs by itself for the tasks in
the last column, and otherwise when `--stages` names it. The tasks are `choices` and `open` for
questions on one video, `pairs` for questions on two, and `media` for videos without questions. What
runs for `choices` also runs for `open`, and what runs for `media` also runs for labelled videos.
A stage that reads questions runs only if there are some.

You can also [write a recipe of your own](../how-to/choose-encoders.md#write-a-recipe)."""


def table(header, rows):
    lines = [[title.capitalize() for title in header], *rows]
    lines = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def command_blocks():
    for name, command in typer.main.get_command(app).commands.items():
        usage, rows = [f"reelcache {name}"], []
        for parameter in (each for each in command.params if each.name != "json"):
            if parameter.param_type_name == "argument":
                written = parameter.name.upper() + "..." * (parameter.nargs < 0)
                usage.append(written if parameter.required else f"[{written}]")
            else:
                value = parameter.metavar or parameter.opts[0].removeprefix("--").upper()
                written = "|".join(parameter.opts) + ("" if parameter.is_flag else f" {value}")
                usage += [f"{parameter.opts[0]} {value}"] * parameter.required
            default = f" By default `{parameter.default}`." if parameter.default else ""
            rows.append([f"`{written}`".replace("|", "\\|"), (parameter.help or "") + default])
        yield from (f"## `{name}`", command.help, f"```\n{' '.join(usage)}\n```")
        yield table(["argument", "meaning"], rows)


def section_blocks(sections, *groups):
    for section in (each for each in sections if each["group"] in groups):
        yield from (f"## {section['title']}", section["about"])
        yield from (table(**each) for each in section["tables"])


def pages():
    sections = settings()["sections"]
    blocks = {
        "commands.md": [COMMANDS, *command_blocks()],
        "settings.md": [SETTINGS, *section_blocks(sections, "stages", "models", "commands")],
        "recipes.md": [RECIPES, *section_blocks(sections, "recipes")],
    }
    return {
        FOLDER / name: "\n\n".join(filter(None, [NOTICE, *parts])) + "\n"
        for name, parts in blocks.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
