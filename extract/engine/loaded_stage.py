"""One stage with its model in memory. An item's fault stays with it; any other stops the run.

An item batch's values are cast together and on their device, so only the final bytes come back.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reelcache.extract.engine.device import DEVICE_ERRORS, OUT_OF_MEMORY, Transfers
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.engine.speedups import NotFiniteError, fault_of, notify_dropped
from reelcache.extract.extractor import Deferred, Extractor, Sample
from reelcache.extract.items import Computed, Result
from reelcache.extract.stages import Stage
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Absent, Array, Failure, is_finite

Pending: TypeAlias = Callable[[], list[Result]]  # waits for results that the device is computing

# Every other array of floats holds features.
_EXACT = {"times": torch.float64, "boxes": torch.float32, "scores": torch.float32}


def cast_for_storage(
    results: Sequence[Any], unstored: Collection[str], transfers: Transfers
) -> Pending:
    """Later stages read a row as it is stored, so that they give the same from the cache."""
    rows: list[Any] = []
    columns: dict[tuple[str, Any], list[tuple[int, Any]]] = defaultdict(list)
    for number, result in enumerate(results):
        if isinstance(result, Absent | Failure):
            rows.append(result)
            continue
        if not (isinstance(result, Mapping) and result):
            raise TypeError("`extract` must give a dict of arrays for each sample")
        rows.append(row := dict(result))
        for name, values in result.items():
            if isinstance(values, Tensor):
                if name not in unstored:
                    columns[name, (values.dtype, values.device)].append((number, values))
            else:
                array = row[name] = np.asarray(values)
                if array.dtype.kind != "f":
                    row[name] = array.copy()  # the extractor may reuse its buffer
                elif name not in unstored:
                    columns[name, array.dtype].append((number, array))
    flats = [_flat([values for _, values in column], name) for (name, _), column in columns.items()]
    download = transfers.download(flats)
    # Only the shapes are kept from here on, which frees the device's memory.
    for (name, _), column in columns.items():
        for number, values in column:
            rows[number][name] = tuple(values.shape)
    owners = [(name, [number for number, _ in column]) for (name, _), column in columns.items()]
    return lambda: _fill(rows, owners, download())


def _fill(rows: list[Any], owners: list[tuple[str, list[int]]], flats: list[Array]) -> list[Result]:
    """Replaces each shape in `rows` by its stretch of a flat column."""
    failures: dict[int, Failure] = {}
    for (name, numbers), flat in zip(owners, flats, strict=True):
        ends = pairwise([0, *accumulate(math.prod(rows[number][name]) for number in numbers)])
        all_finite = is_finite(flat)
        for number, (start, end) in zip(numbers, ends, strict=True):
            array = rows[number][name] = flat[start:end].reshape(rows[number][name])
            if not (all_finite or is_finite(array)):
                failures.setdefault(number, _failure(name, array))
    return [failures.get(number, row) for number, row in enumerate(rows)]


def _flat(column: list[Any], name: str) -> Tensor:
    if not isinstance(column[0], Tensor):  # torch converts several times as fast as numpy
        values = torch.from_numpy(np.concatenate(column, axis=None))
    else:
        values = torch.cat([tensor.reshape(-1) for tensor in column]) if column[1:] else column[0]
    dtype = _EXACT.get(name, torch.float16) if values.is_floating_point() else values.dtype
    converted: Tensor = values.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return converted.view(-1)


def _failure(name: str, array: Array) -> Failure:
    if array.dtype == np.float16 and not np.isnan(array).any():
        return Failure(
            f"one of its {name} is not finite, or beyond 65,504, which overflows float16"
        )
    return Failure(f"its {name} are not finite; check the weights")


_NEVER_AN_ITEMS_FAULT = (ImportError, NameError, torch.AcceleratorError)
_CHECK_HEALTH_AFTER = 3  # items in a row that raised
_GIVE_UP_AFTER = 20  # the same, with equal errors and before any item worked
_RECOVER_AFTER = 4  # item batches that stay small after memory ran out


class StageError(Error):
    """A stage is broken, whatever it is given."""

    exit_status = 1


class LoadedStage:
    def __init__(self, stage: Stage, runtime: Runtime) -> None:
        self.name, self.extractor, self.runtime = stage.name, stage.extractor(), runtime
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(getattr(self.extractor, "seed", 0))
                self._model = self.extractor.load(stage.weights, runtime)
            self.request = self.extractor.request(self._model)
        except Exception as error:  # libraries raise all sorts for a file that they cannot use
            name = getattr(self.extractor, "model", type(self.extractor).__name__)
            kind = StageError if isinstance(error, DEVICE_ERRORS) else UsageError
            raise kind(f"{stage.name}: cannot load {name}: {_reason(error)}") from error
        if self.request and self.request.streamed and self.extractor.inputs:
            raise UsageError(f"{stage.name} reads at a fixed rate, so it cannot have inputs.")
        self._last_good_sample: Sample | None = None
        self._errors: list[str] = []  # since then
        self._divisor = self._largest_divisor = 1  # of the item batch and the networks' batches
        self._small_batches_left = 0

    def prepare_ahead(self, sample: Sample, threads: Executor) -> Sample:
        if type(self.extractor).prepare is Extractor.prepare:
            return sample
        preparing = threads.submit(self.extractor.prepare, self._model, sample)
        return replace(sample, preparing=preparing)

    def start(self, samples: Sequence[Sample]) -> Pending:
        """Queues the work on the device. A part that fails is left to `_isolate`."""
        self._small_batches_left -= 1
        if self._small_batches_left < 0:
            self._divisor = 1
        divisor = self._divisor
        parts = [(part, self._try_launch(part, divisor)) for part in _split(samples, divisor)]
        return lambda: [result for part in parts for result in self._finish(*part, divisor)]

    def joined(self, pieces: Sequence[Result]) -> Result:
        """The row of a streamed stage. One bad piece spoils it."""
        rows = [piece for piece in pieces if not isinstance(piece, Absent | Failure)]
        if len(rows) < len(pieces):
            return next(piece for piece in pieces if isinstance(piece, Absent | Failure))
        return self.extractor.join(rows)

    def stored(self, result: Result) -> Result:
        if isinstance(result, Absent | Failure) or not self.extractor.unstored:
            return result
        return {
            name: array for name, array in result.items() if name not in self.extractor.unstored
        }

    def _launch(self, samples: Sequence[Sample], divisor: int) -> Pending:
        extractor, runtime = self.extractor, self.runtime
        runtime.divisor, runtime.output_sums = divisor, []
        count, last = len(samples), samples[-1]
        if extractor.inputs and not extractor.takes_raw_rows:
            samples = [replace(s, inputs=tuple(map(_on_host, s.inputs))) for s in samples]

        def cast(computed: Iterable[Computed]) -> Pending:
            if len(results := list(computed)) != count:
                raise ValueError(f"`extract` gave {len(results)} results for {count} samples")
            return cast_for_storage(results, extractor.unstored, runtime.transfers)

        computed = extractor.extract(self._model, samples)
        pending = (
            partial(lambda later: cast(later)(), computed)
            if isinstance(computed, Deferred)
            else cast(computed)
        )
        sums = runtime.output_sums
        download_sums = runtime.transfers.download([torch.stack(sums)] if sums else [])

        def wait() -> list[Result]:
            if not all(map(is_finite, download_sums())):
                raise NotFiniteError
            results = pending()
            self._last_good_sample, self._errors = last, []
            return results

        return wait

    def _try_launch(self, samples: Sequence[Sample], divisor: int) -> Pending | None:
        try:
            return self._launch(samples, divisor)
        except Exception:
            return None

    def _finish(
        self, samples: Sequence[Sample], pending: Pending | None, divisor: int
    ) -> list[Result]:
        if pending:
            with suppress(Exception):
                return pending()
        return self._isolate([replace(sample, preparing=None) for sample in samples], divisor)

    def _isolate(self, samples: Sequence[Sample], divisor: int) -> list[Result]:
        """Runs them again, and in halves while they raise, until the item at fault stands alone.

        Memory may run out within a pass or from the outputs that pile up, so the networks' batches
        are then halved too.
        """
        try:
            if len(samples) == 1:
                results = self._run_with_fallback(samples, divisor)
            else:
                results = self._launch(samples, divisor)()
            self._keep_divisor(divisor)
            return results
        except UsageError:
            raise
        except _NEVER_AN_ITEMS_FAULT as error:
            raise self._broken("cannot run", error) from error
        except Exception as error:
            # Its traceback holds the failed pass's tensors, and nothing more can run beside them.
            failure = error.with_traceback(None)
        is_short = isinstance(failure, OUT_OF_MEMORY)
        if len(samples) == 1 and not (is_short and divisor < self.runtime.largest_batch):
            if not isinstance(failure, Error):
                self._check_stage_health(failure, divisor)
            return [Failure(_reason(failure))]
        divisor *= 2 if is_short else 1
        return [result for half in _split(samples, 2) for result in self._isolate(half, divisor)]

    def _run_with_fallback(self, samples: Sequence[Sample], divisor: int) -> list[Result]:
        """If an item works only in plain float32, the stage's speed-ups end for good."""
        try:
            return self._launch(samples, divisor)()
        except Exception as error:
            runners = [runner for runner in self.runtime.runners if runner.fast.speedups]
            if not runners or isinstance(error, (Error, *DEVICE_ERRORS)):
                raise
            fault = fault_of(error)
        before, works = [(runner.fast.speedups, runner.untried) for runner in runners], False
        try:
            for runner in runners:
                runner.untried = []
                runner.fast.use(())
            results = self._launch(samples, divisor)()
            works = not isinstance(results[0], Failure)
            return results
        finally:
            for runner, (speedups, untried) in zip(runners, before, strict=True):
                if works:
                    notify_dropped(self.name, speedups, fault)
                else:
                    runner.untried = untried
                    runner.fast.use(speedups)

    def _keep_divisor(self, divisor: int) -> None:
        """For a while. Memory is often short because of one large item, or of another program."""
        if divisor > self._divisor:
            self._divisor, self._small_batches_left = divisor, _RECOVER_AFTER
        if divisor > self._largest_divisor:
            self._largest_divisor, size = divisor, self.runtime.reduced(self.runtime.largest_batch)
            notify(f"{self.name}: out of memory; going on in batches of {size} while it is short.")

    def _check_stage_health(self, error: Exception, divisor: int) -> None:
        """Raises if the items are not to blame."""
        # Its figures differ each time.
        self._errors.append("memory" if isinstance(error, OUT_OF_MEMORY) else _reason(error))
        if self._last_good_sample and len(self._errors) >= _CHECK_HEALTH_AFTER:
            try:
                self._launch([self._last_good_sample], divisor)()
            except Exception as again:
                raise self._broken("now fails on an item that worked before", again) from again
        elif self._errors[-_GIVE_UP_AFTER:] == self._errors[-1:] * _GIVE_UP_AFTER:
            advice = (
                " To refuse items, an extractor raises reelcache.Error." * self.runtime.own_code
            )
            raise self._broken(f"failed alike on its first {_GIVE_UP_AFTER} items", error, advice)

    def _broken(self, how: str, error: Exception, advice: str = "") -> StageError:
        return StageError(f"{self.name} {how}, so the run stops: {_reason(error)}.{advice}")


def _split(samples: Sequence[Sample], count: int) -> list[Sequence[Sample]]:
    """Into that many parts, or fewer if there are fewer samples."""
    cuts = sorted({len(samples) * step // count for step in range(count + 1)})
    return [samples[start:end] for start, end in pairwise(cuts)]


def _on_host(row: Any) -> Any:
    return {name: v.cpu().numpy() if isinstance(v, torch.Tensor) else v for name, v in row.items()}


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())[:500]
    return message if isinstance(error, Error) else f"{type(error).__name__}: {message}"
