"""``Ragged``."""

from operator import index as as_index
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.errors import ShapeError
from halfcat.sources.checks import as_integers, checked_array, checked_rows
from halfcat.sources.mapped import by_reference
from halfcat.sources.shards import Shards


class Ragged:
    """Rows of many lengths: row ``i`` is ``values[offsets[i]:offsets[i + 1]]``.

    ``values`` is an array, a CPU tensor or ``Shards``, and ``offsets`` has an entry more than the rows.

    >>> tokens = hc.Ragged(np.array([4, 5, 6, 7]), [0, 3, 4])
    >>> len(tokens), tokens[0]
    (2, array([4, 5, 6]))
    """

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = values if isinstance(values, Shards) else checked_array(values, "values")
        # A tensor's memory can move, as when it is sent to another process.
        offsets = as_integers(offsets.clone() if is_tensor(offsets) else offsets, "offsets")
        if offsets.ndim != 1 or not offsets.size:
            raise ShapeError(f"offsets has shape {offsets.shape}, but (rows + 1,) is needed")
        falls = offsets[1:] < offsets[:-1]
        if falls.any():
            i = int(falls.argmax())
            raise ValueError(f"offsets fall from {offsets[i]} to {offsets[i + 1]} at row {i}")
        if offsets[0] < 0 or offsets[-1] > len(values):
            raise ValueError(
                f"offsets run from {offsets[0]} to {offsets[-1]}, but there are {len(values)} values"
            )
        self.offsets = np.require(offsets, np.int64, ["C", "A", "E"])
        self.dtype = values.dtype

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError("a slice of ragged rows cannot have a step: use hc.take")
            return Ragged(self.values, self.offsets[start : max(start, stop) + 1])
        row = checked_rows(as_index(index), len(self))
        return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]

    def __reduce__(self) -> Any:
        return Ragged, tuple(by_reference((self.values, self.offsets)))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, dtype={self.dtype})"
