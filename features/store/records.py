"""A version of a dataset: what its sources said, and its stages. It lists no extracted rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from reelcache.features.annotations import Annotations, Kind, Media, Per, Question, text_ids
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.heap import collector_paused
from reelcache.features.keys import StageInfo

Entries: TypeAlias = dict[str, Any]  # by id. Shared between versions, so never changed in place
Annotation = TypeVar("Annotation", Media, Question)

# A source's tables. Each stage has more, which `StageRecord` names.
MEDIA, QUESTIONS = "media", "questions"  # by field name, without what is at its default
PATHS, ORIGINS = "paths", "origins"  # kept apart, since a move changes nothing that a source says
OTHERS = "others"  # a table's other columns, on which nothing here depends
DIGESTS = "digests"  # of an item's files, by role
OPENED = "opened"  # the items whose rows of an earlier release have been checked
_STORED_AS = {"per": "reads", "modalities": "sources"}
_APART = {Media: ("path", PATHS, MEDIA), Question: ("origin", ORIGINS, QUESTIONS)}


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


@dataclass(eq=False)
class SourceRecord:
    """One source's annotations as they were read. Tables are read when first used."""

    kind: Kind
    name: str = ""  # what --source gave, or else its path
    path: str = ""
    videos: str = ""
    key: str = ""  # lasts when it moves. Empty for a dataset's first source, unless added or named
    part_of: str = ""  # in a copy of some splits, what the whole `said`
    is_format_1: bool = False  # so it may be several files
    is_disputed: bool = False  # by the versions that were merged. Never stored
    tables: dict[str, Entries] = field(default_factory=dict)
    read: Callable[[str], Entries] | None = None  # gives the tables that `tables` lacks
    media, paths, digests, opened, questions, origins, others = (_Table() for _ in range(7))

    @classmethod
    def of(cls, annotations: Annotations, name: str = "", path: str = "", videos: str = "") -> Self:
        tables = _encode(Media, annotations.media.values())
        tables |= _encode(Question, annotations.questions.values())
        return cls(annotations.kind, name, path, videos, tables=tables)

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

    @property
    def said(self) -> str:
        """The digest of its annotations."""
        return self.part_of or digest_json([self.key, self.kind, self.media, self.questions])[:16]

    def says_the_same(self, other: "SourceRecord") -> bool:
        if self.part_of or other.part_of:
            return self.said == other.said
        return (self.kind, self.media, self.questions) == (other.kind, other.media, other.questions)

    def ids(self, per: Per) -> list[str]:
        """Those of its media, or of its questions and their texts."""
        if per == "media":
            return list(self.media)
        entries = self.questions.items()
        return [i for id, q in entries for i in (id, *text_ids(id, len(q.get("choices", ()))))]

    def take_outcomes(self, earlier: Sequence["SourceRecord"], version: "Version") -> None:
        """Keep what the stages made of the items that have not changed. Later records prevail."""
        stale = [(old, outdated_ids(old, self)) for old in earlier]
        for name, per in version.outcome_tables().items():
            entries = ((old.table(name).items(), ids[per]) for old, ids in stale)
            self.tables[name] = {i: v for pairs, ids in entries for i, v in pairs if i not in ids}


@dataclass
class Version:
    sources: list[SourceRecord] = field(default_factory=list)
    stages: dict[str, StageRecord] = field(default_factory=dict)
    left_out: dict[str, StageRecord] = field(default_factory=dict)  # of a copy, and not dropped
    call: dict[str, Any] = field(default_factory=dict)  # the recipe and settings, for reruns

    @property
    def kind(self) -> Kind:
        return next((source.kind for source in self.sources if source.kind != "media"), "media")

    def named_sources(self) -> dict[str, SourceRecord]:
        """By what `--source` takes. Those that share a name are numbered."""
        totals, counts, named = Counter(s.name for s in self.sources), Counter[str](), {}
        for source in self.sources:
            counts[name := source.name] += 1
            named[name if name and totals[name] == 1 else f"{name}#{counts[name]}"] = source
        return named

    def outcome_tables(self) -> dict[str, Per]:
        """The tables whose entries hold only for the bytes and words that they were made from."""
        names = {n: r.per for stage, r in self.stages.items() for n in r.tables(stage)}
        return {OPENED: "media", **names}

    def table_names(self) -> list[str]:
        return [MEDIA, PATHS, DIGESTS, QUESTIONS, ORIGINS, OTHERS, *self.outcome_tables()]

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


def outdated_ids(before: SourceRecord, after: SourceRecord) -> dict[Per, set[str]]:
    """By what a stage reads, the ids whose rows in `before` do not hold for `after`."""
    media, digests, questions = after.media, after.digests, after.questions
    media_ids = {id for id, files in before.digests.items() if files != digests.get(id)}
    for id, entry in () if before.media is media else before.media.items():
        if id not in media or entry | {"labels": ()} != media[id] | {"labels": ()}:
            media_ids.add(id)
    texts: set[str] = set()
    for id, entry in () if before.questions is questions else before.questions.items():
        now, choices = questions.get(id, {}), entry.get("choices", ())
        if now.get("text") != entry["text"] or now.get("choices", ()) != choices:
            texts.update([id, *text_ids(id, len(choices))])
    return {"media": media_ids, "text": texts}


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
