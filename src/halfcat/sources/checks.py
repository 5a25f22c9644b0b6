"""What arrays and indices have to be, for rows to be read."""

import sys
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.errors import ShapeError


def checked_array(array: Any, name: str) -> Any:
    """``array``, if it is a NumPy array or a dense CPU tensor with rows."""
    if is_tensor(array):
        if not array.is_cpu or array.layout is not sys.modules["torch"].strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor on the CPU, not {array.layout} on {array.device}")
    elif not isinstance(array, np.ndarray) or hasattr(array, "mask"):
        raise TypeError(f"{name} must be a NumPy array or a CPU tensor, not a {type(array).__name__}")
    if not array.ndim:
        raise ShapeError(f"{name} is 0-d, so it has no rows")
    return array


def as_integers(values: Any, name: str) -> np.ndarray:
    """A list, array or tensor of integers as an array."""
    array = values.numpy(force=True) if is_tensor(values) else np.asarray(values)
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise TypeError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    return array.astype(np.int64)


def as_rows(index: Any, count: int) -> np.ndarray:
    """``index`` as a row-major int64 array, whose range may be left for a ``Gather`` to check."""
    rows = as_integers(index, "indices")
    if rows.dtype.kind == "u":  # the cast would make a huge one negative
        rows = checked_rows(rows, count)
    return rows.astype(np.int64, order="C", copy=False)


def checked_rows(index: Any, count: int) -> np.ndarray:
    """``index`` as int64 row numbers from 0 to ``count`` - 1. A negative index counts from the end."""
    rows = as_integers(index, "indices")
    if rows.dtype == np.int64 and rows.view(np.uint64).max(initial=0) < count:
        return rows
    low, high = (int(rows.min()), int(rows.max())) if rows.size else (0, -1)
    if low < -count or high >= count:
        raise IndexError(f"index {low if low < -count else high} is out of range for {count} rows")
    rows = rows.astype(np.int64, copy=False)
    return np.where(rows < 0, rows + count, rows) if low < 0 else rows
