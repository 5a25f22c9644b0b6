"""``Gather``: reads columns for any rows."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from halfcat.backends import backend_of, backend_of_dtype
from halfcat.ops.copy import empty
from halfcat.sources.columns import Column
from halfcat.sources.mapped import address_and_strides

#: ``(shape, dtype)``: a row-major array to fill.
Allocate = Callable[[tuple[int, ...], Any], Any]


class Gather:
    """``dtypes`` are those of the columns, in the library that the results belong to."""

    def __init__(self, columns: Sequence[Column], dtypes: Sequence[Any]) -> None:
        self.columns, self.dtypes = columns, dtypes

    def __call__(self, rows: np.ndarray, batch_size: int, allocate: Allocate | None = None) -> list[Any]:
        batches = [rows[at : at + batch_size] for at in range(0, len(rows) or 1, batch_size or 1)]
        return [
            [_delivered(column.read(batch), dtype, allocate) for batch in batches]
            for column, dtype in zip(self.columns, self.dtypes, strict=True)
        ]


def _delivered(array: Any, dtype: Any, allocate: Allocate | None) -> Any:
    backend = backend_of_dtype(dtype)
    if type(array) is int or (backend_of(array) is backend and not allocate):
        return array
    result = (allocate or partial(empty, backend))(tuple(array.shape), dtype)
    ctypes.memmove(address_and_strides(result)[0], address_and_strides(array)[0], array.nbytes)
    return result
