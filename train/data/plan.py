"""What a model reads of a dataset's stages, and whether every question has it."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Protocol

from reelcache.features.annotations import Question
from reelcache.features.clips import follows_the_video, resampled, usual_clips
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.hashing import digest_json
from reelcache.features.common.rows import Array
from reelcache.features.gaps import Gaps, describe_gaps, find_gaps, ids_read
from reelcache.features.store import Dataset, StageRecord
from reelcache.train.data.batches import Features, stage_of
from reelcache.train.interface import Input, Stages
from reelcache.train.settings import TrainSettings

_FORMAT_1_FIELDS = ("id", "split", "text", "media", "choices", "answer", "type", "origin")


class Reader(Protocol):
    """What is needed of a `Model`."""

    @property
    def settings(self) -> TrainSettings: ...
    def inputs(self, stages: Stages) -> Mapping[str, Input]: ...


class InputPlan:
    """A model sees each stage under its role's name. All that is here has the stored names."""

    def __init__(self, model: Reader, stages: Stages, arrays: Sequence[str]) -> None:
        self._roles = model.settings.roles
        wanted = model.inputs(self.by_role(_with_arrays(stages, arrays)))
        stored = {name: self._stored(spec) for name, spec in wanted.items()}
        self.stages = {name: stages[name] for name in stages_read(stored) if name in stages}
        clips = model.settings.clips or usual_clips(self.stages.values())
        self.inputs = {name: _fixed_length(spec, stages, clips) for name, spec in stored.items()}
        self.arrays = [name for name in arrays if stage_of(name) in self.stages]
        self.index = _with_arrays(self.stages, self.arrays)
        self.shown = self.by_role(self.index)  # the model's `stages`

    @classmethod
    def of(cls, model: Reader, data: Dataset) -> "InputPlan":
        for role, stage in model.settings.roles.items():
            if stage not in data.stages:
                raise unknown(
                    f"stage of {data.name!r} to take as {role}, named", stage, data.stages
                )
        return cls(
            model, data.stages, [f"{s}.{name}" for s in data.stages for name in data.arrays(s)]
        )

    @property
    def scoring(self) -> dict[str, Input]:
        return {name: spec for name, spec in self.inputs.items() if not spec.training_only}

    def with_inputs(self, inputs: Mapping[str, Input]) -> "InputPlan":
        plan = copy(self)
        plan.inputs = dict(inputs)
        return plan

    def check_texts(self, questions: Sequence[Question]) -> None:
        """An input that is made of the words themselves may refuse them."""
        for spec in self.scoring.values():
            if spec.convert and spec.per == "text" and spec.ragged and not spec.arrays:
                for text in (text for question in questions for text in question.texts):
                    spec.convert(text)

    def gaps(
        self, questions: Sequence[Question], inputs: Mapping[str, Input], features: Features
    ) -> tuple[list[Question], Gaps]:
        """The questions that have every row of `inputs`, and what the others lack."""
        strictest_last = sorted(inputs.values(), key=lambda spec: not spec.may_be_absent)
        needs = {stage_of(n): spec.may_be_absent for spec in strictest_last for n in spec.arrays}
        return find_gaps(questions, needs, features, self.index)

    def digest(self, questions: Sequence[Question], data: Dataset) -> str:
        """Of the questions and their rows. Unmoved by other stages, and by where the store lies."""
        rows = {}
        for stage, record in self.stages.items():
            keys = data.keys(stage)
            ids = (id for question in questions for id in ids_read(question, record.per))
            rows[stage] = [record.fingerprint, digest_json([keys.get(id) for id in ids])]
        return digest_json([list(map(_hashed_fields, questions)), rows])

    def check(self, model: str, data: Dataset, store: str) -> None:
        if missing := [stage for stage in stages_read(self.inputs) if stage not in data.stages]:
            command = ["reelcache", "extract", "SOURCE", "--store", store, "--name", data.name]
            raise UsageError(
                f"{model} needs {' and '.join(missing)}, which the dataset {data.name!r} lacks. "
                f"With its videos at hand, add that by `{shlex.join(command)} --stages "
                f"{','.join(missing)}`, and name a --recipe if the dataset's has no such stage. To "
                f"use a stage that is stored ({some(data.stages) or 'none'}), give "
                f"--set {missing[0]}=STAGE."
            )
        for name in {name for spec in self.inputs.values() for name in spec.arrays}:
            if data.arrays(stage_of(name)) and name not in data:
                raise UsageError(
                    f"{model} needs the array {name}, and this dataset's {stage_of(name)} has only "
                    f"{some(data.arrays(stage_of(name)))}. Compute it with `reelcache extract`."
                )
        for role, stage in self._roles.items():
            if (data.stages[stage].per == "text") != role.endswith("text"):
                raise UsageError(f"{stage} cannot stand for {role}: one of them is of text.")
            for name, record in self.stages.items():
                if role in record.inputs and role != stage and name not in self._roles.values():
                    raise UsageError(
                        f"{model} also reads {name}, which was made from {role} and not from "
                        f"{stage}. Extract it from {stage} too, and give --set {name}=STAGE."
                    )

    def by_role(self, named: Mapping[str, Any]) -> dict[str, Any]:
        shown = {name: value for name, value in named.items() if stage_of(name) not in self._roles}
        for role, stage in self._roles.items():
            shown |= {role + n[len(stage) :]: v for n, v in named.items() if stage_of(n) == stage}
        return shown

    def _stored(self, spec: Input) -> Input:
        parts = (name.partition(".") for name in spec.arrays)
        return replace(spec, arrays=tuple(self._roles.get(s, s) + dot + a for s, dot, a in parts))


def _hashed_fields(question: Question) -> list[Any]:
    """Later fields count only where they are set, so that the digests of released runs hold."""
    fields = question._asdict() | {"origin": ""}
    first = [fields.pop(name) for name in _FORMAT_1_FIELDS]
    return first + [value for value in fields.values() if value not in ("", (), None)]


def stages_read(inputs: Mapping[str, Input]) -> list[str]:
    return sorted({stage_of(name) for spec in inputs.values() for name in spec.arrays})


def upstream_stages(data: Dataset, stages: Stages) -> dict[str, StageRecord]:
    """The other stages that `stages` were computed from, however indirectly."""
    known = dict(stages)
    while new := {n for r in known.values() for n in r.inputs if n in data.stages} - known.keys():
        known |= {name: data.stages[name] for name in sorted(new)}
    return {name: record for name, record in known.items() if name not in stages}


def gaps_error(counts: Mapping[str, int], gaps: Gaps, can_skip: bool) -> UsageError:
    """`counts` are the incomplete questions of each split."""
    way_out = ", or leave these questions out with --set skip_missing=true" if can_skip else ""
    return UsageError(
        f"Features are missing for {_tally(counts)} questions:\n{describe_gaps(gaps)}\n"
        f"Mend the files and run `reelcache extract` again{way_out}."
    )


def dropped_warning(counts: Mapping[str, int], gaps: Gaps) -> str:
    return f"Dropped {_tally(counts)} questions that lack features:\n{describe_gaps(gaps)}"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in counts.items())


def _with_arrays(stages: Stages, arrays: Iterable[str]) -> dict[str, StageRecord]:
    """Each stage under its name, and under "stage.array" for each of its arrays."""
    return {**stages, **{name: stages[stage_of(name)] for name in arrays}}


def _fixed_length(spec: Input, stages: Stages, clips: int) -> Input:
    """An input that is not ragged gets `clips` entries, however long the video is."""
    varies = [
        (s := stage_of(name)) in stages and follows_the_video(stages[s]) for name in spec.arrays
    ]
    if spec.ragged or spec.resized or not any(varies):
        return spec

    def convert(item: object, *rows: Array) -> Array:
        fixed = [
            resampled(row, clips) if v and row.ndim > 1 else row
            for row, v in zip(rows, varies, strict=True)
        ]
        return spec.convert(item, *fixed) if spec.convert else fixed[0]

    return replace(spec, convert=convert)
