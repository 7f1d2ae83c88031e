"""What a kind of dataset is: how it is read, scored and trained on by default."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelcache.features.annotations import Media, Question, Source
from reelcache.features.common.documents import read_json
from reelcache.features.common.rows import Array
from reelcache.features.datasets.files import find_by_path
from reelcache.features.tables.table import Table, read_table
from reelcache.features.tasks.interface import Task

UNLABELLED = -1  # in the published files

Scores = Sequence[tuple[Question, Array]]


@dataclass
class Request:
    """A source as the user named it."""

    path: Path
    labels: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # ours -> the table's heading
    only: str | None = None  # a large dataset may leave its other splits unread
    needs_answers: bool = True
    header: str | Sequence[str] = ()  # of a text file that has none
    split: str | None = None  # of every row, or what its split cells mean, as 1=train,2=test
    tables: dict[Path, Table] = field(default_factory=dict)

    def table(self, path: Path) -> Table:
        """Read once, however many kinds look at it."""
        if path not in self.tables:
            self.tables[path] = read_table(path, self.columns, self.header)
        return self.tables[path]


class Unit(NamedTuple):
    """What earns one point: usually one question."""

    questions: tuple[Question, ...]
    groups: tuple[str, ...]
    overall: bool = True  # whether it counts towards the overall accuracy


@dataclass(frozen=True)
class DatasetKind:
    """As it stands, this describes one's own table. A published dataset overrides what differs."""

    name: str  # stored with each dataset and run
    task: Task
    title: str = ""  # of a published dataset
    group_order: tuple[str, ...] = ()  # in results; other groups follow by name
    question_sets: tuple[str, ...] = ()  # types that are trained and scored apart, the main first
    takes_labels: bool = False  # whether --labels may give those that the release withholds
    find_files: Callable[[Source], Source] = find_by_path

    @property
    def is_published(self) -> bool:
        """Whether a split's name says which questions it holds."""
        return bool(self.title)

    def read(self, request: Request) -> Source | None:
        """None if the request is for something else."""
        return None

    def defaults(self, method: str | None, backbone: str = "") -> dict[str, Any]:
        """The training settings that a model was published with on this dataset."""
        return {}

    def is_unreleased(self, item: Media) -> bool:
        """Whether the release itself has no video for it, so that its absence is no mistake."""
        return False

    def units(self, questions: Sequence[Question]) -> list[Unit]:
        return [Unit((q,), (q.type,) if q.type else ()) for q in questions]

    def prediction_document(self, scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
        if classes:
            return {q.id: {"prediction": classes[best(s)], "answer": q.label} for q, s in scores}
        return {
            q.id: {"prediction": best(s), "answer": UNLABELLED if q.answer is None else q.answer}
            for q, s in scores
        }

    def write_submission(self, document: Mapping[str, Any], folder: Path, split: str) -> list[Path]:
        """What an evaluation server takes, if that is not the prediction file."""
        return []

    def prediction_entries(self, path: Path) -> Iterator[tuple[str, Any]]:
        """What a prediction file says, by question id."""
        return flattened(read_json(path))


def best(scores: Sequence[float] | Array) -> int:
    return int(np.argmax(scores))


def flattened(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Entries may be nested by the first part of their ids, as {"a": {"b": ...}} for a/b."""
    for key, entry in document.items():
        if isinstance(entry, dict) and entry.keys().isdisjoint(("prediction", "answer")):
            yield from ((f"{key}/{rest}", value) for rest, value in entry.items())
        else:
            yield key, entry
