"""One stage with its model in memory. An item's fault stays with it; any other stops the run.

A wave's values are converted together and on their device, so only the final bytes come back.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reelcache.extract.engine.device import Transfers
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractor import Sample
from reelcache.extract.items import Result
from reelcache.extract.stages import Stage
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.rows import Absent, Failure, is_finite

# Every other array of floats holds features.
_EXACT = {"times": torch.float64, "boxes": torch.float32, "scores": torch.float32}


def narrowed(
    results: Sequence[Any], unstored: Collection[str], transfers: Transfers
) -> list[Result]:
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
    failures: dict[int, Failure] = {}
    for ((name, _), column), flat in zip(columns.items(), transfers.download(flats), strict=True):
        sizes = (
            values.numel() if isinstance(values, Tensor) else values.size for _, values in column
        )
        all_finite = is_finite(flat)
        for (number, values), ends in zip(column, pairwise([0, *accumulate(sizes)]), strict=True):
            array = rows[number][name] = flat[ends[0] : ends[1]].reshape(values.shape)
            if not (all_finite or is_finite(array)):
                failures.setdefault(number, _failure(name, values))
    return [failures.get(number, row) for number, row in enumerate(rows)]


def _flat(column: list[Any], name: str) -> Tensor:
    if not isinstance(column[0], Tensor):  # torch converts several times as fast as numpy
        values = torch.from_numpy(np.concatenate(column, axis=None))
    else:
        values = torch.cat([tensor.reshape(-1) for tensor in column]) if column[1:] else column[0]
    dtype = _EXACT.get(name, torch.float16) if values.is_floating_point() else values.dtype
    converted: Tensor = values.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return converted.view(-1)


def _failure(name: str, values: Any) -> Failure:
    largest = float(abs(values).max())
    if np.isfinite(largest):
        return Failure(f"its {name} reach {largest:.3g}, which overflows float16")
    return Failure(f"its {name} are not finite; check the weights")


_NEVER_AN_ITEMS_FAULT = (ImportError, NameError, torch.AcceleratorError)
_DOUBT_AFTER = 3  # items in a row that raised
_GIVE_UP_AFTER = 20  # the same, with equal errors and before any item worked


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
            raise UsageError(f"{stage.name}: cannot load {name}: {_reason(error)}") from error
        if self.request and self.request.streamed and self.extractor.inputs:
            raise UsageError(f"{stage.name} reads at a fixed rate, so it cannot have inputs.")
        self._witness: Sample | None = None  # the last sample that worked
        self._errors: list[str] = []  # since then

    def compute(self, samples: Sequence[Sample]) -> list[Result]:
        """A batch that raises is halved until the item at fault stands alone."""
        if not samples:
            return []
        try:
            results = self._extract(samples)
            self._witness, self._errors = samples[-1], []
            return results
        except UsageError:
            raise
        except _NEVER_AN_ITEMS_FAULT as error:
            raise self._broken("cannot run", error) from error
        except Exception as error:
            if len(samples) == 1:
                if not isinstance(error, Error):
                    self._doubt(error)
                return [Failure(_reason(error))]
        middle = len(samples) // 2
        return self.compute(samples[:middle]) + self.compute(samples[middle:])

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

    def _extract(self, samples: Sequence[Sample]) -> list[Result]:
        if self.extractor.inputs and not self.extractor.takes_raw_rows:
            samples = [replace(s, inputs=tuple(map(_on_host, s.inputs))) for s in samples]
        results = list(self.extractor.extract(self._model, samples))
        if len(results) != len(samples):
            raise ValueError(f"`extract` gave {len(results)} results for {len(samples)} samples")
        return narrowed(results, self.extractor.unstored, self.runtime.transfers)

    def _doubt(self, error: Exception) -> None:
        """Raises if the items are not to blame."""
        out_of_memory = isinstance(error, torch.OutOfMemoryError)  # its figures differ each time
        self._errors.append("out of memory" if out_of_memory else _reason(error))
        if self._witness and len(self._errors) >= _DOUBT_AFTER:
            try:
                self._extract([self._witness])
            except Exception as again:
                raise self._broken("now fails on an item that worked before", again) from again
            self._errors = []
        elif self._errors[-_GIVE_UP_AFTER:] == self._errors[-1:] * _GIVE_UP_AFTER:
            advice = (
                " To refuse items, an extractor raises reelcache.Error." * self.runtime.own_code
            )
            raise self._broken(f"failed alike on its first {_GIVE_UP_AFTER} items", error, advice)

    def _broken(self, how: str, error: Exception, advice: str = "") -> StageError:
        return StageError(f"{self.name} {how}, so the run stops: {_reason(error)}.{advice}")


def _on_host(row: Any) -> Any:
    return {name: v.cpu().numpy() if isinstance(v, torch.Tensor) else v for name, v in row.items()}


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())[:500]
    return message if isinstance(error, Error) else f"{type(error).__name__}: {message}"
