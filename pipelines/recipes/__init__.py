"""Recipes: YAML files of named stages. The built-in ones lie beside this file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from reelcache.extract.registry import build_extractor, find_extractor
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.settings import Settings, read_yaml
from reelcache.features.weights.library import RANDOM

Spec: TypeAlias = dict[str, Any]

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


class _NoStageError(UsageError):
    pass


class _RecipeFile(Settings):
    extends: str | None = None
    stages: dict[str, Spec | None] = {}  # noqa: RUF012 (pydantic copies defaults)


class _Schedule(Settings):
    """When a stage runs without being named."""

    tasks: tuple[Literal["choices", "pairs", "media"], ...] = ("choices", "pairs", "media")


def load_recipe(
    name_or_file: str | Path,
    task: str,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Spec]:
    """The specs of `stages`, or of those that `task` needs, and of the stages that they read.

    A key of `settings` is `stage.key`, or a bare key for every stage that has such a setting.
    """
    specs = _read(str(name_or_file), Path(), ())
    settings = settings or {}
    for target, changes in _by_stage(settings, specs).items():
        specs[target] = _changed(specs[target], changes)
    schedules = {
        name: _Schedule.parse({"tasks": spec.pop("tasks")} if "tasks" in spec else {}, name)
        for name, spec in specs.items()
    }
    _set_everywhere(settings, specs)
    extractors = {name: build_extractor(name, spec)[1] for name, spec in specs.items()}

    runnable = [name for name in specs if task != "media" or extractors[name].reads != "text"]
    chosen = list(stages or (name for name in runnable if task in schedules[name].tasks))
    for name in chosen:  # grows by the inputs of each stage
        if name not in specs:
            raise unknown("stage", name, specs)
        if name not in runnable:
            raise UsageError(f"The stage {name} reads questions, and this source has none.")
        if lacking := set(extractors[name].inputs) - specs.keys():
            raise UsageError(f"{name} reads {some(lacking)}, which {name_or_file} does not have.")
        chosen += [source for source in extractors[name].inputs if source not in chosen]
    if not chosen:
        raise _NoStageError(f"The recipe {name_or_file} has no stage for this source.")
    return {name: spec for name, spec in specs.items() if name in chosen}


def load_for_any_source(
    name_or_file: str | Path,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Spec]:
    """The specs of `stages`, or of every stage that some task needs."""
    specs: dict[str, Spec] = {}
    for task in ("choices",) if stages else _Schedule().tasks:
        with suppress(_NoStageError):
            specs |= load_recipe(name_or_file, task, stages, settings)
    return specs


def _read(name: str, folder: Path, extending: tuple[Path, ...]) -> dict[str, Spec]:
    path = BUILT_IN.get(name) or (folder / Path(name).expanduser()).resolve()
    if not path.suffix and not path.is_file():
        raise unknown("recipe", name, BUILT_IN)
    if path in extending:
        raise UsageError(f"{path} extends itself.")
    recipe = _RecipeFile.parse(read_yaml(path), str(path))
    specs = _read(recipe.extends, path.parent, (*extending, path)) if recipe.extends else {}
    for stage, spec in recipe.stages.items():
        if spec is None:
            if stage not in specs:
                raise UsageError(f"{path}: the stage {stage} has no settings; check their indent.")
            del specs[stage]
        else:
            inherited = specs.get(stage, {"extractor": stage})
            specs[stage] = _changed(inherited, _anchored(spec, path.parent))
    return specs


def _anchored(spec: Spec, folder: Path) -> Spec:
    """Paths in a recipe file are relative to that file."""
    anchored = dict(spec)
    for key, value in spec.items():
        if not isinstance(value, str):
            continue
        is_path = (
            (key == "weights" and value != RANDOM)
            or (key == "extractor" and ".py:" in value)
            or (key == "model" and value.startswith("."))
            or (not {".", "/"}.isdisjoint(value) and os.path.lexists(folder / value))
        )
        if is_path:
            anchored[key] = str(folder / Path(value).expanduser())
    return anchored


def _changed(spec: Spec, changes: Spec) -> Spec:
    """Settings do not outlive their extractor, nor weights their model."""
    if changes.get("extractor", spec["extractor"]) != spec["extractor"]:
        spec = {key: value for key, value in spec.items() if key == "tasks"}
    elif changes.get("model", spec.get("model")) != spec.get("model"):
        spec = {key: value for key, value in spec.items() if key != "weights"}
    return spec | changes


def _by_stage(settings: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Spec]:
    changes: dict[str, Spec] = {}
    for assignment, value in settings.items():
        stage, dot, key = assignment.rpartition(".")
        if dot and stage not in specs:
            raise unknown("stage", stage, specs)
        if dot:
            changes.setdefault(stage, {})[key] = str(value) if key == "weights" and value else value
    return changes


def _set_everywhere(settings: Mapping[str, Any], specs: dict[str, Spec]) -> None:
    extractors = {name: find_extractor(name, spec).extractor for name, spec in specs.items()}
    known = {key for extractor in extractors.values() for key in extractor.model_fields}
    for key, value in settings.items():
        if "." in key:
            continue
        if key == "model" or key not in known:
            problem = unknown("setting", key, known - {"model"})
            raise UsageError(f"{problem} One stage's setting is written as stage.key=value.")
        for name, spec in specs.items():
            if key in extractors[name].model_fields and f"{name}.{key}" not in settings:
                spec[key] = value
