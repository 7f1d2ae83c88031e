"""Whether a dataset holds what a model reads: its stages, and a row for every question."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, some
from reelcache.features.common.rows import Absent
from reelcache.features.store import Dataset, StageRecord
from reelcache.train.data.columns import Features, ids_read, stage_of
from reelcache.train.interface import Input, Stages

Gaps = dict[str, dict[str, str]]  # stage, then id, then the reason


def stage_index(stages: Stages, arrays: Iterable[str]) -> dict[str, StageRecord]:
    """Each stage under its name, and under "stage.array" for each of its arrays."""
    return {**stages, **{name: stages[stage_of(name)] for name in arrays}}


def array_names(data: Dataset, stages: Iterable[str]) -> list[str]:
    return [f"{stage}.{array}" for stage in stages for array in data.arrays(stage)]


def stages_read(inputs: Mapping[str, Input]) -> list[str]:
    return sorted({stage_of(name) for spec in inputs.values() for name in spec.arrays})


def upstream_stages(data: Dataset, stages: Stages) -> dict[str, StageRecord]:
    """The other stages that `stages` were computed from, however indirectly."""
    known = dict(stages)
    while new := {n for r in known.values() for n in r.inputs if n in data.stages} - known.keys():
        known |= {name: data.stages[name] for name in sorted(new)}
    return {name: record for name, record in known.items() if name not in stages}


def for_scoring(inputs: Mapping[str, Input]) -> dict[str, Input]:
    return {name: spec for name, spec in inputs.items() if not spec.training_only}


def check_stages(model: str, inputs: Mapping[str, Input], data: Dataset, store: str) -> None:
    missing = [stage for stage in stages_read(inputs) if stage not in data.stages]
    if missing:
        recipe = "pacs" if data.annotations.task == "pairs" else "mcr"
        command = ["reelcache", "extract", "SOURCE", "--store", store, "--name", data.name]
        raise UsageError(
            f"{model} needs {' and '.join(missing)}, which the dataset {data.name!r} lacks. With "
            f"its videos at hand, add that by `{shlex.join(command)} --recipe light --stages "
            f"{','.join(missing)}`, or with --recipe {recipe} for the paper's networks. Repeat any "
            "--set that the dataset was extracted with."
        )
    for name in {name for spec in inputs.values() for name in spec.arrays}:
        if data.arrays(stage_of(name)) and name not in data:
            raise UsageError(
                f"{model} needs the array {name}, and this dataset's {stage_of(name)} has only "
                f"{some(data.arrays(stage_of(name)))}. Compute the stage with `reelcache extract`."
            )


def find_gaps(
    questions: Sequence[Question], inputs: Mapping[str, Input], features: Features, stages: Stages
) -> tuple[list[Question], Gaps]:
    """The questions that have every row, and what the others lack."""
    gaps: Gaps = defaultdict(dict)
    incomplete: set[str] = set()
    needs = {
        (stage_of(name), spec.may_be_absent) for spec in inputs.values() for name in spec.arrays
    }
    for stage, may_be_absent in sorted(needs):
        ids = [ids_read(question, stages[stage].per) for question in questions]
        lacking = {
            id: gap.reason
            for id, gap in features[stage].gaps([id for group in ids for id in group]).items()
            if not (may_be_absent and isinstance(gap, Absent))
        }
        if lacking:
            gaps[stage] |= lacking
            pairs = zip(questions, ids, strict=True)
            incomplete |= {q.id for q, group in pairs if not lacking.keys().isdisjoint(group)}
    return [question for question in questions if question.id not in incomplete], dict(gaps)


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


def describe_gaps(gaps: Gaps) -> str:
    """One line for each stage and reason, which names the items."""
    lines = []
    for stage, reasons in gaps.items():
        by_reason = defaultdict(list)
        for id, reason in sorted(reasons.items()):
            by_reason[reason.rstrip(".")].append(id)
        for reason, ids in by_reason.items():
            lines.append(f"  {len(ids):,} without {stage} ({reason}): {some(ids, 30)}")
    hidden = [f"  and {len(lines) - 20:,} more reasons"] if len(lines) > 20 else []
    return "\n".join(lines[:20] + hidden)
