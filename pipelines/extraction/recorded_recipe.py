"""Which stages an extraction runs: those that were asked for, or those the dataset recorded.

A store may be anyone's, and a recipe may name Python files. So recorded code runs only if this
user has given it before, which the user's own cache remembers.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.common.digests import cache_folder
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.store.records import Version
from reelcache.features.tasks.interface import Task
from reelcache.pipelines.extraction.plan import recorded_revisions
from reelcache.pipelines.recipes import BUILT_IN, Spec, load_recipe

_DEFAULT_RECIPE = "light"
_PLAIN_VALUE = re.compile(r"(?:[\w\s,\[\]+-]|(?<=\d)\.(?=\d))*")  # names no file and no module


def choose_stages(
    recipe: str | Path | None,
    stages: Sequence[str] | None,
    settings: Mapping[str, Any],
    task: Task,
    before: Version,
    replace: bool,
) -> tuple[dict[str, Stage], dict[str, Any]]:
    """The stages to run, and the call to record with them."""
    recorded = {name: record.recipe for name, record in before.stages.items() if record.recipe}
    earlier = before.call.get("recipe")
    name = _full_name(recipe) if recipe else earlier or _DEFAULT_RECIPE
    is_same_recipe = name == earlier
    is_rerun = bool(recorded) and not (settings or (recipe and (replace or not is_same_recipe)))
    given = dict(before.call.get("settings", {}) if is_rerun else settings)

    if is_rerun and (not recipe or name in BUILT_IN):
        whole = not stages and bool(recipe or before.call.get("whole"))
        specs = _recorded_specs(recorded, before, task, stages)
        if further := [stage for stage in stages or () if stage not in specs]:
            _check_readable(name, recipe)
        if further or (whole and (name in BUILT_IN or _was_given(name))):
            plain = {key: value for key, value in given.items() if _is_harmless(key, value)}
            with suppress(*() if further else (UsageError,)):
                loaded = load_recipe(name, task.name, further, plain)
                specs = {stage: recorded.get(stage, spec) for stage, spec in loaded.items()} | specs
        is_own = all(_was_given(recorded[s]) for s in specs if s in recorded)
    else:
        _check_readable(name, recipe)
        if is_rerun and not all(_is_harmless(key, value) for key, value in given.items()):
            raise UsageError(
                "The dataset's recorded settings name files, which may hold someone else's code. "
                f"If you trust them, give them yourself: {_words(given)}."
            )
        specs, is_own = load_recipe(name, task.name, stages, given), True
        if name in BUILT_IN and earlier in (None, name) and not replace:
            specs = {s: _as_recorded(s, spec, recorded.get(s), given) for s, spec in specs.items()}
    if is_rerun and (given or not recipe):
        taken = f"recipe {earlier} {_words(given)}".strip() if earlier else "settings"
        notify(f"Taking the dataset's recorded {taken}, for {some(specs, 9)}.")

    revisions = recorded_revisions(before.stages.values())
    try:
        resolved = resolve_stages(specs, revisions, own_code=is_own)
    except UsageError as error:
        if not is_rerun or recipe:
            raise
        way_out = f"--recipe {shlex.quote(earlier)} {_words(given)}" if earlier else "--recipe"
        raise UsageError(f"{error} To choose for yourself, give {way_out.strip()}.") from None
    if is_rerun:
        return resolved, before.call | ({"whole": True} if recipe and not stages else {})
    if stages and is_same_recipe:
        given = {**before.call.get("settings", {}), **given}
    whole = not stages or bool(is_same_recipe and before.call.get("whole"))
    given = json.loads(json.dumps(given, default=str))
    _remember([name, *map(list, given.items()), *(stage.recipe for stage in resolved.values())])
    return resolved, {"recipe": name, "settings": given, "whole": whole}


def _full_name(recipe: str | Path) -> str:
    path = user_path(recipe)
    is_name = str(recipe) in BUILT_IN or not (path.suffix or path.is_file())
    return str(recipe) if is_name else str(path.resolve())


def _recorded_specs(
    recorded: Mapping[str, Spec], before: Version, task: Task, stages: Sequence[str] | None
) -> dict[str, Spec]:
    runnable = [name for name in recorded if task.has_text or before.stages[name].per != "text"]
    chosen = [name for name in stages or runnable if name in runnable]
    for name in chosen:  # grows by the inputs of each stage
        for source in before.stages[name].inputs.keys() - {*chosen}:
            if source not in recorded:
                raise unknown("stage", source, recorded)
            chosen.append(source)
    return {name: spec for name, spec in recorded.items() if name in chosen}


def _as_recorded(stage: str, spec: Spec, recorded: Spec | None, given: Mapping[str, Any]) -> Spec:
    """A built-in recipe's defaults may change between releases. A dataset keeps those it had."""
    keys = ("extractor", "model", "weights")
    if not recorded or any(recorded.get(key) != spec.get(key) for key in keys):
        return spec
    plain = {key: value for key, value in recorded.items() if _is_harmless(key, value)}
    typed = {key: value for key, value in spec.items() if key in given or f"{stage}.{key}" in given}
    return spec | plain | typed


def _check_readable(name: str, typed: str | Path | None) -> None:
    if not (typed or name in BUILT_IN or _was_given(name)):
        raise UsageError(
            "The dataset's recipe is a file, which may name someone else's code. "
            f"If you trust it, give it yourself: --recipe {shlex.quote(name)}."
        )


def _is_harmless(key: str, value: Any) -> bool:
    return bool(_PLAIN_VALUE.fullmatch(str(value))) or _was_given([key, value])


def _words(settings: Mapping[str, Any]) -> str:
    values = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in values.items())


def _token(given: Any) -> Path:
    return cache_folder() / "given" / digest_json(given)


def _was_given(given: Any) -> bool:
    with suppress(OSError):
        return _token(given).exists()
    return False


def _remember(everything: Sequence[Any]) -> None:
    with suppress(OSError):
        for token in map(_token, everything):
            token.parent.mkdir(parents=True, exist_ok=True)
            token.touch()
