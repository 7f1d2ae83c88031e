"""Progress bars and notices, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

# Markup is off because ids, questions and file names are the user's text.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(10), *range(11, 32), *range(127, 160)]}
_LOG_EVERY_SECONDS = 30
_MANY = 10_000  # items, each of which may take less time than telling the bar does


class Advance(Protocol):
    def __call__(self, count: int = 1, /) -> None: ...


def printable(text: str) -> str:
    """Spell out what would steer a terminal, and bytes of a file name that are not text."""
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def notify(message: str) -> None:
    _console.print(printable(message), soft_wrap=True)


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        rate = task.completed / task.elapsed if task.elapsed else 0
        return Text(f"{rate:,.{0 if rate >= 100 else 2}f} {task.fields['unit']}/s")


@contextmanager
def progress(label: str, total: int, unit: str, transient: bool = False) -> Iterator[Advance]:
    """A bar with rate and time left. A log file gets it as a line every half minute."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        _RateColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=_console,
        transient=transient,
        redirect_stdout=False,
        disable=total == 0 or (transient and not _console.is_terminal),
    )
    task = bar.add_task(printable(label), total=total, unit=unit)
    done, shown_at, logged_at = 0, 0.0, time.monotonic()

    def advance(count: int = 1, /) -> None:
        nonlocal done, shown_at, logged_at
        done, now = done + count, time.monotonic()
        if total > max(done, _MANY) and now - shown_at < 0.1:
            return
        shown_at = now
        bar.update(task, completed=done)
        if done < total and now - logged_at > _LOG_EVERY_SECONDS and not _console.is_terminal:
            logged_at = now
            _console.print(bar.get_renderable())

    with bar:
        yield advance
