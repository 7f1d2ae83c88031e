"""Turns a recipe's specs into stages, each with the identity under which its rows are cached."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_jsonable_python

from reelcache.extract.extractor import Extractor, Pretrained
from reelcache.extract.items import Job, MediaItem, Outcome, Reads
from reelcache.extract.registry import Entry, build_extractor
from reelcache.features.annotations import Per, Text
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_json
from reelcache.features.keys import StageInfo, media_key, text_keys
from reelcache.features.store.legacy.models import marked
from reelcache.features.weights.library import RANDOM, DownloadNeeded, Library, Weights

__all__ = ["Job", "MediaItem", "Outcome", "Stage", "resolve_stages", "stages_without_weights"]


@dataclass(frozen=True)
class Stage:
    name: str
    modalities: tuple[Reads, ...]  # what it reads of an item, itself or through its inputs
    inputs: tuple[str, ...]
    stored_inputs: tuple[str, ...]  # those whose cached row is all that it needs of them
    identity: dict[str, Any]
    fingerprint: str
    recipe: dict[str, Any]
    info: StageInfo
    weights: Weights = field(repr=False)

    @property
    def per(self) -> Per:
        return "text" if "text" in self.modalities else "media"

    def item_key(self, item: MediaItem | Text) -> str:
        """The hash of exactly what it reads of the item."""
        if isinstance(item, Text):
            return text_keys(item.question, [item.candidate])[0]
        key = media_key(self.modalities, item.digests, item.box, *(item.span or ()))
        # An item without the file fails, and must not share that fate through a common key.
        return key or digest_json(["no file", item.id])

    def extractor(self) -> Extractor:
        """Built from the recipe, since a class from a user's file cannot be pickled."""
        return build_extractor(self.name, self.recipe)[1]


def resolve_stages(
    specs: Mapping[str, Mapping[str, Any]],
    revisions: Mapping[str, str] | None = None,
    own_code: bool | Container[str] = True,
) -> dict[str, Stage]:
    """The stages in dependency order, with their weights on disk.

    `revisions` pins hub repositories. Pass `own_code=False` for specs that someone else wrote:
    they may name any Python file as their extractor. Or pass the stages that are the user's own.
    """
    own = {n: own_code if isinstance(own_code, bool) else n in own_code for n in specs}
    parsed = {name: build_extractor(name, spec, own[name]) for name, spec in specs.items()}
    extractors = {name: extractor for name, (_, extractor) in parsed.items()}
    order = _dependency_order(extractors)
    weights = _locate_all(parsed, revisions or {}, own)
    stages: dict[str, Stage] = {}
    for name in order:
        entry, extractor = parsed[name][0], extractors[name].for_weights(weights[name])
        extractor = extractor.for_inputs([extractors[each] for each in extractor.inputs])
        inputs = [stages[input_stage] for input_stage in extractor.inputs]
        identity = _identity(entry, extractor, weights[name], inputs)
        stages[name] = Stage(
            name=name,
            modalities=tuple(sorted({extractor.reads}.union(*(s.modalities for s in inputs)))),
            inputs=extractor.inputs,
            stored_inputs=tuple(n for n in extractor.inputs if not extractors[n].unstored),
            identity=identity,
            fingerprint=digest_json(identity),
            recipe={"extractor": entry.reference, **_portable_settings(extractor, weights[name])},
            info=_info(extractor, weights[name], inputs),
            weights=weights[name],
        )
    return stages


def stages_without_weights(specs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The stages that would have to download something, or could not run. Uses no network."""
    lacking = []
    for name, spec in specs.items():
        try:
            build_extractor(name, spec)[1].locate(Library(name, {}, may_download=False))
        except (DownloadNeeded, UsageError):
            lacking.append(name)
    return lacking


def _dependency_order(extractors: Mapping[str, Extractor]) -> list[str]:
    for name, extractor in extractors.items():
        for each in extractor.inputs:
            if each not in extractors:
                raise UsageError(f"{name}.inputs: {unknown('stage', each, extractors)}")
            if (extractors[each].reads == "text") != (extractor.reads == "text"):
                raise UsageError(f"{name} cannot read {each}: one reads text, the other media.")
        extractor.check_inputs([extractors[each] for each in extractor.inputs])
    try:
        list(TopologicalSorter({n: e.inputs for n, e in extractors.items()}).static_order())
    except CycleError as error:
        raise UsageError(f"Stages read each other: {' -> '.join(error.args[1])}.") from None

    def with_inputs(name: str) -> list[str]:
        return [*(n for each in extractors[name].inputs for n in with_inputs(each)), name]

    # The recipe's own order, wherever the dependencies allow it.
    return list(dict.fromkeys(n for name in extractors for n in with_inputs(name)))


def _locate_all(
    parsed: Mapping[str, tuple[Entry, Extractor]],
    revisions: Mapping[str, str],
    own: Mapping[str, bool],
) -> dict[str, Weights]:
    """Everything that is wrong locally is reported at once, and before any download starts."""
    weights: dict[str, Weights] = {}
    for may_download in (False, True):
        problems = []
        for name, (entry, extractor) in parsed.items():
            if name in weights:
                continue
            library = Library(name, revisions, may_download, entry.alternative, own[name])
            try:
                weights[name] = extractor.locate(library)
            except DownloadNeeded:
                pass
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("\n".join(problems))
    return weights


def _identity(
    entry: Entry, extractor: Extractor, weights: Weights, inputs: list[Stage]
) -> dict[str, Any]:
    """What the fingerprint hashes. Its keys and their meaning must never change."""
    pretrained = isinstance(extractor, Pretrained)
    left_out = {"inputs", *(Pretrained.model_fields if pretrained else ())}
    left_out |= {
        key for key, old in extractor.added_later.items() if getattr(extractor, key) == old
    }
    settings = extractor.model_dump(mode="json", exclude=left_out)
    for key, value in extractor:  # a file that is a setting by itself must be there
        if key in settings and isinstance(value, Path) and not user_path(value).is_dir():
            remembered_digest(user_path(value))
    files = _changed_paths(extractor, _contents)
    identity = {
        "extractor": entry.name,
        "version": extractor.version,
        "settings": {key: files.get(key, value) for key, value in settings.items()},
        "weights": weights.identity(getattr(extractor, "seed", 0)),
        "inputs": [stage.fingerprint for stage in inputs],
    }
    code = {"source": entry.source_digest, "imports": dict(entry.imports)}
    return marked(identity | {key: value for key, value in code.items() if value}, weights)


def _changed_paths(extractor: Extractor, change: Callable[[Path], Any]) -> dict[str, Any]:
    """The settings that hold paths at any depth, as JSON, with `change` applied to each path."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(each) for key, each in value.items()}
        if isinstance(value, set | frozenset) and any(isinstance(each, Path) for each in value):
            value = sorted(value, key=str)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(changed, value))
        return change(user_path(value)) if isinstance(value, Path) else value

    settings = extractor.model_dump()
    return {
        key: to_jsonable_python(new)
        for key, new in changed(settings).items()
        if new != settings[key]
    }


def _contents(path: Path) -> str:
    if not path.is_dir():
        return remembered_digest(path) if path.exists() else str(path)
    files = (file for file in path.rglob("*") if file.is_file())
    return digest_json({f.relative_to(path).as_posix(): remembered_digest(f) for f in files})


def _portable_settings(extractor: Extractor, weights: Weights) -> dict[str, Any]:
    """Settings that mean the same from any working directory."""
    absolute = _changed_paths(extractor, lambda path: str(path.absolute()))
    if isinstance(extractor, Pretrained):
        if extractor.weights not in (None, RANDOM):
            absolute["weights"] = str(user_path(str(extractor.weights)).absolute())
        model = user_path(extractor.model).absolute()
        if model in (weights.folder, *weights.files.values()):  # not a name that a folder shares
            absolute["model"] = str(model)
    return extractor.model_dump(mode="json") | absolute


def _info(extractor: Extractor, weights: Weights, inputs: list[Stage]) -> StageInfo:
    info = StageInfo()
    for stage in inputs:  # class names and random weights carry over to what is made from them
        if "labels" in stage.info:
            info["labels"] = stage.info["labels"]
    if weights.random or any(stage.info.get("random_weights") for stage in inputs):
        info["random_weights"] = True
    if extractor.reads != "text" and "text_config" in weights.json("config.json"):
        info["text_tower"] = True
    if weights.revisions:
        info["revisions"] = dict(weights.revisions)
    return info | cast(StageInfo, extractor.describe(weights))
