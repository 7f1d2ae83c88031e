"""The interface of an extractor. Importing one never imports torch; `load` may."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

from reelcache.extract.items import Computed, MediaItem, Reads
from reelcache.extract.media.requests import Frames, Request, Sound
from reelcache.features.annotations import Box, Text
from reelcache.features.common.rows import Row
from reelcache.features.common.settings import Settings
from reelcache.features.weights.library import Library, Weights

if TYPE_CHECKING:
    from reelcache.extract.engine.runtime import Runtime


@dataclass(frozen=True)
class Sample:
    """One item, as an extractor sees it."""

    item: MediaItem | Text
    decoded: Frames | Sound | None = None  # the answer to `Extractor.request`
    inputs: tuple[Row, ...] = ()  # the rows of the stages in `Extractor.inputs`
    is_piece: bool = False  # of an item that is read at a fixed rate
    preparing: Future[Any] | None = None  # `Extractor.prepare`, if another thread has begun it

    @property
    def frames(self) -> Frames:
        return cast(Frames, self.decoded)

    @property
    def sound(self) -> Sound:
        return cast(Sound, self.decoded)

    @property
    def text(self) -> Text:
        return cast(Text, self.item)

    @property
    def box(self) -> Box | None:
        """The annotated object. Only an extractor that reads "image" is recomputed if it moves."""
        return cast(MediaItem, self.item).box


@dataclass(frozen=True)
class Deferred:
    """Results that the host works out from a device's outputs. `extract` may return this.

    The engine then keeps the device busy with the next stage before it asks for them.
    """

    results: Callable[[], Iterable[Computed]]

    def __iter__(self) -> Iterator[Computed]:
        return iter(self.results())


class Extractor(Settings):
    """A subclass's fields are its settings. A `Path` among them is hashed by its contents."""

    stored_as: ClassVar[str]  # a built-in one's name in fingerprints, which must never change
    reads: ClassVar[Reads] = "video"
    version: ClassVar[int] = 1  # raise it when the same settings give other rows
    # Settings added since the first release, each with the value that gives the old behaviour.
    # At that value they stay out of the fingerprint, so existing stores remain valid.
    added_later: ClassVar[Mapping[str, Any]] = {}
    # Arrays of a row that other stages of the same run may read, but that are never stored.
    unstored: ClassVar[tuple[str, ...]] = ()
    # Whether its inputs' rows come as they are made: on the device, and at a fixed rate in pieces.
    takes_raw_rows: ClassVar[bool] = False

    inputs: tuple[str, ...] = ()
    """The stages whose rows this stage reads."""

    def locate(self, library: Library) -> Weights:
        """Find the files that `load` needs, without importing torch."""
        return Weights()

    def for_weights(self, weights: Weights) -> Self:
        """With the defaults that depend on the model filled in, as the dataset records them."""
        return self

    def for_inputs(self, inputs: Sequence["Extractor"]) -> Self:
        """With the settings that follow from those of its inputs filled in."""
        return self

    def check_inputs(self, inputs: Sequence["Extractor"]) -> None:
        """Raise `UsageError` if it cannot work on the rows of these extractors."""

    def describe(self, weights: Weights) -> dict[str, Any]:
        """Facts for those who read the rows, such as class names."""
        return {}

    def load(self, weights: Weights, runtime: "Runtime") -> Any:
        """Build whatever `request` and `extract` need. Called once in each process."""
        return None

    def request(self, model: Any) -> Request | None:
        """The frames or sound to decode."""
        return None

    def prepare(self, model: Any, sample: Sample) -> Any:
        """The host's work on one sample. It may run ahead, and on several threads."""

    def prepared(self, model: Any, sample: Sample) -> Any:
        """What `prepare` gives, for `extract` to call."""
        return sample.preparing.result() if sample.preparing else self.prepare(model, sample)

    @abstractmethod
    def extract(self, model: Any, samples: Sequence[Sample]) -> Iterable[Computed]:
        """One result for each sample, in order, none depending on the other samples.

        A row's values are arrays, or tensors on any device.
        """

    def join(self, rows: Sequence[Row]) -> Row:
        """A request at a fixed rate is answered in pieces, each a sample. This joins their rows."""
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


class Pretrained(Extractor):
    """An extractor around a network, which is identified by its files and never by their paths."""

    model: str
    """The network; a hub model is `owner/name`, `owner/name@revision` or a folder."""
    weights: str | None = None
    """A local checkpoint or folder to load, or `random` for benchmarks."""
    seed: int = 0
    """The seed of random weights."""
