"""What MCR's indicators chose for one question, as JSON for `ask` and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from reelcache.features.annotations import Question
from reelcache.features.common.rows import Row
from reelcache.train.videoqa.methods.selection import Selection


def describe_objects(
    selection: Selection, stored: Row, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """One entry for each object in the video. `slot` is its row in the objects stage."""
    chosen, probabilities = selection.chosen[0].tolist(), selection.margin[0].sigmoid().tolist()
    return [
        {
            "slot": slot,
            "label": labels[category] if 0 <= category < len(labels) else f"category {category}",
            "causal": chosen[slot] > 0,
            "probability": round(probabilities[slot], 4),
        }
        for slot, category in enumerate(stored["categories"].tolist())
        if stored["mask"][slot].any()
    ]


def describe_keywords(
    selection: Selection, question: Question, rows: Mapping[str, Row]
) -> dict[str, list[list[list[int]]]]:
    """For each choice, the character ranges of its keywords in that choice's own text."""
    keywords = []
    for text, chosen_L in zip(question.texts, selection.chosen[0].tolist(), strict=False):
        if "offsets" not in rows[text.id]:
            return {}
        shift = len(text.question) + 1
        ranges: list[list[int]] = []
        for (start, end), chosen in zip(rows[text.id]["offsets"].tolist(), chosen_L, strict=False):
            if chosen and ranges and ranges[-1][1] >= start - shift:  # pieces of one word
                ranges[-1][1] = end - shift
            elif chosen:
                ranges.append([max(0, start - shift), end - shift])
        keywords.append(ranges)
    return {"keywords": keywords}
