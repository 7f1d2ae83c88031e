"""A run's folder and its result, as docs/internals/runs.md has them. Imports without torch."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NotRequired, Self, cast
from urllib.parse import quote

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from reelcache.features.annotations import Kind
from reelcache.features.common.documents import read_json, write_csv
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.progress import notify
from reelcache.features.store import Dataset, StageRecord, Store
from reelcache.features.store.storage import LocalStorage
from reelcache.features.tasks import metric_of
from reelcache.features.tasks.interface import Figures, Predictions
from reelcache.train.scored import Estimate, Gain, Scored

BLENDED = " blended with a probe"  # ends a blend's name


class Overlap(TypedDict, total=False):
    """The reported questions that training has seen in some way, and the metric of the others."""

    count: int
    accuracy_without: float | None  # each metric under its name
    map_without: float | None
    mae_without: float | None
    interval_without: list[float]
    stage: str  # of near copies: the features that were compared,
    examples: dict[str, str]  # and for a few reported items, the training item


class Mistake(TypedDict):
    id: str
    label: Any  # as `Task.truth` gives it
    prediction: Any


class ObjectVerdict(TypedDict):
    slot: int  # the object's row in the objects stage
    label: str
    causal: bool | None  # None if undecided
    probability: float


class Explanation(TypedDict, total=False):
    """How one question was answered."""

    objects: list[ObjectVerdict]  # MCR
    keywords: list[list[list[int]]]  # MCR: for each choice, character ranges in its own text
    clips: list[bool]  # IGV: whether each was kept
    tau: float  # CF-PACR, as are these scores of the choices:
    visual: list[float]
    audiovisual: list[float]
    factual: list[float]
    counterfactual: list[float]
    debiased: list[float]


class Result(Figures, total=False):
    model: str
    seed: int
    split: str
    epoch: int
    selected_on: str
    trained_on: str
    dropped: dict[str, int]  # by split
    warnings: list[str]
    group_intervals: dict[str, list[float]]
    splits: dict[str, "Result"]  # the figures of those that are not reported
    overlap: Overlap  # by a video's bytes, or a group
    near_copies: Overlap

    baselines: dict[str, float]
    over_probe: Gain
    over_zero_shot: Gain
    verdict: str

    # Of cross-validation.
    folds: int
    by_fold: dict[str, float]
    likely_wrong_labels: list[Mistake]  # the surest first

    # Over several seeds.
    deviation: float | None
    runs: list["Result"]

    # Of a blend.
    blend: dict[str, float]  # the weights
    alone: Estimate  # without the probe

    # Of CF-PACR, and of PACS's materials.
    form: str
    tau: float
    without_cf: Estimate
    backbone: Estimate
    gain: Gain
    macro_accuracy: float
    any_material_accuracy: float


def headline(result: Result) -> float | None:
    """The value of the task's metric. None if the split has no labels."""
    value = result.get(metric_of(result).name)
    return value if isinstance(value, int | float) else None


def title(result: Result, name: str | None = None) -> str:
    """What the figures belong to. `name` stands in for the model's own."""
    form = f" (form={result['form']})" if "form" in result else ""
    blended = BLENDED if result["model"].endswith(BLENDED) else ""
    return (name or result["model"].removesuffix(BLENDED)) + form + blended


FORMAT = 2
RECORD = "run.json"
METRICS = "metrics.json"
RESULT = "result.json"  # written last: a run that has it is finished
ANALYSIS = "analysis.json"
EXPLANATIONS = "explanations.json"
MISTAKES = "mistakes.csv"
RIVALS = ("zero-shot", "probe")  # the answers of each are kept in NAME.json
PROBE_INPUTS = "probe:"  # starts the names of a blend's further inputs
CHECKPOINTS = "checkpoints"
PREDICTIONS = "predictions"
_SEED_FOLDER = re.compile(r"seed-(\d+)")


class Epoch(TypedDict):
    epoch: int  # from 1
    lr: float
    loss: float
    losses: dict[str, float]
    accuracy: float | None  # `Task.merit`, on the rows that choose the epoch
    seconds: float
    data_wait_seconds: float
    bfloat16: NotRequired[bool]  # only where it was asked for: whether it was kept


_HISTORY = TypeAdapter(list[Epoch])
_Stage = Annotated[
    StageRecord,
    BeforeValidator(lambda value: StageRecord.from_json(value) if type(value) is dict else value),
    PlainSerializer(StageRecord.to_json),
]


class RunRecord(BaseModel):
    """What a run is. It is written before the first step and never changed."""

    format: int = FORMAT
    model: str
    code: list[tuple[str, str]]  # the path and digest of each of the user's own files
    settings: dict[str, Any]
    named: list[str] | None = None  # the settings that the user gave; format 1 does not say
    kind: Kind
    classes: tuple[str, ...] = ()  # what the scores are over, if questions bring no candidates
    store: str
    dataset: str
    pin: dict[str, Any]
    data_digest: str  # of the questions, and of the rows that they read
    trained_on: str
    selected_on: str
    missing: dict[str, dict[str, str]]  # stage, id and reason, for the questions that were skipped
    stages: dict[str, _Stage]
    arrays: list[str]  # "stage.array", for each array of those stages
    upstream: dict[str, _Stage]  # further stages that those were computed from
    scoring_stages: list[str]  # those needed to answer; the others only train and explain
    shapes: dict[str, tuple[int, ...]]
    versions: dict[str, str]


class Run:
    """Reading a run never runs code and never writes."""

    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.folder, self.record = folder, record
        self.model, self.settings, self.kind = record.model, record.settings, record.kind
        self.store, self.dataset, self.pin = record.store, record.dataset, record.pin
        self.stages, self.scoring_stages = record.stages, record.scoring_stages

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """The run in `folder`, or the first of its seeds."""
        first, *others = cls.open_all(folder)
        if others:
            notify(f"{folder} holds {len(others) + 1} seeds; using {first.folder.name}.")
        return first

    @classmethod
    def open_all(cls, folder: str | Path) -> list[Self]:
        folders = run_folders(Path(folder))
        if not folders:
            raise UsageError(f"There is no run at {folder}. `reelcache train --out` makes one.")
        return [cls(found, _read_record(found / RECORD)) for found in folders]

    def with_text_model(self, location: str | Path | None) -> Self:
        """The same run, for which `lm`'s files lie elsewhere now. Loading still checks them."""
        if location is None:
            return self
        if "lm" not in self.settings:
            raise UsageError(f"{self.model} has no text model, so --set lm= has no use.")
        settings = self.settings | {"lm": str(location)}
        return type(self)(self.folder, self.record.model_copy(update={"settings": settings}))

    def open_dataset(self, store: str | Path | None = None) -> Dataset:
        """The very rows that the run read. `store` says where they lie now."""
        if store is None and not Store(self.store).exists():
            raise UsageError(f"The run's store is not at {self.store}. Name it with --store.")
        return Store.open(store or self.store).dataset(self.dataset, self.pin)

    @property
    def history(self) -> list[Epoch]:
        try:
            return _HISTORY.validate_python(self._optional(METRICS).get("epochs", []))
        except ValidationError:
            raise UsageError(f"{self.folder / METRICS} is damaged. Copy the run again.") from None

    @property
    def is_finished(self) -> bool:
        return (self.folder / RESULT).exists()

    @property
    def names(self) -> Result:
        """What a result says of whose it is."""
        is_blend = any(name.startswith(PROBE_INPUTS) for name in self.record.shapes)
        names: Result = {"model": self.model + BLENDED * is_blend}
        if self.model.startswith("cfpacr+"):
            names["form"] = self.settings.get("form", "paper")
        return names

    @property
    def result(self) -> Result:
        if not self.is_finished:
            raise UsageError(f"{self.folder} is unfinished. Its `train` command resumes it.")
        stored = cast(Result, read_json(self.folder / RESULT))
        result = stored | self.names
        if "verdict" in stored:  # before version 0.3, it named neither a blend nor a form
            result["verdict"] = stored["verdict"].replace(title(stored), title(result), 1)
        return result

    @cached_property
    def analysis(self) -> dict[str, Any]:
        return self._optional(ANALYSIS)

    @cached_property
    def explanations(self) -> dict[str, Explanation]:
        return self._optional(EXPLANATIONS)

    @property
    def rival_predictions(self) -> dict[str, Predictions]:
        """By name, the answers of the models that were set beside this one."""
        return {name: said for name in RIVALS if (said := self._optional(f"{name}.json"))}

    def scored(self, split: str | None = None) -> Scored:
        """Each question's scores, by default on the reported split."""
        known = [self.result["split"], *self.result["splits"]]
        if split is not None and split not in known:
            raise unknown("scored split", split, known)
        path = self.folder / scores_file(split or known[0])
        try:
            return Scored.from_json(read_json(path))
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"{path} is damaged. Copy the run again.") from None

    @property
    def weights_path(self) -> Path:
        """The checkpoint of the best epoch so far."""
        if not self.history:
            raise UsageError(f"{self.folder} has not finished an epoch, so it has no checkpoint.")
        return self.folder / weights_file(best_epoch(self.history))

    def write_bytes(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all. A link in its place is replaced, not followed."""
        LocalStorage(self.folder).write(name, [data])

    def write_predictions(self, scored: Scored, split: str) -> None:
        with TemporaryDirectory() as scratch:
            for path in scored.write_predictions(Path(scratch), split):
                self.write_bytes(f"{PREDICTIONS}/{path.name}", path.read_bytes())

    def write_mistakes(self, rows: Iterable[Sequence[object]]) -> None:
        with TemporaryDirectory() as scratch:
            write_csv(Path(scratch, MISTAKES), ("id", "video", "label", "prediction"), rows)
            self.write_bytes(MISTAKES, Path(scratch, MISTAKES).read_bytes())

    def write(self, name: str, document: Mapping[str, Any], indent: int | None = 1) -> None:
        text = json.dumps(document, indent=indent, allow_nan=False, default=np.ndarray.tolist)
        self.write_bytes(name, text.encode())

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}


def run_folders(folder: Path) -> list[Path]:
    """`folder` if it is a run, or else the runs of its seeds."""
    if (folder / RECORD).exists():
        return [folder]
    matches = (_SEED_FOLDER.fullmatch(path.parent.name) for path in folder.glob(f"*/{RECORD}"))
    return [seed_folder(folder, seed) for seed in sorted(int(m[1]) for m in matches if m)]


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def scores_file(split: str) -> str:
    return f"scores/{quote(split, safe='')}.json"


def weights_file(epoch: int) -> str:
    return f"{CHECKPOINTS}/epoch-{epoch:03d}.safetensors"


def best_epoch(history: Sequence[Epoch]) -> int:
    """Ties go to the later epoch, so without selection rows this is the last."""
    return max(history, key=lambda epoch: (epoch["accuracy"] or 0, epoch["epoch"]))["epoch"]


def _read_record(path: Path) -> RunRecord:
    document = read_json(path)
    if isinstance(found := document.get("format"), int) and found > FORMAT:
        raise UsageError(
            f"{path.parent} has run format {found}, and this reelcache reads format {FORMAT}. "
            "Upgrade reelcache."
        )
    try:
        record = RunRecord.model_validate(document)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise UsageError(f"{path} is damaged or is not reelcache's: see its {field!r}.") from None
    record.settings.setdefault("folds", 0)
    if "lm" in record.settings:  # version 0.2 cut long texts, and its runs must score as they did
        record.settings.setdefault("cuts_text", True)
        record.settings.setdefault("prefix", "")  # nor did it give a model its prefix
    return record
