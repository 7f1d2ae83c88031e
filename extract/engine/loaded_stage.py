"""One stage with its model in memory. Whatever goes wrong with an item stays with that item."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractor import Sample
from reelcache.extract.items import MediaItem, Result
from reelcache.extract.stages import Stage
from reelcache.features.annotations import Text
from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.rows import Absent, Failure

# Every other array of floats holds features, which are stored as float16.
_EXACT = {"times": np.float64, "boxes": np.float32, "scores": np.float32}


class LoadedStage:
    def __init__(self, stage: Stage, runtime: Runtime) -> None:
        self.extractor, self.runtime = stage.extractor(), runtime
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(getattr(self.extractor, "seed", 0))
                self._model = self.extractor.load(stage.weights, runtime)
            self.request = self.extractor.request(self._model)
        except (
            Exception
        ) as error:  # libraries raise all sorts for a file that is not what they need
            name = getattr(self.extractor, "model", type(self.extractor).__name__)
            raise UsageError(f"{stage.name}: cannot load {name}: {_reason(error)}") from error

    def file(self, item: MediaItem | Text) -> Path | None:
        return item.file(self.extractor.reads) if isinstance(item, MediaItem) else None

    def compute(self, samples: Sequence[Sample]) -> list[Result]:
        """A batch that raises is halved until the item at fault stands alone."""
        if not samples:
            return []
        try:
            results = list(self.extractor.extract(self._model, samples))
            if len(results) != len(samples):
                raise ValueError(
                    f"`extract` gave {len(results)} results for {len(samples)} samples"
                )
            return [self._narrowed(result) for result in results]
        except UsageError:
            raise
        except Exception as error:
            if len(samples) == 1:
                return [Failure(_reason(error))]
        middle = len(samples) // 2
        return self.compute(samples[:middle]) + self.compute(samples[middle:])

    def stored(self, result: Result) -> Result:
        if isinstance(result, Absent | Failure) or not self.extractor.unstored:
            return result
        return {
            name: array for name, array in result.items() if name not in self.extractor.unstored
        }

    def _narrowed(self, result: Result) -> Result:
        """Later stages read a row as it is stored, so that they give the same from the cache."""
        if isinstance(result, Absent | Failure):
            return result
        if not (isinstance(result, Mapping) and result):
            raise TypeError("`extract` must give a dict of arrays for each sample")
        row = {}
        for name, values in result.items():
            array = np.asarray(values)
            if array.dtype.kind == "f" and name not in self.extractor.unstored:
                largest = np.abs(array).max(initial=0)
                if not np.isfinite(largest):
                    return Failure(f"its {name} are not finite; check the weights")
                if name in _EXACT:
                    array = array.astype(_EXACT[name])
                elif largest > np.finfo(np.float16).max:
                    return Failure(f"its {name} reach {largest:.3g}, which overflows float16")
                else:  # several times as fast as numpy's conversion
                    array = torch.tensor(np.ascontiguousarray(array), dtype=torch.float16).numpy()
            row[name] = array
        return row


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())[:500]
    return message if isinstance(error, Error) else f"{type(error).__name__}: {message}"
