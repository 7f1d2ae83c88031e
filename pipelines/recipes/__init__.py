"""Recipes: YAML files of named stages. The built-in ones lie beside this file."""

import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from reelcache.extract.registry import BUILT_IN as EXTRACTORS
from reelcache.extract.registry import build_extractor, find_extractor
from reelcache.features.clips import AUTO_CLIPS, is_auto
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.settings import Settings, read_yaml
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Task
from reelcache.features.weights.library import RANDOM

Spec: TypeAlias = dict[str, Any]

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
_OF_THE_MODEL = ("weights", "prefix", "min_score")
_PREDECESSORS = {"audioclip": "clap"}  # what the built-in recipes once ran in a stage's place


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
    specs = with_settings(read_recipe(name_or_file), settings or {})
    check_settings(settings or {}, specs)
    return select(specs, TASKS[task], stages or scheduled(specs, TASKS[task]), name_or_file)


def load_for_any_source(
    name_or_file: str | Path,
    stages: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Spec]:
    """The specs of `stages`, or of every stage that some task needs."""
    specs = with_settings(read_recipe(name_or_file), settings or {})
    needed = stages or [name for task in TASKS.values() for name in scheduled(specs, task)]
    return load_recipe(name_or_file, "choices", needed, settings)


def read_recipe(name_or_file: str | Path, fixed_clips: bool = False) -> dict[str, Spec]:
    """With `fixed_clips`, a `clips: auto` counts only where one's own file says so."""
    return _read(str(name_or_file), Path(), (), fixed_clips)


def with_settings(specs: Mapping[str, Spec], settings: Mapping[str, Any]) -> dict[str, Spec]:
    """`stage.extractor` makes a stage that is not there. Keys that fit no stage are passed over."""
    by_stage: dict[str, Spec] = {}
    for assignment, value in settings.items():
        stage, _, key = assignment.rpartition(".")
        by_stage.setdefault(stage, {})[key] = str(value) if key == "weights" and value else value
    bare, changed = by_stage.pop("", {}), {}
    for name in {**specs, **{name: own for name, own in by_stage.items() if "extractor" in own}}:
        own = by_stage.get(name, {})
        spec = _changed(specs.get(name) or own, own)
        known = _setting_names(name, spec) - own.keys() if bare else set()
        changed[name] = spec | {key: value for key, value in bare.items() if key in known}
    return changed


def without_overruled(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier settings that still hold beside the later ones."""

    def is_overruled(stage: str, key: str) -> bool:
        owners = ["extractor", *["model"] * (key in _OF_THE_MODEL)] if stage else []
        names = [f"{stage}.{owner}" for owner in owners]
        return key in later or any(n in later and later[n] != earlier.get(n) for n in names)

    kept = (k for k in earlier if k not in later and not is_overruled(*k.rpartition(".")[::2]))
    return {key: earlier[key] for key in kept}


def check_settings(settings: Mapping[str, Any], specs: Mapping[str, Spec]) -> None:
    """A mistyped key is refused even in a stage that does not run. A value is not."""
    known = {name: _setting_names(name, spec) for name, spec in specs.items()} if settings else {}
    anywhere = set().union(*known.values()) - {"model"}
    for assignment in settings:
        stage, dot, key = assignment.rpartition(".")
        if dot and stage not in specs:
            raise UsageError(
                f"{unknown('stage', stage, specs)} To add it, name its extractor too, as in "
                f"--set {stage}.extractor=appearance."
            )
        if not dot and key not in anywhere:
            problem = unknown("setting", key, anywhere)
            raise UsageError(f"{problem} One stage's setting is written as stage.key=value.")
        if dot and known[stage] and key not in {*known[stage], "extractor", "tasks"}:
            raise unknown(f"{stage} setting", key, known[stage])


def scheduled(specs: Mapping[str, Spec], task: Task, in_use: Container[str] = ()) -> list[str]:
    """The stages that run for a task without being named.

    A predecessor that a dataset or a command has `in_use` stays, and stands for its successor
    until that is in use too.
    """
    tasks = {n: {key: spec[key] for key in spec if key == "tasks"} for n, spec in specs.items()}
    names = [name for name in specs if _Schedule.parse(tasks[name], name).includes(task)]
    for new, old in _PREDECESSORS.items():
        if new in names and old in specs and old in in_use:
            names = [name for name in names if name != old and (name != new or new in in_use)]
            names.append(old)
    return [name for name in names if _is_runnable(name, specs[name], task)]


def select(
    specs: Mapping[str, Spec], task: Task, stages: Sequence[str], recipe: str | Path
) -> dict[str, Spec]:
    """The specs of these stages and of those that they read, ready to be built."""
    specs = {n: {k: v for k, v in spec.items() if k != "tasks"} for n, spec in specs.items()}
    chosen = list(stages)
    for name in chosen:  # grows by the inputs of each stage
        if name not in specs:
            owner = next((each for each in BUILT_IN if name in read_recipe(each)), None)
            way_out = f" The recipe {owner} has it: give --recipe {owner}." if owner else ""
            raise UsageError(f"{unknown('stage', name, specs)}{way_out}")
        if not _is_runnable(name, specs[name], task):
            raise UsageError(f"The stage {name} reads questions, and this source has none.")
        inputs = build_extractor(name, specs[name])[1].inputs
        if lacking := set(inputs) - specs.keys():
            raise UsageError(f"{name} reads {some(lacking)}, which {recipe} does not have.")
        chosen += [input_stage for input_stage in inputs if input_stage not in chosen]
    if not chosen:
        raise UsageError(f"The recipe {recipe} has no stage for this source.")
    return {name: spec for name, spec in specs.items() if name in chosen}


def _is_runnable(name: str, spec: Spec, task: Task) -> bool:
    return task.has_text or find_extractor(name, spec).extractor.reads != "text"


def _read(
    name: str, folder: Path, extending: tuple[Path, ...], fixed_clips: bool
) -> dict[str, Spec]:
    path = BUILT_IN.get(name) or (folder / user_path(name)).resolve()
    if not path.suffix and not path.is_file():
        raise unknown("recipe", name, BUILT_IN)
    if path in extending:
        raise UsageError(f"{path} extends itself.")
    recipe = _RecipeFile.parse(read_yaml(path), str(path))
    base = recipe.extends
    specs = _read(base, path.parent, (*extending, path), fixed_clips) if base else {}
    for stage, spec in recipe.stages.items():
        if spec is None:
            if stage not in specs:
                raise UsageError(f"{path}: the stage {stage} has no settings; check their indent.")
            del specs[stage]
        else:
            if fixed_clips and name in BUILT_IN and is_auto(spec):
                spec = spec | {"clips": AUTO_CLIPS}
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
    """Settings do not outlive their extractor, nor weights and thresholds their model.

    `clips: auto` holds for every built-in extractor that takes clips, as stages must agree on it.
    """
    kind = {key: (spec | changes).get(key, "") for key in ("extractor", "model")}
    if is_auto(spec) and str(kind["extractor"]) in EXTRACTORS:
        spec = {key: value for key, value in spec.items() if key != "clips"}
        changes = {"clips": "auto"} | changes if "clips" in _setting_names("", kind) else changes
    if changes.get("extractor", spec["extractor"]) != spec["extractor"]:
        spec = {key: value for key, value in spec.items() if key == "tasks"}
    elif changes.get("model", spec.get("model")) != spec.get("model"):
        spec = {key: value for key, value in spec.items() if key not in _OF_THE_MODEL}
    return spec | changes


def _setting_names(name: str, spec: Spec) -> set[str]:
    try:
        return set(find_extractor(name, spec).extractor.model_fields)
    except UsageError:  # it is raised again if the stage runs
        return set()
