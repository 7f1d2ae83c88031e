"""Reads the plain data in published pickles without running any of the code that they name."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.errors import UsageError
from reelcache.features.rows import Array


def read_pickle(path: Path) -> Any:
    """Lists, dicts, strings and numbers as they are; arrays as objects for `numpy.asarray`."""
    try:
        with path.open("rb") as file:
            return _DataUnpickler(file).load()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(f"{path} is not a pickle of plain data: {error}.") from None


class _Dtype:
    """Stands in for NumPy's own, whose unpickling trusts the file with memory layouts."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufU":
            raise ValueError(f"it holds an array of type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.values: Array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Array:
    values: Array = np.frombuffer(data, dtype.dtype).reshape(shape, order=order)
    return values


def _whole_array(*arguments: Any) -> _Array:
    array = _Array()
    array.values = _from_buffer(*arguments)
    return array


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: np.frombuffer(
        data, dtype.dtype
    ).item(),
    ("numpy.core.numeric", "_frombuffer"): _whole_array,
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),  # bytes, in protocol 2
    ("collections", "OrderedDict"): OrderedDict,
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _STAND_INS:
            raise ValueError(f"it asks to run {module}.{name}, which reelcache never does")
        return _STAND_INS[key]


def read_id_list(path: Path) -> list[str]:
    ids = read_pickle(path)
    if isinstance(ids, _Array):
        ids = ids.values.tolist()
    if not isinstance(ids, list | tuple) or not all(isinstance(id, str) for id in ids):
        raise UsageError(f"{path} must hold a list of video ids, as text.")
    return list(ids)
