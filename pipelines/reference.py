"""`settings`: every setting and recipe, read from the code. The manual's reference is made of it.

A setting's description is the docstring under its field, which is read only here, so that no
other command pays for it.
"""

import ast
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, TypedDict, get_args, get_origin

from reelcache.extract import registry
from reelcache.extract.engine.settings import EngineSettings
from reelcache.extract.extractor import Pretrained
from reelcache.features.common.errors import unknown
from reelcache.features.common.settings import Settings
from reelcache.pipelines import recipes
from reelcache.pipelines.sweep.file import SweepEntry, SweepFile

_VARIES, _REQUIRED = "varies", "required"
_SETTING = ["setting", "default", "meaning"]


class Table(TypedDict):
    header: list[str]
    rows: list[list[str]]


class Section(TypedDict):
    title: str
    group: str  # "stages", "models", "recipes" or "commands"
    names: list[str]  # what one asks for to get it
    about: str
    tables: list[Table]


def settings(name: str | None = None) -> dict[str, list[Section]]:
    """What can be set for a stage, a model such as `mcr+hga`, a recipe or a command; or for all."""
    sections = [*_stages(), *_models(), *_recipes(), *_commands()]
    if name is None:
        return {"sections": sections}
    if name == "zero-shot":  # it runs one of these stages
        return {"sections": [s for s in sections if {"appearance", "audio"} & {*s["names"]}]}
    known, parts = {each for section in sections for each in section["names"]}, name.split("+")
    if stray := [part for part in parts if part not in known]:
        raise unknown("stage, model or recipe", stray[0], known)
    if len(parts) > 1:  # the method `mcr` is no recipe
        sections = [section for section in sections if section["group"] == "models"]
    return {"sections": [s for s in sections if not set(parts).isdisjoint(s["names"])]}


def _stages() -> Iterator[Section]:
    yield Section(
        title="Every stage",
        group="stages",
        names=list(registry.BUILT_IN),
        about="A default holds unless the recipe gives another value. Rows stay cached whatever "
        "the batch size, the precision and the compiling are.",
        tables=[Table(header=_SETTING, rows=_rows(Pretrained) + _rows(EngineSettings))],
    )
    for kind, patterns in registry.BUILT_IN.items():
        classes = {
            pattern: registry.find_extractor(kind, {"model": pattern}).extractor
            for pattern in patterns
        }
        users: dict[tuple[str, ...], list[str]] = {}
        for pattern, extractor in classes.items():
            for row in _rows(extractor, Pretrained):
                users.setdefault(tuple(row), []).append(pattern)
        rows = [
            [name, default, meaning + _scope(those, list(classes))]
            for (name, default, meaning), those in users.items()
        ]
        models = [["any other" if p == "*" else f"`{p}`", _first_line(classes[p])] for p in classes]
        tables = [Table(header=["model", "what runs"], rows=models)] if len(models) > 1 else []
        yield Section(
            title=f"The extractor `{kind}`",
            group="stages",
            names=[kind],
            about="" if tables else models[0][1],
            tables=tables + ([Table(header=_SETTING, rows=rows)] if rows else []),
        )


def _scope(those: Sequence[str], patterns: Sequence[str]) -> str:
    """Which of an extractor's models have a setting. The pattern * stands for all the others."""
    named = [each for each in patterns if each not in those] if "*" in those else those
    listed = ", ".join(f"`{pattern}`" for pattern in named)
    return listed and f" {'Not' if '*' in those else 'Only'} for {listed}."


def _models() -> Iterator[Section]:
    from reelcache.train.lm import pretrained
    from reelcache.train.lm.models import LMSettings
    from reelcache.train.pacs import models as pacs
    from reelcache.train.pacs.settings import CfpacrSettings, PacsSettings
    from reelcache.train.probe.model import ProbeSettings
    from reelcache.train.registry import create_model
    from reelcache.train.settings import TrainSettings
    from reelcache.train.videoqa import models as videoqa
    from reelcache.train.videoqa.settings import VideoQASettings, sized_settings

    def defaults(models: Sequence[str], *kinds: str) -> list[dict[str, Any]]:
        """A class's own defaults are those of old runs. These are what a new run gets."""
        return [dict(create_model(m, {}, kind).settings) for m in models for kind in kinds]

    single = [*videoqa.FAMILY.backbones, "lm", *videoqa.FAMILY.methods]
    paired = [*pacs.FAMILY.backbones, "lm", *pacs.FAMILY.methods]
    of_single = defaults(["hga", "hcrn", "mcr+hga", "lm"], "choices", "nextqa", "causal-vidqa")
    of_single += [of_single[0] | sized_settings(count) for count in (100, 10**6)]
    of_paired = defaults(list(pacs.FAMILY.backbones), "pacs")
    of_all = [*of_single, *of_paired, of_single[0] | pretrained.DEFAULTS]
    for title, names, about, rows in (
        (
            "Every model",
            ["probe", *single, *paired],
            f'Where a default "{_VARIES}", it follows the model and the data. A run\'s `run.json` '
            "has the values that it took.",
            _rows(TrainSettings, given=of_all),
        ),
        (
            "`probe`",
            ["probe"],
            "It is fitted on the CPU in one go, and ignores the settings of epochs and optimiser.",
            _rows(ProbeSettings, TrainSettings, defaults(["probe"], "classification")),
        ),
        (
            "Models of one video",
            single,
            "These are {}. A model ignores the settings that name another.",
            _rows(VideoQASettings, TrainSettings, of_single),
        ),
        (
            "`lm`",
            ["lm"],
            "",
            _rows(LMSettings, VideoQASettings, defaults(["lm"], "choices")),
        ),
        ("Models of pairs", paired, "These are {}.", _rows(PacsSettings, TrainSettings, of_paired)),
        (
            "`cfpacr`",
            ["cfpacr"],
            "Naming `fusion`, `alpha`, `beta` or `gamma` selects the paper's form.",
            _rows(CfpacrSettings, PacsSettings, defaults(["cfpacr+late-fusion"], "pacs")),
        ),
    ):
        about = about.format(", ".join(f"`{name}`" for name in names))
        table = Table(header=_SETTING, rows=rows)
        yield Section(title=title, group="models", names=names, about=about, tables=[table])


def _recipes() -> Iterator[Section]:
    for name, path in recipes.BUILT_IN.items():
        rows = []
        for stage, spec in recipes.read_recipe(name).items():
            given = {k: v for k, v in spec.items() if (k, v) != ("extractor", stage)}
            model, tasks = given.pop("model", ""), given.pop("tasks", ["every task"])
            changed = ", ".join(f"`{key}={_text(value)}`" for key, value in given.items())
            rows.append([f"`{stage}`", model, changed, ", ".join(tasks) or "only if named"])
        yield Section(
            title=f"The recipe `{name}`",
            group="recipes",
            names=[name],
            about=path.read_text("utf-8").partition("\n")[0].removeprefix("# "),
            tables=[Table(header=["stage", "model", "settings", "runs for"], rows=rows)],
        )


def _commands() -> Iterator[Section]:
    from reelcache.train.lm import pretrained, tuning
    from reelcache.train.lm.models import LMSettings
    from reelcache.train.pacs.settings import EffectSettings

    taken = dict(LMSettings.parse(pretrained.DEFAULTS | tuning.DEFAULTS, "tune-text"))
    of_lm = _rows(LMSettings, given=[taken | {"lr": _VARIES}])
    for title, name, rows in (
        ("`tune-text`", "tune-text", [r for r in of_lm if r[0].strip("`") in tuning.SETTABLE]),
        ("`debias`", "debias", _rows(EffectSettings)),
        ("A sweep file", "sweep", _rows(SweepFile)),
        ("A row of a sweep", "sweep", _rows(SweepEntry)),
    ):
        table = Table(header=_SETTING, rows=rows)
        yield Section(title=title, group="commands", names=[name], about="", tables=[table])


def _rows(
    owner: type[Settings], base: type[Settings] = Settings, given: Sequence[Mapping[str, Any]] = ()
) -> list[list[str]]:
    """The settings that `owner` adds to `base`. Any `given` values stand for their defaults."""
    rows = []
    for name, field in owner.model_fields.items():
        meaning = _description(owner, name)
        if name in base.model_fields and meaning == _description(base, name):
            continue
        own = _REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        values = {_text(each[name]) for each in given} or {_text(own)}
        default = values.pop() if len(values) == 1 else _VARIES
        if (options := _options(field.annotation)) and "" not in options:
            meaning += f" Values: {', '.join(f'`{option}`' for option in options)}."
        is_value = default not in ("", _VARIES, _REQUIRED)
        rows.append([f"`{name}`", f"`{default}`" if is_value else default, meaning])
    return rows


def _description(owner: type[Settings], name: str) -> str:
    """A subclass that only changes a default keeps the description."""
    found = (_docstrings(each).get(name) for each in owner.__mro__ if issubclass(each, Settings))
    return next(filter(None, found), "")


@cache
def _docstrings(owner: type) -> dict[str, str]:
    [declared] = ast.parse(inspect.getsource(owner)).body
    assert isinstance(declared, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(str(ast.literal_eval(below.value)).split())
        for field, below in pairwise(declared.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _first_line(owner: type) -> str:
    return (owner.__doc__ or "").partition("\n")[0]


def _options(annotation: Any) -> list[str]:
    """The words that a type allows. An empty one stands for numbers."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if annotation in (int, float):
        return [""]
    return [option for each in get_args(annotation) for option in _options(each)]


def _text(value: Any) -> str:
    """As one would write it after `--set`."""
    if value is None or value in ((), [], {}):
        return ""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value)
