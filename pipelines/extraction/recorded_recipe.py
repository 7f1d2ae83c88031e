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

from reelcache.extract.registry import find_extractor, with_old_defaults
from reelcache.extract.stages import Stage, resolve_stages
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.progress import notify
from reelcache.features.common.user_code import is_trusted, trust
from reelcache.features.store.records import Version
from reelcache.features.tasks.interface import Task
from reelcache.pipelines import recipes
from reelcache.pipelines.extraction.plan import recorded_revisions
from reelcache.pipelines.recipes import BUILT_IN, Spec

_DEFAULT_RECIPE = "light"
_PLAIN_VALUE = re.compile(r"(?:[\w\s,\[\]+-]|(?<=\d)\.(?=\d))*")  # names no file and no module


def choose_stages(
    recipe: str | Path | None,
    stages: Sequence[str] | None,
    typed: Mapping[str, Any],
    task: Task,
    before: Version,
    replace: bool,
) -> tuple[dict[str, Stage], dict[str, Any]]:
    """The stages to run, and the call to record. The `typed` settings add to the recorded ones."""
    earlier = before.call.get("recipe")
    name = _full_name(recipe) if recipe else earlier or _DEFAULT_RECIPE
    is_fresh = bool(recipe) and (replace or earlier not in (None, name))
    inherited = recipes.without_overruled(
        {} if is_fresh else before.call.get("settings", {}), typed
    )
    trusted = {key: v for key, v in inherited.items() if _is_plain(v) or _was_given([key, v])}
    recorded = {n: r.recipe for n, r in before.stages.items() if r.origin == "extracted"}
    was_whole = not is_fresh and bool(before.call.get("whole"))
    is_whole = was_whole or (not stages and bool(recipe or not recorded))
    # What a later release changed in a recipe reaches a dataset only if it is told to start anew.
    starts_anew = replace and earlier not in (None, name)
    fixed_clips = not starts_anew and _has_fixed_clips(recorded, {**inherited, **typed})

    # A recipe file that is given again is read again. Otherwise the dataset's stages stand.
    if is_fresh or (recipe and name not in BUILT_IN):
        recorded = {}
        if trusted != inherited:
            raise UsageError(
                "The dataset's recorded settings name files, which may hold someone else's code. "
                f"If you trust them, give them yourself: {_words(inherited)}."
            )
    try:
        specs, foreign = _specs(
            name, bool(recipe), recorded, trusted, typed, earlier is None, fixed_clips
        )
        named = {key.partition(".")[0] for key in typed if "." in key}
        in_use = named | (set() if starts_anew else before.stages.keys())
        wanted = list(stages or ()) or [
            *(n for n in recorded if task.has_text or before.stages[n].per != "text"),
            *(n for n in recipes.scheduled(specs, task, in_use) if is_whole or n in named),
        ]
        for stage in wanted:  # grows by the inputs of each recorded stage
            wanted += [n for n in recorded.get(stage, {}).get("inputs", ()) if n not in wanted]
            if stage in recorded and stage not in specs:
                find_extractor(stage, recorded[stage], own_code=False)
        chosen = recipes.select(specs, task, wanted, name)
        for stage in () if is_fresh else chosen.keys() & before.stages.keys():
            chosen[stage] = with_old_defaults(
                stage, chosen[stage], before.stages[stage].recipe, mend=True
            )
        revisions = recorded_revisions(before.stages.values())
        resolved = resolve_stages(chosen, revisions, own_code=chosen.keys() - foreign)
    except UsageError as error:
        if recipe or not earlier or (name in BUILT_IN and trusted == inherited):
            raise
        way_out = f"--recipe {shlex.quote(name)} {_words(inherited)}".strip()
        raise UsageError(f"{error} To choose for yourself, give {way_out}.") from None
    if inherited or (recorded and not recipe):
        taken = f"recipe {earlier} {_words(inherited)}".strip() if earlier else "settings"
        notify(f"Taking the dataset's recorded {taken}, for {some(resolved, 9)}.")

    typed = json.loads(json.dumps(dict(typed), default=str))
    given = [*[name] * bool(recipe), *map(list, typed.items())]
    trust(*map(digest_json, given + [s.recipe for n, s in resolved.items() if n not in foreign]))
    return resolved, {"recipe": name, "settings": inherited | typed, "whole": is_whole}


def _specs(
    name: str,
    is_typed: bool,
    recorded: Mapping[str, Spec],
    inherited: Mapping[str, Any],
    typed: Mapping[str, Any],
    is_unknown: bool,
    fixed_clips: bool,
) -> tuple[dict[str, Spec], set[str]]:
    """Every stage that may run, and those of them that this user has never given."""
    specs: dict[str, Spec] = {}
    if is_typed or name in BUILT_IN or _was_given(name):
        with suppress(*[UsageError] * bool(recorded and not is_typed)):  # the file may be gone
            specs = recipes.read_recipe(name, fixed_clips)
    specs = recipes.with_settings(specs, {**inherited, **typed})
    foreign = set()
    for stage, spec in recorded.items():
        # A recipe's defaults may change between releases. A stage keeps those that it had.
        told = typed if not (is_typed and is_unknown) else _flat(stage, specs.get(stage, {}))
        model = {key: told.get(f"{stage}.{key}", spec.get(key)) for key in ("extractor", "model")}
        if stage in specs and not model.items() <= (dict.fromkeys(model) | spec).items():
            continue
        schedule = specs.pop(stage, {"tasks": []}).get("tasks")
        if not _was_given(spec):
            foreign.add(stage)
        if stage not in foreign or ":" not in str(spec.get("extractor")):
            weights = typed.get(f"{stage}.weights")
            if weights and str(user_path(str(weights)).absolute()) != spec.get("weights"):
                spec = {key: v for key, v in spec.items() if key != "prefix"}  # they have their own
            changed = recipes.with_settings({stage: spec}, typed)[stage]
            specs[stage] = changed | ({} if schedule is None else {"tasks": schedule})
    recipes.check_settings(typed, specs)
    return specs, foreign


def _has_fixed_clips(recorded: Mapping[str, Spec], settings: Mapping[str, Any]) -> bool:
    """Then no stage takes `clips=auto` from a built-in recipe, so that rows last and match."""
    counts = [spec["clips"] for spec in recorded.values() if "clips" in spec]
    given = [value for key, value in settings.items() if key.rpartition(".")[2] == "clips"]
    return bool(counts) and "auto" not in [*counts, *given]


def _flat(stage: str, spec: Spec) -> dict[str, Any]:
    return {f"{stage}.{key}": value for key, value in spec.items()}


def _full_name(recipe: str | Path) -> str:
    path = user_path(recipe)
    is_name = str(recipe) in BUILT_IN or not (path.suffix or path.is_file())
    return str(recipe) if is_name else str(path.resolve())


def _is_plain(value: Any) -> bool:
    return bool(_PLAIN_VALUE.fullmatch(str(value)))


def _was_given(given: Any) -> bool:
    return is_trusted(digest_json(given))


def _words(settings: Mapping[str, Any]) -> str:
    values = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in values.items())
