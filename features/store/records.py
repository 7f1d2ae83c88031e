"""A version of a dataset: what its sources said, and its stages. It lists no extracted rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from reelcache.features.annotations import Annotations, Kind, Media, Per, Question
from reelcache.features.common.heap import collector_paused
from reelcache.features.keys import StageInfo

Entries: TypeAlias = dict[str, Any]  # by id. Shared between versions, so never changed in place
Annotation = TypeVar("Annotation", Media, Question)

# A source's tables. Each stage has more, which `StageRecord` names.
MEDIA, QUESTIONS = "media", "questions"  # by field name, without what is at its default
PATHS, ORIGINS = "paths", "origins"  # kept apart, since a move changes nothing that a source says
DIGESTS = "digests"  # of an item's files, by role
UNOPENED = "unopened"  # the media whose files only reelcache 0.1 has seen, which misread some
ROLES = ("video", "image", "audio")
_STORED_AS = {"per": "reads", "modalities": "sources"}
_APART = {Media: ("path", PATHS, MEDIA), Question: ("origin", ORIGINS, QUESTIONS)}


def past_table(table: str) -> str:
    """Where the earlier values of a table's changed entries are kept, oldest first."""
    return f"past/{table}"


class StageTables(NamedTuple):
    stored: str  # the ids that got their rows: with their keys, unless those can be worked out
    failures: str


@dataclass(frozen=True)
class StageRecord:
    fingerprint: str
    identity: dict[str, Any]  # what was hashed
    per: Per
    inputs: dict[str, str] = field(default_factory=dict)  # stage -> fingerprint
    recipe: dict[str, Any] = field(default_factory=dict)  # how to build the stage again
    info: StageInfo = field(default_factory=StageInfo)
    modalities: list[str] = field(default_factory=list)  # what its keys hash, where that is known

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        names = {key: name for name, key in _STORED_AS.items()}
        return cls(**{names.get(key, key): value for key, value in stored.items()})

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self).items()
        return {_STORED_AS.get(n, n): value for n, value in fields if value or n != "modalities"}

    @property
    def origin(self) -> Literal["extracted", "imported"]:
        return "extracted" if self.recipe else "imported"

    @property
    def sources(self) -> list[str]:
        return self.modalities

    @property
    def lists_keys(self) -> bool:
        """Whether a table has its keys, since they do not follow from annotations and digests."""
        return not self.modalities

    def tables(self, stage: str) -> StageTables:
        kinds = ("keys" if self.lists_keys else "stored", "failures")
        return StageTables(*(f"{kind}/{stage}/{self.fingerprint}" for kind in kinds))


class _Table:
    """A source's table as its attribute of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, source: "SourceRecord", owner: type) -> Entries:
        return source.table(self._name)

    def __set__(self, source: "SourceRecord", entries: Entries) -> None:
        source.tables[self._name] = entries


@dataclass
class SourceRecord:
    """One source's annotations as they were read. Tables are read when first used."""

    kind: Kind
    path: str = ""  # of the source; empty if unknown
    videos: str = ""
    key: str = ""  # empty unless the source came by --add
    history: list[str] = field(default_factory=list)  # a digest for each edit, oldest first
    is_format_1: bool = False  # so it may be several files, and has no path
    is_partial: bool = False  # a copy of some splits
    tables: dict[str, Entries] = field(default_factory=dict)
    read: Callable[[str], Entries] | None = None  # gives the tables that `tables` lacks
    media, paths, digests, unopened, questions, origins = (_Table() for _ in range(6))

    @classmethod
    def of(cls, annotations: Annotations, path: str = "", videos: str = "") -> Self:
        tables = _encode(Media, annotations.media.values())
        tables |= _encode(Question, annotations.questions.values())
        return cls(annotations.kind, path, videos, tables=tables)

    def table(self, name: str) -> Entries:
        if name not in self.tables:
            self.tables[name] = self.read(name) if self.read else {}
        return self.tables[name]

    @property
    def is_listing(self) -> bool:
        """Whether it is a folder's own list of files, rather than what someone wrote about them."""
        if not self.path:
            return not self.questions
        return Path(self.path).is_dir() and not self.origins

    @collector_paused()
    def decode(self, kind: type[Annotation]) -> dict[str, Annotation]:
        """Fields that a later version has added are passed over."""
        field_apart, table_apart, table = _APART[kind]
        apart, known = self.table(table_apart), frozenset(kind._fields)
        decoded = {}
        for id, entry in self.table(table).items():
            fields: Entries = {
                k: tuple(v) if type(v) is list else v for k, v in entry.items() if k in known
            }
            fields[field_apart] = apart.get(id, "")
            decoded[id] = kind(id, **fields)
        return decoded

    def says_the_same(self, other: "SourceRecord") -> bool:
        return (self.kind, self.media, self.questions) == (other.kind, other.media, other.questions)

    def values(self, table: str, id: str) -> list[Any]:
        """An entry's history. It ends in None if the entry had a value and has lost it."""
        past, value = self.table(past_table(table)).get(id, []), self.table(table).get(id)
        return [*past, value] if past or value else []

    def set_values(self, table: str, histories: Mapping[str, list[Any]]) -> None:
        values, pasts = dict(self.table(table)), dict(self.table(past_table(table)))
        for id, (*past, value) in histories.items():
            values[id] = value
            if past:
                pasts[id] = past
        self.tables[table] = {id: value for id, value in values.items() if value}
        self.tables[past_table(table)] = pasts


@dataclass
class Version:
    sources: list[SourceRecord] = field(default_factory=list)
    stages: dict[str, StageRecord] = field(default_factory=dict)
    histories: dict[str, list[str]] = field(default_factory=dict)  # each stage's fingerprints
    call: dict[str, Any] = field(default_factory=dict)  # the recipe and settings, as last given

    @property
    def kind(self) -> Kind:
        return next((source.kind for source in self.sources if source.kind != "media"), "media")

    def table_names(self) -> list[str]:
        names = [MEDIA, PATHS, DIGESTS, past_table(DIGESTS), UNOPENED, QUESTIONS, ORIGINS]
        for stage, record in self.stages.items():
            tables = record.tables(stage)
            names += tables if record.modalities else [*tables, past_table(tables.stored)]
        return names

    def drop_orphaned_stages(self) -> list[str]:
        """Remove the stages that were computed from a stage which now has other settings."""
        dropped: list[str] = []
        current = {stage: record.fingerprint for stage, record in self.stages.items()}
        while orphans := [
            stage
            for stage, record in self.stages.items()
            if any(n in dropped or current.get(n, f) != f for n, f in record.inputs.items())
        ]:
            self.stages = {n: record for n, record in self.stages.items() if n not in orphans}
            dropped += orphans
        return dropped


def _encode(kind: type[Annotation], items: Iterable[Annotation]) -> dict[str, Entries]:
    field_apart, table_apart, table = _APART[kind]
    defaults: Mapping[str, Any] = kind._field_defaults
    fields = [
        (position, name, defaults.get(name, ...))
        for position, name in enumerate(kind._fields)
        if name not in ("id", field_apart)
    ]
    entries, apart = {}, {}
    for item in items:
        entries[item.id] = {
            name: list(value) if type(value) is tuple else value
            for position, name, default in fields
            if (value := item[position]) != default
        }
        if place := getattr(item, field_apart):
            apart[item.id] = place
    return {table: entries, table_apart: apart}
