"""``Shards``."""

import math
from collections.abc import Iterable
from types import EllipsisType
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.dispatch import untraced
from halfcat.errors import ShapeError
from halfcat.joins import cat
from halfcat.sources.checks import checked_array
from halfcat.sources.mapped import by_reference
from halfcat.sources.rows import RowMap
from halfcat.sources.taking import take_rows


class Shards:
    """Arrays or CPU tensors seen as their join on dim 0, which is never made.

    The shards share a dtype and the shape of a row. Indexing copies the rows that it names.
    A shard that is a mapped file is pickled as a reference to the file.

    >>> shards = hc.Shards([np.array([[1, 2], [3, 4]]), np.array([[5, 6]])])
    >>> shards.shape
    (3, 2)
    >>> shards[[2, 0]]
    array([[5, 6],
           [1, 2]])
    """

    def __init__(self, arrays: Iterable[Any]) -> None:
        if hasattr(arrays, "shape") or not isinstance(arrays, Iterable):
            raise TypeError(f"the shards must be a sequence of arrays, not a {type(arrays).__name__}")
        pieces: list[Any] = []
        for i, array in enumerate(arrays):
            inner = array.arrays if isinstance(array, Shards) else [checked_array(array, f"shard {i}")]
            pieces += inner
            first, shard = pieces[0], inner[0]
            if is_tensor(shard) != is_tensor(first) or shard.dtype != first.dtype:
                raise TypeError(f"shard {i} has dtype {shard.dtype}, but shard 0 has {first.dtype}")
            if shard.shape[1:] != first.shape[1:]:
                rows = f"rows of shape {tuple(shard.shape[1:])}, but shard 0 has {tuple(first.shape[1:])}"
                raise ShapeError(f"shard {i} has {rows}")
        if not pieces:
            raise ShapeError("there are no shards")
        self.arrays: tuple[Any, ...] = tuple(pieces)
        #: Shard ``i`` holds the rows from ``offsets[i]`` to ``offsets[i + 1]``.
        self.offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
        self.shape: tuple[int, ...] = (int(self.offsets[-1]), *first.shape[1:])
        self.dtype = first.dtype
        self.ndim = len(self.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.row_map = RowMap(self.arrays, self.offsets)

    def __len__(self) -> int:
        return self.shape[0]

    @untraced
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            first, *rest = (slice(None), *index) if not index or index[0] is Ellipsis else index
            if not all(isinstance(x, int | np.integer | slice | EllipsisType | None) for x in rest):
                raise TypeError("only the first axis of Shards can be indexed with an array")
            rows = self[first]
            return rows[(slice(None),) * (rows.ndim - self.ndim + 1) + tuple(rest)]
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step == 1:
                return self.row_map.span(start, max(start, stop))
            index = np.arange(start, stop, step)
        elif str(getattr(index, "dtype", "")).endswith("bool"):
            if tuple(index.shape) != self.shape[:1]:
                raise IndexError(f"the mask has shape {tuple(index.shape)}, but there are {len(self)} rows")
            index = np.flatnonzero(np.asarray(index))
        return take_rows(self.row_map, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("shards cannot become one array without a copy")
        return np.asarray(cat(self.arrays), dtype)

    def __reduce__(self) -> Any:
        return Shards, (by_reference(self.arrays),)

    def __repr__(self) -> str:
        return f"Shards({len(self.arrays)} arrays, shape={self.shape}, dtype={self.dtype})"
