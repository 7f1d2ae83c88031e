"""Which questions lack the rows that they read, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

from reelcache.features.annotations import Question
from reelcache.features.common.errors import some
from reelcache.features.common.rows import Absent, Failure
from reelcache.features.store import StageRecord

Gaps: TypeAlias = dict[str, dict[str, str]]  # stage -> id -> reason


class _Feature(Protocol):
    def gaps(self, ids: Iterable[str]) -> Mapping[str, Absent | Failure]: ...


class _Features(Protocol):
    def __getitem__(self, stage: str, /) -> _Feature: ...


def ids_read(question: Question, per: str) -> Sequence[str]:
    """The ids under which a stage that reads media, or text, keeps this question's rows."""
    return question.media if per == "media" else [text.id for text in question.texts]


def find_gaps(
    questions: Sequence[Question],
    needs: Mapping[str, bool],
    features: _Features,
    stages: Mapping[str, StageRecord],
) -> tuple[list[Question], Gaps]:
    """The questions that have every row, and what the others lack.

    `needs` says for each stage whether an absent row will do.
    """
    gaps: Gaps = {}
    incomplete: set[str] = set()
    for stage, may_be_absent in sorted(needs.items()):
        ids = [ids_read(question, stages[stage].per) for question in questions]
        lacking = {
            id: gap.reason
            for id, gap in features[stage].gaps([id for group in ids for id in group]).items()
            if not (may_be_absent and isinstance(gap, Absent))
        }
        if lacking:
            gaps[stage] = lacking
            pairs = zip(questions, ids, strict=True)
            incomplete |= {q.id for q, group in pairs if not lacking.keys().isdisjoint(group)}
    return [question for question in questions if question.id not in incomplete], gaps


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
