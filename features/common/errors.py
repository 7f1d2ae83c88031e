"""The errors that users can cause, and the wording that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the way out."""

    exit_status = 2


class UsageError(Error):
    """The call is wrong: a setting, a name or an input file."""


class NotFoundError(UsageError, KeyError):
    """No dataset, stage or item has that name."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class AbsentError(NotFoundError):
    """The item has nothing for this stage to read, as with a video without sound."""


class MediaError(Error):
    """One media file cannot be read correctly."""

    exit_status = 1


class StoreError(Error):
    """The store is damaged or incomplete, or cannot be read or written."""

    exit_status = 1


def unknown(kind: str, name: str, known: Iterable[str]) -> NotFoundError:
    """The error for a mistyped name, with the nearest right one."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return NotFoundError(f"There is no {kind} {name!r}.{hint} Known: {some(names, 20) or 'none'}.")


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
