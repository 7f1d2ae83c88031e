"""Recipes: YAML files of named stages. The built-in ones lie beside this file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from reelcache.extract.registry import build_extractor, find_extractor
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.settings import Settings, read_yaml
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Task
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

    tasks: tuple[str, ...] = tuple(TASKS)

    def includes(self, task: Task) -> bool:
        if lacking := set(self.tasks) - TASKS.keys():
            raise unknown("task", min(lacking), TASKS)
        return task.name in self.tasks or task.like in self.tasks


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
    _check_keys(settings, specs)

    def is_runnable(name: str) -> bool:
        return TASKS[task].has_text or find_extractor(name, specs[name]).extractor.reads != "text"

    def setting(name: str, key: str) -> Any:
        is_bare = f"{name}.{key}" not in settings and key in _setting_names(name, specs[name])
        return settings[key] if is_bare and key in settings else specs[name].get(key)

    scheduled = (name for name in specs if schedules[name].includes(TASKS[task]))
    chosen = list(stages or filter(is_runnable, scheduled))
    for name in chosen:  # grows by the inputs of each stage
        if name not in specs:
            raise unknown("stage", name, specs)
        if not is_runnable(name):
            raise UsageError(f"The stage {name} reads questions, and this source has none.")
        own_keys = _setting_names(name, specs[name])
        specs[name] |= {key: setting(name, key) for key in settings if key in own_keys}
        inputs = build_extractor(name, specs[name])[1].inputs
        if lacking := set(inputs) - specs.keys():
            raise UsageError(f"{name} reads {some(lacking)}, which {name_or_file} does not have.")
        chosen += [source for source in inputs if source not in chosen]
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
    for task in ("choices",) if stages else TASKS:
        with suppress(_NoStageError):
            specs |= load_recipe(name_or_file, task, stages, settings)
    return specs


def _read(name: str, folder: Path, extending: tuple[Path, ...]) -> dict[str, Spec]:
    path = BUILT_IN.get(name) or (folder / user_path(name)).resolve()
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


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Paths in a recipe file are relative to that file, at any depth."""
    if isinstance(value, dict):
        return {
            name: _anchored(each, folder, "nested" if key else name) for name, each in value.items()
        }
    if isinstance(value, list):
        return [_anchored(each, folder, "nested") for each in value]
    is_path = isinstance(value, str) and (
        (key == "weights" and value != RANDOM)
        or (key == "extractor" and ".py:" in value)
        or (key == "model" and value.startswith("."))
        or (key == "nested" and Path(value).suffix and os.path.isfile(folder / value))  # noqa: PTH113
        or (
            key != "nested" and not {".", "/"}.isdisjoint(value) and os.path.lexists(folder / value)
        )
    )
    return str(folder / user_path(value)) if is_path else value


def _changed(spec: Spec, changes: Spec) -> Spec:
    """Settings do not outlive their extractor, nor weights and thresholds their model."""
    if changes.get("extractor", spec["extractor"]) != spec["extractor"]:
        spec = {key: value for key, value in spec.items() if key == "tasks"}
    elif changes.get("model", spec.get("model")) != spec.get("model"):
        spec = {key: value for key, value in spec.items() if key not in ("weights", "min_score")}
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


def _check_keys(settings: Mapping[str, Any], specs: Mapping[str, Spec]) -> None:
    """A mistyped key is refused even in a stage that does not run. A value is not."""
    known = {name: _setting_names(name, spec) for name, spec in specs.items()} if settings else {}
    anywhere = set().union(*known.values()) - {"model"}
    for assignment in settings:
        stage, dot, key = assignment.rpartition(".")
        if not dot and key not in anywhere:
            problem = unknown("setting", key, anywhere)
            raise UsageError(f"{problem} One stage's setting is written as stage.key=value.")
        if dot and known[stage] and key not in {*known[stage], "extractor", "tasks"}:
            raise unknown(f"{stage} setting", key, known[stage])


def _setting_names(name: str, spec: Spec) -> set[str]:
    try:
        return set(find_extractor(name, spec).extractor.model_fields)
    except UsageError:  # it is raised again if the stage runs
        return set()
