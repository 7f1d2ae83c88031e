"""The plain data in published pickles. No code that a pickle names is ever run."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array


def read_pickle(path: Path) -> Any:
    """Lists, dicts, strings and numbers as they are; arrays as objects for `numpy.asarray`."""
    try:
        with path.open("rb") as file:
            return _DataUnpickler(file, encoding="latin-1").load()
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
    def __init__(self, values: Array | None = None) -> None:
        self.values = np.empty(0) if values is None else values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)


def _from_buffer(
    data: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C"
) -> Array:
    if isinstance(data, str):  # Python 2 pickled bytes as text
        data = data.encode("latin-1")
    values: Array = np.frombuffer(data, dtype.dtype).reshape(shape, order=order)
    return values


class _Dict(dict[Any, Any]):
    """Takes attributes, as a state dict's OrderedDict has one."""


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _from_buffer(data, dtype, ()).item()


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda shape, code, data: _Array(_from_buffer(data, _Dtype(code), shape)),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): lambda *arguments: _Array(_from_buffer(*arguments)),
    ("builtins", "dict"): _Dict,
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),  # bytes, in protocol 2
    ("collections", "OrderedDict"): _Dict,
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


class _Call:
    """Pickles as the given call."""

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def portable_array(array: Array) -> object:
    """NumPy 2's own pickles name a module that older versions lack."""
    return _Call(np.ndarray, (array.shape, array.dtype.name, array.tobytes()))


def write_pickle(path: Path, value: object) -> None:
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, protocol=3)  # the papers' code runs on Python 3.6
        pickler.fast = True  # keeps no memo of what it has written
        pickler.dump(value)


def write_pickled_dict(path: Path, items: Iterator[tuple[str, object]]) -> None:
    """Write a dict without ever holding all of it."""
    write_pickle(path, _Call(dict, (), None, None, items))
