"""Rows of one source, by an index of any shape."""

from typing import Any

from halfcat.kernels.gather.state import ROWS
from halfcat.sources.checks import checked_rows
from halfcat.sources.columns import Column
from halfcat.sources.gathering import Gather
from halfcat.sources.rows import RowMap


def take_rows(source: RowMap, index: Any, dtype: Any = None, out: Any = None) -> Any:
    rows = checked_rows(index, source.starts[-1])
    dtype = source.dtype if dtype is None else dtype
    ((result,),) = Gather([Column(source, None, ROWS, dtype)], [dtype])(rows.ravel(), rows.size)
    return result if rows.ndim == 1 else result.reshape((*rows.shape, *source.row_shape))[()]
