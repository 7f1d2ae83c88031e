"""What a dataset says about its media and questions, whichever files it came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = str  # a published dataset's name, or for one's own data its task's
Per: TypeAlias = Literal["media", "text"]  # what a stage or an input has one row for
Box: TypeAlias = tuple[float, float, float, float]  # x0, y0, x1, y1 as fractions of the frame


class Media(NamedTuple):
    """A video or a sound, or a segment of one."""

    id: str
    path: str = ""  # relative to the folder of videos, with forward slashes
    box: Box | None = None  # the annotated object, on the middle frame
    labels: tuple[str, ...] = ()  # PACS: the object's materials, in the published order
    start: float | None = None  # a segment's edges, in seconds from the start of the file
    end: float | None = None


class Text(NamedTuple):
    """What a text stage reads: a question, with one of its candidates if it has any."""

    id: str
    question: str
    candidate: str | None = None

    @property
    def joined(self) -> str:
        """The string that stored character offsets refer to."""
        return self.question if self.candidate is None else f"{self.question} {self.candidate}"


class Question(NamedTuple):
    """One row of a dataset: what is asked about one video or two, and the right answer."""

    id: str  # unique in the dataset; the official key where there is one
    split: str  # "train", "val" or "test"
    text: str  # empty where the task asks nothing in words
    media: tuple[str, ...]  # one id, or the two objects in order
    choices: tuple[str, ...] = ()  # empty for a pair
    answer: int | None = None  # indexes `choices`, or `media` for a pair; None if unlabelled
    type: str = ""
    origin: str = ""  # the name of the file that it came from
    group: str = ""  # questions of one group stay on one side of every split that we make
    label: str = ""  # the class or the open answer; `Task.numbered` makes an `answer` of it
    labels: tuple[str, ...] | None = None  # several at once, sorted; None if unlabelled
    target: float | None = None  # a number to predict
    fold: str = ""  # its published fold

    @property
    def is_labelled(self) -> bool:
        return bool(self.label) or (self.answer, self.labels, self.target) != (None, None, None)

    @property
    def texts(self) -> list[Text]:
        ids, candidates = text_ids(self.id, len(self.choices)), self.choices or (None,)
        return [Text(id, self.text, text) for id, text in zip(ids, candidates, strict=True)]

    def cells(self, media: Mapping[str, Media]) -> dict[str, Any]:
        """The row under the names of a table's columns, without what is empty."""
        cells: dict[str, Any] = {}
        for suffix, id in zip(("", "2"), self.media, strict=False):
            item = media[id]
            own = {"video": id, "start": item.start, "end": item.end, "box": item.box}
            cells |= {name + suffix: value for name, value in own.items()}
        cells |= {"question": self.text, "choices": self.choices or None}
        for name in ("answer", "label", "labels", "target", "split", "fold", "group", "type"):
            cells[name] = getattr(self, name)
        return {name: value for name, value in cells.items() if value not in (None, "")}


def text_ids(question_id: str, choice_count: int) -> list[str]:
    """A question has one text for each candidate, or a single one if it has none."""
    return [f"{question_id}/{i}" for i in range(choice_count)] or [question_id]


@dataclass(frozen=True)
class Annotations:
    kind: Kind
    media: Mapping[str, Media]  # by id
    questions: Mapping[str, Question] = field(default_factory=dict)  # by id, in file order

    def split(self, name: str) -> list[Question]:
        return [question for question in self.questions.values() if question.split == name]

    def unlisted(self) -> list[Question]:
        """An empty row for each item that no row names."""
        listed = {id for question in self.questions.values() for id in question.media}
        return [Question(id, "", "", (id,)) for id in self.media if id not in listed]

    def texts(self) -> Iterator[Text]:
        for question in self.questions.values():
            yield from question.texts if question.text else ()


@dataclass(frozen=True)
class MediaFiles:
    """Where one item's bytes lie on this machine. PACS also publishes frames and sound apart."""

    video: Path | None = None  # any media file, also one with sound alone
    image: Path | None = None  # the clean middle frame
    audio: Path | None = None


@dataclass(frozen=True)
class Source:
    """Annotations, and the files that were found for them. Ids without a file are left out."""

    annotations: Annotations
    files: Mapping[str, MediaFiles]
    videos: Path  # the folder that `Media.path` is relative to
    notes: tuple[str, ...] = ()  # what the user should hear, such as a split that we made
    columns: tuple[tuple[str, str], ...] = ()  # ours, with the heading that it was read from
    # What else its tables say, by the id of a question, or of an item if there are no questions.
    others: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    embeds_media: bool = False  # as bytes in a table
