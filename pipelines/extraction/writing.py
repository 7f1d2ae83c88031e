"""Writes outcomes to the store on a thread of its own, so that the device never waits for it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Self, TypeAlias

from reelcache.extract.stages import MediaItem, Outcome, Stage
from reelcache.features.annotations import Text
from reelcache.features.common.digests import file_stamp, remembered_digests
from reelcache.features.common.rows import Failure
from reelcache.features.store.part_writer import BadRowError, PartWriter
from reelcache.pipelines.extraction.hashing import files_by_role

OnOutcome: TypeAlias = Callable[[Outcome, Failure | None], None]


class RowWriter:
    """All that it was given is durable once it is closed, also after an error or Ctrl-C."""

    def __init__(
        self, stages: Mapping[str, Stage], parts: Mapping[str, PartWriter], on_outcome: OnOutcome
    ) -> None:
        self._stages, self._parts, self._on_outcome = stages, parts, on_outcome
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._pending: deque[Future[None]] = deque()

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Waits only if the store is a whole wave behind."""
        self._pending.append(self._thread.submit(self._write, outcomes))
        while self._pending and (
            len(self._pending) > len(self._parts) + 1 or self._pending[0].done()
        ):
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pending.append(self._thread.submit(self._flush))
        self._thread.shutdown()
        for future in self._pending:
            future.result()

    def _write(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self._on_outcome(outcome, self._store(outcome))

    def _store(self, outcome: Outcome) -> Failure | None:
        item, stage, result = outcome
        if isinstance(result, Failure):
            return result
        if _changed_meanwhile(item):
            return Failure("the file changed while it was being extracted")
        try:
            self._parts[stage].add(self._stages[stage].item_key(item), result)
        except BadRowError as error:
            return Failure(f"the result was refused: {error}")
        return None

    def _flush(self) -> None:
        with ExitStack() as stack:
            for writer in self._parts.values():
                stack.callback(writer.flush)


def _changed_meanwhile(item: MediaItem | Text) -> bool:
    """A file that was still being downloaded, say, must not be stored under its earlier key."""
    if not isinstance(item, MediaItem):
        return False
    with suppress(OSError):
        paths = files_by_role(item.files).items()
        return any(
            _digest(path, file_stamp(path)) != item.digests.get(role) for role, path in paths
        )
    return True


@lru_cache(maxsize=256)
def _digest(path: Path, stamp: str) -> str | OSError:
    return remembered_digests([path])[path]
