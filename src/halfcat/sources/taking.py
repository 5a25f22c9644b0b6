"""Rows of one array, tensor or Shards, by an index of any shape."""

import ctypes
from typing import Any

from halfcat.backends import BY_TYPE, backend_of
from halfcat.backends.base import Backend, is_traced
from halfcat.dispatch import attempt
from halfcat.errors import ShapeError
from halfcat.kernels.gather.state import ROWS
from halfcat.sources.checks import as_rows, checked_array, checked_rows
from halfcat.sources.columns import Column
from halfcat.sources.gathering import TAKE
from halfcat.sources.plans import codes_of, source_of
from halfcat.sources.rows import RowMap


def _by_kernels(backend: Backend, source: Any, index: Any, dtype: Any, out: Any) -> Any:
    """The rows, or None. The builtin has to have been loaded."""
    codes = codes_of(backend, source.dtype, dtype, dtype)
    if codes and type(source) is RowMap:
        described = None if backend.in_mode() else source_of(source, codes[0])
        source = described and ctypes.addressof(described)
    return attempt(TAKE, backend, out, (source, index, codes)) if codes and source is not None else None


def take_rows(source: Any, index: Any, dtype: Any = None, out: Any = None) -> Any:
    """``source`` is a RowMap, an array or a tensor. ``dtype`` is of its library."""
    backend = BY_TYPE.get(type(source)) or backend_of(source.arrays[0] if type(source) is RowMap else source)
    dtype = getattr(out, "dtype", source.dtype) if dtype is None else dtype
    is_ready = not is_traced() and backend in TAKE.ready and type(index) is not list
    if is_ready and (result := _by_kernels(backend, source, index, dtype, out)) is not None:
        return result

    column = Column(
        source if type(source) is RowMap else RowMap.of(checked_array(source, "the source")),
        None,
        ROWS,
        dtype,
    )
    rows = as_rows(index, column.extent)
    shape, flat = (*rows.shape, *column.source.row_shape), rows.ravel()
    if out is not None:
        if (given := backend.shapes([out], "out")[0]) != shape:
            raise ShapeError(f"out has shape {given}, but shape {shape} is needed")
        backend.check_casts(column.source.arrays[:1], dtype)
    result = None
    if not is_traced() and TAKE.load(backend, len(flat) * column.row_bytes):
        if out is not None and _by_kernels(backend, source, rows, dtype, out) is not None:
            return out
        result = _by_kernels(backend, source, flat, dtype, None)
    if result is None:
        result = column.read(checked_rows(flat, column.extent))
    result = result if rows.ndim == 1 else result.reshape(shape)
    if out is None:
        return result if shape else result[()]
    backend.assign([out], [result])
    return out
