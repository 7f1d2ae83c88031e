"""From a MODEL such as `mcr+hga` or `cfpacr+my_file.py:MyScorer` to a `Model`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelcache.features.annotations import Kind
from reelcache.features.common.documents import read_bytes
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.folders import user_path
from reelcache.features.common.hashing import digest_bytes
from reelcache.features.common.user_code import run_file, trust
from reelcache.features.datasets import task_of
from reelcache.features.tasks import TASKS
from reelcache.features.tasks.interface import Task
from reelcache.train.lm.models import LM, PairLM
from reelcache.train.model import Family, Model
from reelcache.train.pacs import models as pacs
from reelcache.train.probe.model import PROBE, Probe
from reelcache.train.runs.folder import RunRecord
from reelcache.train.videoqa import models as videoqa

_FAMILIES = {  # by the videos of a question
    videos: replace(family, backbones={**family.backbones, "lm": lm})
    for videos, family, lm in ((1, videoqa.FAMILY, LM), (2, pacs.FAMILY, PairLM))
}
_PARTS = re.compile(r"\+?([\w-]+(?=\+|$)|.+?\.py:\w+|[^+]+)")  # a path may hold a plus


def create_model(
    name: str, values: Mapping[str, Any], kind: Kind, files: Sequence[Path] | None = None
) -> Model:
    """This runs the files that `name` points at, or `files` in their place."""
    task = task_of(kind)
    if task.target is None:
        raise UsageError(
            "This dataset has no questions or labels to train on. Extract a table of them."
        )
    family = _FAMILIES[task.videos]
    if name == PROBE:
        return (family.probe or Probe)(values, kind)
    parts = _PARTS.findall(name)
    method = parts.pop(0) if len(parts) > 1 and parts[0] in family.methods else None
    built_in = [part for part in parts if ".py:" not in part]
    if not parts or any(part not in family.backbones for part in built_in):
        raise _no_such_model(name, task)
    if files is not None and len(files) != len(parts) - len(built_in):
        raise UsageError(f"The run's record of its code does not match its model, {name}.")
    paths = iter(code_files(name) if files is None else files)
    backbones = [
        family.backbones.get(part) or _load_class(next(paths), part.rpartition(":")[2], family)
        for part in parts
    ]
    return family.create(method, backbones, values, kind)


def restore_model(record: RunRecord, files: Sequence[Path] | None = None) -> Model:
    """A run's model. A setting that came after the run has its class's default, not a recipe's."""
    model = create_model(record.model, record.settings, record.kind, files)
    model.settings = model.settings.parse(record.settings, "the run's")
    model.classes = record.classes
    return model


def code_files(name: str) -> list[Path]:
    """The user's own files that a MODEL names."""
    parts = _PARTS.findall(name)
    return [user_path(part.rpartition(":")[0]) for part in parts if ".py:" in part]


def with_files_in(folder: Path, name: str) -> str:
    """MODEL with its relative paths taken from `folder`."""
    parts = _PARTS.findall(name)
    return "+".join(str(folder / user_path(p)) if ".py:" in p else p for p in parts)


def _model_names(task: Task) -> list[str]:
    family = _FAMILIES[task.videos]
    wrapped = [f"{method}+{name}" for method in family.methods for name in family.backbones]
    return [PROBE, *family.backbones, *wrapped]


def _no_such_model(name: str, task: Task) -> UsageError:
    for other in TASKS.values():
        if other.videos != task.videos and name in _model_names(other):
            return UsageError(
                f"{name} answers {other.description}, but this dataset holds {task.description}. "
                f"Use one of: {', '.join(_model_names(task))}."
            )
    hint = unknown("model", name, _model_names(task))
    return UsageError(f"{hint} Your own backbone is written FILE.py:CLASS.")


def _load_class(file: Path, class_name: str, family: Family) -> type[Any]:
    source = read_bytes(file)
    try:
        module = run_file(file.absolute(), source)
    except Exception as error:
        raise UsageError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    trust(digest_bytes(source))
    base = family.backbone_type
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if class_name not in classes:
        kind = f"subclass of {base.__module__}.{base.__name__} in {file} named"
        raise unknown(kind, class_name, classes)
    return classes[class_name]
