"""Rows of one source, by an index of any shape."""

import sys
from typing import Any

import numpy as np

from halfcat import settings
from halfcat.backends import backend_of
from halfcat.backends.base import Backend
from halfcat.errors import ShapeError
from halfcat.kernels.gather.state import ROWS
from halfcat.sources.checks import as_rows, checked_rows
from halfcat.sources.columns import Column
from halfcat.sources.gathering import Gather
from halfcat.sources.plans import is_plain_tensor
from halfcat.sources.rows import RowMap

#: Below this many bytes, NumPy or torch copies the rows of one array sooner than a call is planned.
PLANNED_BYTES = 256 * 1024


def _is_written_directly(backend: Backend, source: RowMap, out: Any) -> bool:
    """Whether filling ``out``'s bytes is all that writing it takes."""
    if type(out) not in backend.plain_types or not backend.is_row_major(out):
        return False
    if isinstance(out, np.ndarray):
        is_plain = (
            out.flags.writeable and out.dtype.isnative and not (out.dtype.hasobject or out.dtype.metadata)
        )
    else:
        is_plain = out.is_cpu and all(source.places()) and is_plain_tensor(out) and not out.is_inference()
    return is_plain and not backend.may_overlap(source.arrays, [out])


def take_rows(source: RowMap, index: Any, dtype: Any = None, out: Any = None) -> Any:
    """``dtype`` is of the source's library."""
    backend, rows = backend_of(source.arrays[0]), as_rows(index, source.starts[-1])
    shape, flat = (*rows.shape, *source.row_shape), rows.ravel()
    if out is not None:
        if (given := backend.shapes([out], "out")[0]) != shape:
            raise ShapeError(f"out has shape {given}, but shape {shape} is needed")
        backend.check_casts(source.arrays[:1], dtype := out.dtype)
    column = Column(source, None, ROWS, source.dtype if dtype is None else dtype)
    is_small = len(source.arrays) == 1 and column.row_bytes * len(flat) < PLANNED_BYTES
    if (is_small and settings.current.delegate) or backend.in_mode():
        result = column.read(checked_rows(flat, column.extent))
    elif out is not None and _is_written_directly(backend, source, out):
        Gather([column], [dtype])(flat, len(flat), lambda *_: out)
        if backend.name == "torch":
            sys.modules["torch"].autograd.graph.increment_version(out)
        return out
    else:
        ((result,),) = Gather([column], [column.dtype])(flat, len(flat))
    result = result if rows.ndim == 1 else result.reshape(shape)
    if out is None:
        return result if shape else result[()]
    backend.assign([out], [result])
    return out
