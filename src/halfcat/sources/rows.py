"""``RowMap``: which array holds each row of a source, and the reading of rows by NumPy or torch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.joins import cat


def _select(array: Any, rows: np.ndarray) -> Any:
    if not is_tensor(array):
        # `take` is the faster, but it first copies the whole of an array that is strided or unaligned.
        plain = np.asarray(array)
        return plain.take(rows, 0) if plain.flags.c_contiguous and plain.flags.aligned else plain[rows]
    torch = sys.modules["torch"]
    index = torch.from_numpy(rows if rows.flags.writeable else rows.copy())
    if array.ndim == 1:  # for which index_select lacks some dtypes
        return array[:, None].index_select(0, index).squeeze_(1)
    return array.index_select(0, index)


class RowMap:
    """Arrays of one dtype and shape of row. Array ``i`` has rows ``starts[i]`` to ``starts[i + 1]``."""

    def __init__(self, arrays: Sequence[Any], starts: Any) -> None:
        self.arrays, self.starts = arrays, starts
        self.dtype, self.row_shape = arrays[0].dtype, tuple(arrays[0].shape[1:])
        #: The ``places`` that the kernels were last told of, and what they were told.
        self.described: tuple[list[Any], Any] | None = None

    @staticmethod
    def of(source: Any) -> "RowMap":
        """That of an array, a tensor or Shards."""
        return getattr(source, "row_map", None) or RowMap((source,), (0, source.shape[0]))

    def places(self) -> list[Any]:
        """Changes when a tensor moves, as in ``share_memory_`` or ``t_``, or starts to record gradients."""
        if not is_tensor(self.arrays[0]):
            return []
        return [(x.data_ptr(), x.nbytes, x.stride(), x.requires_grad) for x in self.arrays]

    def select(self, rows: np.ndarray) -> Any:
        """A new array of these rows, which are in range."""
        if len(self.arrays) == 1 or not len(rows):
            return _select(self.arrays[0], rows)
        owners = np.searchsorted(self.starts, rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        used, firsts = np.unique(owners[order], return_index=True)
        groups = np.split((rows - self.starts[owners])[order], firsts[1:])
        parts = [_select(self.arrays[i], group) for i, group in zip(used, groups, strict=True)]
        return _select(cast(cat(parts), self.dtype), np.argsort(order))  # a join makes the byte order native

    def span(self, start: int, stop: int) -> Any:
        """A new array of the rows from ``start`` to ``stop``."""
        first, last = np.searchsorted(self.starts[1:-1], (start, stop), "right")
        bounds = zip(self.arrays[first : last + 1], self.starts[first : last + 1], strict=True)
        return cast(cat([array[max(start - at, 0) : stop - at] for array, at in bounds]), self.dtype)


def cast(array: Any, dtype: Any) -> Any:
    """``array`` in row-major order, as ``dtype`` of its own library. It is copied only if need be."""
    return array.to(dtype).contiguous() if is_tensor(array) else array.astype(dtype, order="C", copy=False)
