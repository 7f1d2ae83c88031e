"""Turns what an extractor gave into rows as they are stored: numpy, with features in float16.

A wave's values are converted together and on their device, so only the final bytes come back.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reelcache.extract.engine.device import Transfers
from reelcache.extract.items import Result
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
