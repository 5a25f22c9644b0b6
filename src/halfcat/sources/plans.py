"""Describes columns to the gather kernels, or finds that they cannot read them."""

import ctypes
import math
from functools import cache
from typing import Any

import numpy as np

from halfcat.backends import backend_of_dtype, is_tensor
from halfcat.backends.base import Backend
from halfcat.core.table import KIND_MASK, KIND_SHIFT, MAX_RANK, OPAQUE, UINT8, encode_dtype
from halfcat.kernels.gather.state import (
    FILL_BYTES,
    KINDS,
    LABELS,
    NARROW_INTEGERS,
    PADDED,
    ROWS,
    ColumnPlan,
    Shard,
    Source,
)
from halfcat.sources.columns import LENGTH_ROLES, Column, fill_bytes
from halfcat.sources.mapped import address_and_strides
from halfcat.sources.rows import RowMap

#: Entries of the lookup table for each shard. Trades its size against steps from one shard to the next.
LOOKUP_ENTRIES = 16


@cache
def codes_of(backend: Backend, source: Any, target: Any, result: Any) -> tuple[int, int, int, int] | None:
    """The codes of ``source`` and ``target``, the cast's slot and the code of ``result``; or None.

    ``result`` is ``target`` as a dtype of ``backend``, which has been linked.
    """
    backend.learn_dtypes()
    if not (result_code := backend.dtype_codes().get(result)):
        return None
    names = [str(dtype).removeprefix("torch.") for dtype in (source, target)]
    source_code, code = encode_dtype(names[0], source.itemsize, 0), encode_dtype(names[1], target.itemsize, 0)
    if source == target:
        return code, code, 0, result_code
    number = NARROW_INTEGERS.index(names[0]) + 1 if names[0] in NARROW_INTEGERS else 0
    source_kind, kind = (x >> KIND_SHIFT & KIND_MASK for x in (source_code, code))
    own = backend_of_dtype(source)
    if kind <= UINT8 or (source_kind == OPAQUE and not number) or not own.kernels_cast(source, target):
        return None
    return source_code, code, number and (2 * number + (own.name == "numpy")) * KINDS + kind, result_code


def _is_plain(tensor: Any) -> bool:
    """Whether its bytes are all that there is to it, and are still there."""
    is_flagged = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    if type(tensor) not in backend_of_dtype(tensor.dtype).plain_types or is_flagged:
        return False
    return tensor.untyped_storage().nbytes() > 0


def _row_major(shape: tuple[int, ...], width: int) -> list[int]:
    return [width * math.prod(shape[d + 1 :]) * (size != 1) for d, size in enumerate(shape)]


def _add_shards(source: Source, origins: list[int], steps: list[int], stops: np.ndarray) -> None:
    shards = np.array([stops, origins, steps]).T.copy()
    source.shift = (source.extent // (LOOKUP_ENTRIES * len(stops))).bit_length()
    lookup = stops.searchsorted(np.arange(0, source.extent, 1 << source.shift), "right").astype(np.int32)
    source.shards = shards.ctypes.data_as(ctypes.POINTER(Shard))
    source.lookup = lookup.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
    source.tables = shards, lookup


def _describe(rows: RowMap, dtype_code: int) -> Source | None:
    shape, origins, steps, stops, layouts = rows.row_shape, [], [], [], set()
    for array, start, stop in zip(rows.arrays, rows.starts, rows.starts[1:], strict=False):
        if stop > start:
            is_as_given = array.shape == (stop - start, *shape) and array.dtype == rows.dtype
            if not is_as_given or (is_tensor(array) and not _is_plain(array)):
                return None
            address, strides = address_and_strides(array)
            origins.append(address - int(start) * strides[0])
            steps.append(strides[0])
            stops.append(stop)
            layouts.add(
                tuple([stride * (size != 1) for size, stride in zip(shape, strides[1:], strict=True)])
            )
    if len(layouts) != 1 or 0 in shape or len(shape) > MAX_RANK - 2:
        return None
    layout = list(layouts.pop())
    strided = layout != _row_major(shape, rows.dtype.itemsize)
    source = Source(stops[-1], math.prod(shape), dtype_code, len(shape), strided, origins[0], steps[0])
    source.sizes[: len(shape)], source.strides[: len(shape)] = shape, layout
    if len(stops) > 1:
        _add_shards(source, origins, steps, np.array(stops))
    return source


def source_of(rows: RowMap, dtype_code: int) -> Source | None:
    """It is kept with the RowMap, for as long as the arrays stay where they are."""
    places = rows.places()
    if rows.described is None or rows.described[0] != places:
        rows.described = places, _describe(rows, dtype_code)
    return rows.described[1]


def plan_column(column: Column, result: Any) -> ColumnPlan | None:
    """``result`` is the column's dtype in the library of the results."""
    rows, role, dtype = column.source, column.role, column.dtype
    codes = codes_of(backend_of_dtype(result), dtype if role in LENGTH_ROLES else rows.dtype, dtype, result)
    if codes is None or (role != ROWS and column.offsets is None):
        return None
    source_code, dtype_code, slot, code = codes
    source = Source(rows.starts[-1], 1) if role in LENGTH_ROLES else source_of(rows, source_code)
    if source is None or (slot and source.strided):
        return None
    offsets = 0 if column.offsets is None else address_and_strides(column.offsets)[0]
    like_numpy = isinstance(dtype, np.dtype)
    plan = ColumnPlan(
        role, column.side == "left", column.multiple, offsets, dtype_code, code, like_numpy, slot
    )
    plan.source = ctypes.pointer(source)
    if role in (PADDED, LABELS):
        plan.fill[:] = fill_bytes(column.fill, dtype) * (FILL_BYTES // dtype.itemsize)
    return plan
