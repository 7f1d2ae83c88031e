"""Which of two values is the newer, without a clock.

Whatever can change (a source, a stage, a file's bytes) carries its history, the list of its values.
A history that holds another's values in their order is the newer one.
"""

from collections.abc import Sequence
from typing import Any

from reelcache.features.store.records import SourceRecord

_REPLACED = "replaced"  # in a source's history: what stands before this was another source


def is_within(older: Sequence[Any], newer: Sequence[Any]) -> bool:
    remaining = iter(newer)
    return all(value in remaining for value in older)


def joined(histories: Sequence[list[Any]]) -> list[Any]:
    """A history that all of these are within."""
    newest = sorted(_unsurpassed(histories), key=repr)
    shared = 0
    while all(len(h) > shared and h[shared] == newest[0][shared] for h in newest) and newest:
        shared += 1
    return [value for n, history in enumerate(newest) for value in history[shared if n else 0 :]]


def settle(histories: Sequence[list[Any]], first_wins: bool = False) -> tuple[list[Any], bool]:
    """The joined history, and whether it ends in a value that none disputes."""
    newest = _unsurpassed(histories)
    if all(history[-1:] == newest[0][-1:] for history in newest):
        return joined(newest), True
    return joined(newest) + newest[0][-1:] * first_wins, first_wins


def succeed(replaced: Sequence[SourceRecord], history: list[str]) -> list[str]:
    """The history of a source that takes the place of other sources."""
    return [*joined([s.history for s in replaced]), _REPLACED, *history] if replaced else history


def was_replaced(old: SourceRecord, new: SourceRecord) -> bool:
    """Whether `old` is another source that `new` replaced, rather than an earlier edit of it."""
    cut = max((n for n, edit in enumerate(new.history) if edit == _REPLACED), default=0)
    return is_within(old.history, new.history[:cut])


def _unsurpassed(histories: Sequence[list[Any]]) -> list[list[Any]]:
    distinct = [history for n, history in enumerate(histories) if history not in histories[:n]]
    return [h for h in distinct if not any(o is not h and is_within(h, o) for o in distinct)]
