"""One stage with its model in memory. An item's fault stays with it; any other stops the run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from reelcache.extract.engine.narrowing import narrowed
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractor import Sample
from reelcache.extract.items import Result
from reelcache.extract.stages import Stage
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.rows import Absent, Failure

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
