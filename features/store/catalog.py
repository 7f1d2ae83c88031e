"""A version's sources as one set of ids, and the keys that follow from them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from reelcache.features.annotations import Annotations, Media, Per, Question, text_ids
from reelcache.features.keys import media_key, text_keys
from reelcache.features.store.records import DIGESTS, Entries, SourceRecord, Version

# The imported stages whose rows tell one video from another. Videos may share tags or captions.
TELLING_STAGES = ("appearance", "motion")


class Catalog:
    """An id that a later source uses for something else gets that source's key as a suffix."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self._media_ids: list[dict[str, str]] = []  # for each source, those that are changed
        self._question_ids: list[dict[str, str]] = []
        self._keys: dict[tuple[str, ...], dict[str, str]] = {}

    @cached_property
    def media(self) -> dict[str, Media]:
        return {id: item for id, (_, item) in self._media.items()}

    @cached_property
    def annotations(self) -> Annotations:
        """As they were read, so a question may lack its split."""
        questions: dict[str, Question] = {}
        media = self.media
        for source, media_ids in zip(self.version.sources, self._media_ids, strict=True):
            self._question_ids.append(renamed := {})
            for id, question in source.decode(Question).items():
                if media_ids:
                    question = question._replace(
                        media=tuple(media_ids.get(m, m) for m in question.media)
                    )
                if (first := questions.get(id)) and first != question._replace(origin=first.origin):
                    renamed[id] = _apart(id, source)
                    question = question._replace(id=renamed[id])
                questions.setdefault(question.id, question)
        if any(source.is_format_1 for source in self.version.sources):  # its merges lost some
            named = {id: Media(id) for q in questions.values() for id in q.media if id not in media}
            media = media | named
        return Annotations(self.version.kind, media, questions)

    @cached_property
    def digests(self) -> Entries:
        return self.table(DIGESTS, "media")

    def folder_of(self, media_id: str) -> str:
        return self._media[media_id][0].videos if media_id in self._media else ""

    def renamed(self, per: Per) -> Iterator[tuple[SourceRecord, dict[str, str]]]:
        """Each source, with the ids that it has to change: of media, or of questions and texts."""
        sources = self.version.sources
        if len(sources) == 1:
            yield sources[0], {}
        elif per == "media":
            yield from zip(sources, self._media_ids if self._media else [], strict=False)
        else:
            questions = self.annotations.questions
            for source, ids in zip(sources, self._question_ids, strict=True):
                texts = {
                    text_id.replace(new, old, 1): text_id
                    for old, new in ids.items()
                    for text_id in text_ids(new, len(questions[new].choices))
                }
                yield source, ids | texts

    def table(self, name: str, per: Per) -> Entries:
        tables = []
        for source, ids in self.renamed(per):
            table = source.table(name)
            if name == DIGESTS and source.part_of:  # it has those of the other splits too
                table = {id: files for id, files in table.items() if id in source.media}
            tables.append({ids.get(id, id): v for id, v in table.items()} if ids else table)
        return tables[0] if len(tables) == 1 else {id: v for t in tables for id, v in t.items()}

    def keys(self, stage: str) -> dict[str, str]:
        """Where each item's row is, if the store has it. Unknown for a file that was never seen."""
        record = self.version.stages[stage]
        if record.lists_keys:
            return self.table(record.tables(stage).stored, record.per)
        modalities = tuple(record.modalities)
        if modalities not in self._keys:
            self._keys[modalities] = (
                keys_of_texts(self.annotations.questions.values())
                if record.per == "text"
                else keys_of_media(modalities, self.media.values(), self.digests)
            )
        return self._keys[modalities]

    def failures(self, stage: str) -> Entries:
        record = self.version.stages[stage]
        return self.table(record.tables(stage).failures, record.per)

    def expected(self, stage: str, ids: Iterable[str]) -> list[str]:
        """Those of the ids that once had their row, so that the lack of it is damage."""
        record, failed = self.version.stages[stage], self.failures(stage)
        stored = self.table(record.tables(stage).stored, record.per)
        by_question = record.per == "text" and record.modalities
        return [
            id
            for id in ids
            if (id in stored or (by_question and id.rpartition("/")[0] in stored))
            and not (record.modalities and id in failed)
        ]

    @cached_property
    def _media(self) -> dict[str, tuple[SourceRecord, Media]]:
        owners: dict[str, tuple[SourceRecord, Media]] = {}
        for source in self.version.sources:
            self._media_ids.append(renamed := {})
            for id, item in source.decode(Media).items():
                if id in owners and not self._is_one_item(*owners[id], source, item):
                    renamed[id] = _apart(id, source)
                    item = item._replace(id=renamed[id])
                owners.setdefault(item.id, (source, item))
        return owners

    def _is_one_item(
        self, one: SourceRecord, first: Media, other: SourceRecord, second: Media
    ) -> bool:
        """Only bytes show that: the files', or else those of imported rows that tell videos apart.

        Without those it must be one path, and neither source may have a row that the other lacks.
        """
        tables = {DIGESTS: True} | {
            record.tables(stage).stored: stage in TELLING_STAGES
            for stage, record in self.version.stages.items()
            if record.lists_keys
        }
        pairs = [
            (one.table(name).get(first.id), other.table(name).get(first.id), is_telling)
            for name, is_telling in tables.items()
        ]
        if any(a and b and is_telling for a, b, is_telling in pairs):
            is_one = all(a == b for a, b, _ in pairs if a and b)
        else:
            is_one = one.videos == other.videos and all(a == b for a, b, _ in pairs)
        return is_one and first == second._replace(path=first.path)


def keys_of_texts(questions: Iterable[Question]) -> dict[str, str]:
    ids, keys = [], []
    for question in questions:
        if question.text:
            ids += text_ids(question.id, len(question.choices))
            keys += text_keys(question.text, question.choices or (None,))
    return dict(zip(ids, keys, strict=True))


def keys_of_media(
    modalities: Sequence[str], media: Iterable[Media], digests: Entries
) -> dict[str, str]:
    keys = (
        (m.id, media_key(modalities, digests.get(m.id, {}), m.box, m.start, m.end)) for m in media
    )
    return {id: key for id, key in keys if key}


def _apart(id: str, source: SourceRecord) -> str:
    return f"{id}~{source.key[:6]}"
