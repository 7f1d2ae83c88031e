"""Turns a recipe's specs into stages, each with the identity under which its rows are cached."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from reelcache.extract.extractor import Extractor, Pretrained
from reelcache.extract.items import Job, MediaItem, Outcome, Reads, item_key
from reelcache.extract.registry import Entry, build_extractor
from reelcache.features.annotations import Per, Text
from reelcache.features.common.digests import remembered_digest
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.hashing import digest_json
from reelcache.features.weights.library import RANDOM, DownloadNeeded, Library, Weights

__all__ = ["Job", "MediaItem", "Outcome", "Stage", "resolve_stages", "stages_without_weights"]


@dataclass(frozen=True)
class Stage:
    name: str
    sources: tuple[Reads, ...]  # what it reads of an item, itself or through its inputs
    inputs: tuple[str, ...]
    stored_inputs: tuple[str, ...]  # those whose cached row is all that it needs of them
    identity: dict[str, Any]
    fingerprint: str
    recipe: dict[str, Any]
    info: dict[str, Any]
    weights: Weights = field(repr=False)

    @property
    def per(self) -> Per:
        return "text" if "text" in self.sources else "media"

    def item_key(self, item: MediaItem | Text) -> str:
        return item_key(item, self.sources)

    def extractor(self) -> Extractor:
        """Built from the recipe, since a class from a user's file cannot be pickled."""
        return build_extractor(self.name, self.recipe)[1]


def resolve_stages(
    specs: Mapping[str, Mapping[str, Any]],
    revisions: Mapping[str, str] | None = None,
    own_code: bool = True,
) -> dict[str, Stage]:
    """The stages in dependency order, with their weights on disk.

    `revisions` pins hub repositories. Pass `own_code=False` for specs that someone else wrote:
    they may name any Python file as their extractor.
    """
    parsed = {name: build_extractor(name, spec, own_code) for name, spec in specs.items()}
    extractors = {name: extractor for name, (_, extractor) in parsed.items()}
    order = _dependency_order(extractors)
    weights = _locate_all(parsed, revisions or {}, own_code)
    stages: dict[str, Stage] = {}
    for name in order:
        entry, extractor = parsed[name]
        inputs = [stages[source] for source in extractor.inputs]
        identity = _identity(entry, extractor, weights[name], inputs)
        stages[name] = Stage(
            name=name,
            sources=tuple(sorted({extractor.reads}.union(*(stage.sources for stage in inputs)))),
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
        for source in extractor.inputs:
            if source not in extractors:
                raise UsageError(f"{name}.inputs: {unknown('stage', source, extractors)}")
            if (extractors[source].reads == "text") != (extractor.reads == "text"):
                raise UsageError(f"{name} cannot read {source}: one reads text, the other media.")
        extractor.check_inputs([extractors[source] for source in extractor.inputs])
    try:
        list(TopologicalSorter({n: e.inputs for n, e in extractors.items()}).static_order())
    except CycleError as error:
        raise UsageError(f"Stages read each other: {' -> '.join(error.args[1])}.") from None

    def with_inputs(name: str) -> list[str]:
        return [*(n for source in extractors[name].inputs for n in with_inputs(source)), name]

    # The recipe's own order, wherever the dependencies allow it.
    return list(dict.fromkeys(n for name in extractors for n in with_inputs(name)))


def _locate_all(
    parsed: Mapping[str, tuple[Entry, Extractor]], revisions: Mapping[str, str], own_code: bool
) -> dict[str, Weights]:
    """Everything that is wrong locally is reported at once, and before any download starts."""
    weights: dict[str, Weights] = {}
    for may_download in (False, True):
        problems = []
        for name, (entry, extractor) in parsed.items():
            if name in weights:
                continue
            library = Library(name, revisions, may_download, entry.alternative, own_code)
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
    pretrained = isinstance(extractor, Pretrained)
    left_out = {"inputs", *(Pretrained.model_fields if pretrained else ())}
    left_out |= {
        key for key, old in extractor.added_later.items() if getattr(extractor, key) == old
    }
    settings = extractor.model_dump(mode="json", exclude=left_out)
    settings |= {
        key: remembered_digest(path) for key, path in _paths(extractor).items() if key in settings
    }
    identity = {
        "extractor": entry.name,
        "version": extractor.version,
        "settings": settings,
        "weights": weights.identity(getattr(extractor, "seed", 0)),
        "inputs": [stage.fingerprint for stage in inputs],
    }
    return identity | ({"source": entry.source_digest} if entry.source_digest else {})


def _paths(extractor: Extractor) -> dict[str, Path]:
    return {key: value.expanduser() for key, value in extractor if isinstance(value, Path)}


def _portable_settings(extractor: Extractor, weights: Weights) -> dict[str, Any]:
    """Settings that mean the same from any working directory."""
    paths = _paths(extractor)
    if isinstance(extractor, Pretrained):
        if extractor.weights not in (None, RANDOM):
            paths["weights"] = Path(str(extractor.weights)).expanduser()
        model = Path(extractor.model).expanduser().absolute()
        if model in (weights.folder, *weights.files.values()):  # not a name that a folder shares
            paths["model"] = model
    absolute = {key: str(path.absolute()) for key, path in paths.items()}
    return extractor.model_dump(mode="json") | absolute


def _info(extractor: Extractor, weights: Weights, inputs: list[Stage]) -> dict[str, Any]:
    info: dict[str, Any] = {}
    for stage in inputs:  # class names and random weights carry over to what is made from them
        info |= {key: stage.info[key] for key in ("labels", "random_weights") if key in stage.info}
    if weights.random:
        info["random_weights"] = True
    if weights.revisions:
        info["revisions"] = dict(weights.revisions)
    return info | extractor.describe(weights)
