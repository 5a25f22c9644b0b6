"""``topk``, ``argmax`` and ``argmin``. Of equal values, the first is chosen."""

from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from halfcat.backends import BY_TYPE, backend_for
from halfcat.backends.base import Backend
from halfcat.core.shapes import checked_axis, integer
from halfcat.dispatch import call
from halfcat.errors import AxisError, ShapeError
from halfcat.joins import UNSET, cat, either_name
from halfcat.kernels.math.state import NAN_LAST, SMALLEST
from halfcat.math.indexing import gather
from halfcat.math.naming import named
from halfcat.math.shards import with_rows
from halfcat.ops.math import check_out, written
from halfcat.ops.topk import TopIndices
from halfcat.sources import Shards

_LARGEST, _SMALLEST = TopIndices("topk", 0), TopIndices("topk", SMALLEST | NAN_LAST)


class TopK(NamedTuple):
    values: Any
    indices: Any


def _pieces(input: Any) -> tuple[Backend, list[Any], tuple[int, ...]]:
    """The arrays that make up the input on dim 0, and its shape."""
    if type(input) is Shards:
        return backend_for(input.arrays[0]), with_rows(input) or [input.arrays[0]], input.shape
    backend = BY_TYPE.get(type(input)) or backend_for(input)
    x = backend.array(input, "input")
    return backend, [x if x.ndim else x.reshape(1)], tuple(x.shape)


def _indices(operation: TopIndices, backend: Backend, x: Any, axis: int, k: int) -> Any:
    if x.shape[axis] == k == 1:
        return backend.library.zeros(x.shape, dtype=backend.int64, device=x.device)
    return call(operation, backend, None, (x, axis, k))


def _best(operation: TopIndices, backend: Backend, pieces: list[Any], axis: int, k: int) -> TopK:
    """Where the pieces cut ``axis``, it takes the best of each piece's best."""
    found = []
    for x in pieces:
        indices = _indices(operation, backend, x, axis, min(k, x.shape[axis]))
        values = (
            gather(x, axis, indices) if backend.is_half(x.dtype) else backend.take_along(x, indices, axis)
        )
        found.append(TopK(values, indices))
    if len(found) == 1:
        return found[0]
    values = cat([part.values for part in found])
    if axis:
        return TopK(values, cat([part.indices for part in found]))
    starts = accumulate([0, *map(len, pieces)])
    indices = cat([part.indices + start for part, start in zip(found, starts, strict=False)])
    values, winners = _best(operation, backend, [values], 0, k)
    return TopK(values, backend.take_along(indices, winners, 0))


def topk(
    input: Any,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Any = None,
    axis: int = UNSET,
) -> TopK:
    """The ``k`` largest or smallest values along ``dim``, and their indices. NaN is above every number.

    They are always sorted, the best first. float32 runs on the kernels too.

    >>> hc.math.topk(np.array([1, 7, 3, 7], np.float32), 3)
    TopK(values=array([7., 7., 3.], dtype=float32), indices=array([1, 3, 2]))
    """
    backend, pieces, shape = _pieces(input)
    dim = checked_axis(dim if axis is UNSET else either_name(dim, axis, -1), len(shape) or 1, "the input")
    k, size = integer(k), shape[dim] if shape else 1
    if not 0 <= k <= size:
        raise ShapeError(f"k is {k}, but the input has size {size} in dim {dim}: it must be from 0 to that")
    best = _best(_LARGEST if largest else _SMALLEST, backend, pieces, dim, k)
    best = best if shape or not k else TopK(best.values[0], best.indices[0])
    if out is None:
        return best
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError("out must be a pair: an array for the values and one for the indices")
    check_out(backend, out[1], best.indices)
    return TopK(written(backend, out[0], best.values), written(backend, out[1], best.indices))


def _index_of(name: str, flags: int, summary: str) -> Callable[..., Any]:
    operation = TopIndices(name, flags)

    def function(
        input: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        out: Any = None,
        axis: int | None = UNSET,
        keepdims: bool = False,
    ) -> Any:
        backend, pieces, shape = _pieces(input)
        dim, keepdim = dim if axis is UNSET else either_name(dim, axis, None), keepdim or keepdims
        along = 0 if dim is None else checked_axis(dim, len(shape) or 1, "the input")
        reduced = range(len(shape)) if dim is None else range(along, min(along + 1, len(shape)))
        if 0 in [shape[d] for d in reduced]:
            raise AxisError(f"the input has shape {shape}, so it has no {name[3:]}imum to find")
        pieces = [x.reshape(prod(x.shape)) for x in pieces] if dim is None else pieces
        if len(pieces) == 1:
            indices = _indices(operation, backend, pieces[0], along, 1)
        else:
            indices = _best(operation, backend, pieces, along, 1).indices
        kept = [1 if d in reduced else size for d, size in enumerate(shape) if keepdim or d not in reduced]
        indices = indices.reshape(kept)
        return written(backend, out, indices[()] if backend.name == "numpy" and not kept else indices)

    return named(function, name, summary)


argmax = _index_of(
    "argmax", 0, "The index of the first NaN, or else of the greatest value. With no ``dim``, a flat one."
)
argmin = _index_of(
    "argmin", SMALLEST, "The index of the first NaN, or else of the least value. With no ``dim``, a flat one."
)
