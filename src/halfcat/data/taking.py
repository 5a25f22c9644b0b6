"""``take``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from halfcat.backends import BY_TYPE, is_tensor
from halfcat.data.batcher import casts_of, dtype_beside, plain_column
from halfcat.data.fields import Fields
from halfcat.dispatch import untraced
from halfcat.errors import ShapeError
from halfcat.ops.copy import check_one_target
from halfcat.sources import Ragged, Shards
from halfcat.sources.checks import checked_rows
from halfcat.sources.columns import offsets_of
from halfcat.sources.gathering import Gather
from halfcat.sources.taking import take_rows


def _take_ragged(source: Ragged, index: Any, dtype: Any) -> Any:
    rows, column = checked_rows(index, len(source)), plain_column(source, dtype)
    if rows.ndim > 1:
        raise ShapeError(f"ragged rows are taken by a vector of indices, not by shape {rows.shape}")
    ((values,),) = Gather([column], [column.dtype])(rows.ravel(), rows.size)
    return Ragged(values, offsets_of(column.lengths(rows))) if rows.ndim else values


@untraced
def _take_composite(source: Any, index: Any, dtype: Any, out: Any) -> Any:
    if isinstance(source, Shards):
        return take_rows(
            source.row_map, index, None if dtype is None else dtype_beside(source.dtype, dtype), out
        )
    if out is not None:
        raise TypeError(
            f"out takes the rows of one array, tensor or Shards, not of a {type(source).__name__}"
        )
    if isinstance(source, Ragged):
        return _take_ragged(source, index, dtype)
    fields = Fields(source)
    casts = casts_of(fields, dtype) if fields.kind or isinstance(dtype, Mapping) else {None: dtype}
    chosen, named = fields.rows(index), zip(fields.names, fields.sources, strict=True)
    return fields.rebuilt(
        [None if x is None else take(x, chosen, dtype=casts.get(name)) for name, x in named]
    )


def take(source: Any, index: Any, *, dtype: Any = None, out: Any = None) -> Any:
    """Copy the rows that ``index`` names, as ``source[index]`` does, cast in the same pass.

    ``source`` is an array, a tensor, ``Shards`` or ``Ragged``, or several as a ``Loader`` takes them.

    >>> hc.take(np.arange(6, dtype=np.uint8).reshape(3, 2), [2, 0], dtype=np.float16)
    array([[4., 5.],
           [0., 1.]], dtype=float16)
    """
    check_one_target(dtype, out)
    if type(source) in BY_TYPE or isinstance(source, np.ndarray) or is_tensor(source):
        return take_rows(source, index, None if dtype is None else dtype_beside(source.dtype, dtype), out)
    return _take_composite(source, index, dtype, out)
