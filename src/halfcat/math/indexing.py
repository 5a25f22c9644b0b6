"""Indexing. Each function returns a new array; ``out=input`` updates in place.

An index out of range is an IndexError, with nothing written. As in torch, only ``index_fill`` and ``put``
count a negative index from the end.
"""

from typing import Any

from halfcat.errors import ShapeError
from halfcat.math import operations as ops
from halfcat.math.route import run, side_of, written


def index_select(input: Any, dim: int, index: Any, *, out: Any = None) -> Any:
    """The slices of ``input`` along ``dim`` that the vector ``index`` names."""
    return run(ops.INDEX_SELECT, out, (input, dim, index))


def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input`` with ``alpha`` times slice ``i`` of ``source`` added to slice ``index[i]``, rounded once.

    >>> ones = torch.ones(4096, dtype=torch.float16)
    >>> hc.math.index_add(ones[:2], 0, torch.zeros(4096, dtype=torch.int64), ones, alpha=0.25)
    tensor([1.0250e+03, 1.0000e+00], dtype=torch.float16)
    """
    return run(ops.INDEX_ADD, out, (input, dim, index, source, alpha))


def index_fill(input: Any, dim: int, index: Any, value: Any, *, out: Any = None) -> Any:
    """``input`` with the slices that ``index`` names set to ``value``."""
    return run(ops.INDEX_FILL, out, (input, dim, index, value))


def gather(input: Any, dim: int, index: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, j] = input[i, index[i, j]]``."""
    return run(ops.GATHER, out, (input, dim, index))


def scatter(input: Any, dim: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, index[i, j]] = src[i, j]``, or the number ``src``. The last one wins."""
    return run(ops.SCATTER, out, (input, dim, index, src))


def scatter_add(input: Any, dim: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, index[i, j]] += src[i, j]``, with each total rounded once."""
    return run(ops.SCATTER_ADD, out, (input, dim, index, src))


def _vector(x: Any) -> Any:
    return x if x.ndim == 1 else x.reshape(-1)


def put(input: Any, index: Any, source: Any, accumulate: bool = False, *, out: Any = None) -> Any:
    """``scatter``, or ``scatter_add`` with ``accumulate``, at positions counted in row-major order.

    >>> hc.math.put(np.zeros((2, 2), np.float16), [0, -1], np.array([5, 7], np.float16))
    array([[5., 0.],
           [0., 7.]], dtype=float16)
    """
    side, operation = side_of(input, index, source, out), ops.PUT_ADD if accumulate else ops.PUT
    x = side.array(input, "input")
    index, source = _vector(side.indices(index, x)), _vector(side.array(source, "source"))
    if source.shape != index.shape:
        raise ShapeError(f"source has {source.shape[0]} elements, but index has {index.shape[0]}")
    if out is not None and side.BACKEND.shapes([out], "out") == [x.shape] and side.is_row_major(out):
        run(operation, _vector(out), (_vector(x), 0, index, source))
        return out
    result = run(operation, None, (_vector(x), 0, index, source))
    result = result if x.ndim == 1 else result.reshape(x.shape)
    return result if out is None else written(side, out, result)


def nonzero(input: Any, *, out: Any = None) -> Any:
    """The int64 coordinates of the elements that are not zero: a row for each, in row-major order.

    >>> hc.math.nonzero(np.array([[0, 2], [np.nan, -0.0]], np.float16))
    array([[0, 1],
           [1, 0]])
    """
    return run(ops.NONZERO, out, (input,))
