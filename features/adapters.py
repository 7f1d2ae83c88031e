"""A stored dataset for one's own trainer: as a PyTorch dataset, or as lazy dask arrays."""

import math
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from reelcache.features.annotations import Question
from reelcache.features.common.errors import UsageError, unknown
from reelcache.features.common.progress import notify
from reelcache.features.common.rows import Array
from reelcache.features.datasets import task_of
from reelcache.features.gaps import describe_gaps, find_gaps, ids_read
from reelcache.features.store import Dataset, Feature

if TYPE_CHECKING:
    import dask.array

_CHUNK_BYTES = 2**26
_LENGTHS = ".lengths"


class Samples:
    """What `torch_dataset` returns. A DataLoader needs only its length and indexing."""

    def __init__(
        self,
        data: Dataset,
        features: Sequence[str],
        items: Sequence[Question],
        classes: Sequence[str],
    ) -> None:
        self._data, self.features, self.items = data, list(features), list(items)
        self.classes = list(classes)  # what "label" indexes
        self._task = task_of(data.annotations.kind)
        self._ragged = {name for name in features if data[name].shape[0] is None}

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.items[index]
        sample: dict[str, Any] = {"id": item.id}
        if "labels" in self._task.answer_columns:  # -1 throughout if it is unlabelled
            has_K = np.isin(self.classes, item.labels or ())
            sample["labels"] = has_K.astype(np.float32) - (item.labels is None)
        elif "target" in self._task.answer_columns:
            sample["target"] = np.float32(math.nan if item.target is None else item.target)
        elif self._task.target:
            sample["answer"] = -1 if item.answer is None else item.answer
            if self.classes:
                sample["label"] = sample["answer"]
        if item.choices:
            sample["choices"] = len(item.choices)
        for name in self.features:
            feature = self._data[name]
            per = self._data.stages[feature.stage].per
            ids = ids_read(item, per)
            is_several = len(ids) > 1  # choices, or a pair, get an axis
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
    annotations, task = data.annotations, task_of(data.annotations.kind)
    classes = task.classes(annotations.split("train") or annotations.questions.values())
    items = task.numbered(annotations.questions.values(), classes)
    if split is not None:
        splits = {question.split for question in items}
        if split not in splits:
            raise unknown("split", split, splits)
        items = [question for question in items if question.split == split]
    elif not (task.has_text and items):
        items += annotations.unlisted()
    needs = {data[name].stage: False for name in names}
    for warning in data.check_rows(needs):
        notify(warning)
    whole, gaps = find_gaps(items, needs, data, data.stages)
    if gaps and not skip_missing:
        raise UsageError(
            f"{len(items) - len(whole):,} of {len(items):,} samples lack features:\n"
            f"{describe_gaps(gaps)}\n"
            "Name fewer features, or pass skip_missing=True to leave those samples out."
        )
    return Samples(data, names, whole, classes)


def dask_array(
    feature: Feature | Dataset,
    name: str | None = None,
    *,
    ids: Iterable[str] | None = None,
    end_to_end: bool = False,
) -> "dask.array.Array":
    """A feature as a lazy array with a row for each of `ids`, by default `feature.ids`.

    Give the feature, as in `dask_array(data["motion"])`, or the dataset and the feature's name.
    With `end_to_end`, rows of any lengths are joined on their first axis; see `feature.lengths`.
    """
    import dask.array

    if isinstance(feature, Dataset):
        feature = feature[name or ""]
    ids = feature.ids if ids is None else list(ids)
    if end_to_end:
        return _end_to_end(feature, ids)
    lengths = np.unique(feature.lengths(ids))
    if len(lengths) > 1:
        raise UsageError(
            f"Rows of {feature.stage} differ in length, so they do not stack. "
            "Pass end_to_end=True, or use torch_dataset."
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


def _end_to_end(feature: Feature, ids: Sequence[str]) -> "dask.array.Array":
    import dask.array

    step = max(1, _CHUNK_BYTES * len(feature) // max(feature.nbytes, 1))
    groups = [ids[start : start + step] for start in range(0, len(ids), step)] or [[]]
    inner = tuple(size or 0 for size in feature.shape[1:])
    array: dask.array.Array = dask.array.map_blocks(
        lambda block_id: feature.concatenated(groups[block_id[0]]),
        chunks=(tuple(int(feature.lengths(group).sum()) for group in groups), *zip(inner)),
        meta=np.empty((0, *inner), feature.dtype),
        name=f"{feature.stage}-{uuid.uuid4().hex}",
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
