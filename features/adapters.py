"""A stored dataset for one's own trainer: as a PyTorch dataset, or as lazy dask arrays."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, some, unknown
from reelcache.features.common.rows import Array
from reelcache.features.store import Dataset, Feature

if TYPE_CHECKING:
    import dask.array

_CHUNK_BYTES = 2**26
_LENGTHS = ".lengths"


class Samples:
    """What `torch_dataset` returns. A DataLoader needs only its length and indexing."""

    def __init__(self, data: Dataset, features: Sequence[str], items: Sequence[Question | str]):
        self._data, self.features, self.items = data, list(features), list(items)
        self._ragged = {name for name in features if data[name].shape[0] is None}

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.items[index]
        sample: dict[str, Any] = {"id": item}
        if isinstance(item, Question):
            sample = {"id": item.id, "answer": -1 if item.answer is None else item.answer}
            if item.choices:
                sample["choices"] = len(item.choices)
        for name in self.features:
            feature = self._data[name]
            ids, is_several = _ids_of(self._data, name, item)
            sample[name] = feature.batch(ids) if is_several else feature[ids[0]]
            if name in self._ragged:
                lengths = feature.lengths(ids)
                sample[name + _LENGTHS] = lengths if is_several else int(lengths[0])
        return sample

    @staticmethod
    def collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A `collate_fn` that pads with zeros. It gives tensors, and the ids as a list."""
        return {
            name: [sample[name] for sample in samples]
            if name == "id"
            else _as_tensor(_padded([np.asarray(sample[name]) for sample in samples]))
            for name in samples[0]
        }


def _padded(arrays: Sequence[Array]) -> Array:
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    padded = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for index, array in enumerate(arrays):
        padded[index, ...][tuple(map(slice, array.shape))] = array
    return padded


def _as_tensor(array: Array) -> Any:
    """This package never imports torch. Whoever runs a DataLoader already has."""
    torch = sys.modules.get("torch")
    return torch.from_numpy(array) if torch else array


def _ids_of(data: Dataset, name: str, item: Question | str) -> tuple[Sequence[str], bool]:
    """The rows that an item reads, and whether they get an axis: its choices, or its pair."""
    if isinstance(item, str):
        return [item], False
    if data.stages[data[name].stage].per == "text":
        return [text.id for text in item.texts], bool(item.choices)
    return item.media, len(item.media) > 1


def torch_dataset(
    data: Dataset,
    features: str | Iterable[str] | None = None,
    *,
    split: str | None = None,
    skip_missing: bool = False,
) -> Samples:
    """A map-style dataset: of the questions of `split` (all by default), or else of the media.

    Each sample holds the `features`, by default every stage's main array. It is safe in DataLoader
    workers under fork and spawn. For rows of differing lengths, pass its `collate` as `collate_fn`.
    """
    names = [features] if isinstance(features, str) else list(features or data.stages)
    questions = data.annotations.questions.values()
    splits = {question.split for question in questions}
    if split is not None and split not in splits:
        raise unknown("split", split, splits)
    items: list[Question | str] = [q for q in questions if split in (None, q.split)]
    items = items or list(data.annotations.media)

    def gaps(item: Question | str) -> list[str]:
        return [
            f"{id} has no {name} ({gap.reason.rstrip('.')})"
            for name in names
            for id, gap in data[name].gaps(_ids_of(data, name, item)[0]).items()
        ]

    whole = [item for item in items if not gaps(item)]
    if len(whole) < len(items) and not skip_missing:
        raise UsageError(
            f"{len(items) - len(whole):,} of {len(items):,} samples lack features: "
            f"{some(next(filter(None, map(gaps, items))), 2)}, for one. Name fewer features, or "
            "pass skip_missing=True to leave those samples out."
        )
    return Samples(data, names, whole)


def dask_array(
    feature: Feature | Dataset, name: str | None = None, *, ids: Iterable[str] | None = None
) -> "dask.array.Array":
    """A feature as a lazy array with a row for each of `ids`, by default `feature.ids`.

    Give the feature, as in `dask_array(data["motion"])`, or the dataset and the feature's name.
    """
    import dask.array

    if isinstance(feature, Dataset):
        feature = feature[name or ""]
    ids = feature.ids if ids is None else list(ids)
    lengths = np.unique(feature.lengths(ids))
    if len(lengths) > 1:
        raise UsageError(
            f"Rows of {feature.stage} differ in length, so they do not stack. "
            "Use torch_dataset, or `reelcache export --layout zarr`."
        )
    shape = (int(lengths[0]) if ids else 0, *(size or 0 for size in feature.shape[1:]))
    step = max(1, _CHUNK_BYTES // max(math.prod(shape) * feature.dtype.itemsize, 1))
    array: dask.array.Array = dask.array.from_array(
        _Stacked(feature, ids, shape),
        chunks=(step, *(-1 for _ in shape)),
        name=False,
        fancy=False,
        meta=np.empty((0,) * (1 + len(shape)), feature.dtype),
    )
    return array


class _Stacked:
    """The slicing that dask needs, so that a slice of the array reads only its own rows."""

    def __init__(self, feature: Feature, ids: Sequence[str], row_shape: tuple[int, ...]) -> None:
        self._feature, self._ids = feature, ids
        self.shape, self.dtype = (len(ids), *row_shape), feature.dtype
        self.ndim = len(self.shape)

    def __getitem__(self, index: Any) -> Array:
        rows, *within = index if isinstance(index, tuple) else (index,)
        if isinstance(rows, slice):
            return self._feature.batch(self._ids[rows])[(slice(None), *within)]
        return np.asarray(self._feature[self._ids[rows]][tuple(within)])
