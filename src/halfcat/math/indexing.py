"""Indexing. Each function returns a new array; ``out=input`` updates in place.

An index out of range is an IndexError, with nothing written. As in torch, only ``index_fill`` and ``put``
count a negative index from the end. With NumPy's ``axis=``, ``dim`` is left out of the arguments.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from halfcat.backends import backend_for
from halfcat.backends.base import Backend
from halfcat.core.shapes import Shape
from halfcat.errors import ShapeError
from halfcat.joins import UNSET, either_name
from halfcat.kernels.math.state import ACCUMULATES, GATHERS, ON_SLICES, TAKES_NUMBER, WRAPS
from halfcat.math.elementwise import mul
from halfcat.math.reductions import sum
from halfcat.math.shards import evaluate
from halfcat.ops.indexing import Indexing, Nonzero
from halfcat.ops.math import row_major, written


def _zeros(grad: Any, shape: Shape) -> Any:
    return grad.new_zeros(()).expand(shape)


def _wrapped(index: Any, grad: Any, dim: int) -> Any:
    return index.remainder(max(grad.shape[dim], 1))


def _scattered(grad: Any, shape: Shape, dim: int, index: Any) -> Any:
    """The gradient of a scatter's source, which may be larger than the index."""
    import torch

    picked = gather(grad, dim, index)
    margins = [side for d in reversed(range(len(shape))) for side in (0, shape[d] - index.shape[d])]
    return torch.nn.functional.pad(picked, margins) if any(margins) else picked


def _put(grad: Any, index: Any) -> Any:
    return gather(grad, 0, _wrapped(index, grad, 0))


def _added(grad: Any, dim: int, index: Any, alpha: float) -> Any:
    picked = index_select(grad, dim, index)
    return picked if alpha == 1 else mul(picked, alpha)


_INDEX_SELECT = Indexing(
    "index_select",
    flags=GATHERS | ON_SLICES,
    derivatives={"input": lambda grad, shape, dim, index: index_add(_zeros(grad, shape), dim, index, grad)},
)
_INDEX_ADD = Indexing(
    "index_add",
    "source",
    "alpha",
    flags=ACCUMULATES | ON_SLICES,
    derivatives={"input": lambda grad: grad, "source": _added},
)
_INDEX_FILL = Indexing(
    "index_fill",
    "value",
    flags=ON_SLICES | TAKES_NUMBER | WRAPS,
    derivatives={
        "input": lambda grad, dim, index: index_fill(grad, dim, index, 0),
        "value": lambda grad, dim, index: sum(index_select(grad, dim, _wrapped(index, grad, dim).unique())),
    },
)
_GATHER = Indexing(
    "gather",
    flags=GATHERS,
    derivatives={"input": lambda grad, shape, dim, index: scatter_add(_zeros(grad, shape), dim, index, grad)},
)
_SCATTER = Indexing(
    "scatter",
    "src",
    flags=TAKES_NUMBER,
    derivatives={"input": lambda grad, dim, index: scatter(grad, dim, index, 0), "src": _scattered},
)
_SCATTER_ADD = Indexing(
    "scatter_add", "src", flags=ACCUMULATES, derivatives={"input": lambda grad: grad, "src": _scattered}
)
# These two take flattened arguments.
_PUT = Indexing(
    "put",
    "source",
    flags=WRAPS,
    derivatives={"input": lambda grad, index: index_fill(grad, 0, index, 0), "source": _put},
)
_PUT_ADD = Indexing(
    "put", "source", flags=ACCUMULATES | WRAPS, derivatives={"input": lambda grad: grad, "source": _put}
)
_NONZERO = Nonzero("nonzero", ("input",), numpy="argwhere", derivatives=None)


def _takes_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    others = function.__code__.co_argcount - 2

    @wraps(function)
    def with_axis(input: Any, *args: Any, axis: int = UNSET, **options: Any) -> Any:
        if axis is UNSET:
            return function(input, *args, **options)
        has_dim = "dim" in options or len(args) > others
        return function(input, either_name(has_dim, axis), *args, **options)

    return with_axis


@_takes_axis
def index_select(input: Any, dim: int, index: Any, *, out: Any = None) -> Any:
    """The slices of ``input`` along ``dim`` that the vector ``index`` names."""
    return evaluate(_INDEX_SELECT, out, (input, dim, index))


@_takes_axis
def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input`` with ``alpha`` times slice ``i`` of ``source`` added to slice ``index[i]``, rounded once.

    >>> ones = torch.ones(4096, dtype=torch.float16)
    >>> hc.math.index_add(ones[:2], 0, torch.zeros(4096, dtype=torch.int64), ones, alpha=0.25)
    tensor([1.0250e+03, 1.0000e+00], dtype=torch.float16)
    """
    return evaluate(_INDEX_ADD, out, (input, dim, index, source, alpha))


@_takes_axis
def index_fill(input: Any, dim: int, index: Any, value: Any, *, out: Any = None) -> Any:
    """``input`` with the slices that ``index`` names set to ``value``."""
    return evaluate(_INDEX_FILL, out, (input, dim, index, value))


@_takes_axis
def gather(input: Any, dim: int, index: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, j] = input[i, index[i, j]]``."""
    return evaluate(_GATHER, out, (input, dim, index))


@_takes_axis
def scatter(input: Any, dim: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, index[i, j]] = src[i, j]``, or the number ``src``. The last one wins."""
    return evaluate(_SCATTER, out, (input, dim, index, src))


@_takes_axis
def scatter_add(input: Any, dim: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """For ``dim=1``: ``result[i, index[i, j]] += src[i, j]``, with each total rounded once."""
    return evaluate(_SCATTER_ADD, out, (input, dim, index, src))


def _vector(backend: Backend, x: Any) -> Any:
    return x if x.ndim == 1 else row_major(backend, x).reshape(-1)


def put(input: Any, index: Any, source: Any, accumulate: bool = False, *, out: Any = None) -> Any:
    """``scatter``, or ``scatter_add`` with ``accumulate``, at positions counted in row-major order.

    >>> hc.math.put(np.zeros((2, 2), np.float16), [0, -1], np.array([5, 7], np.float16))
    array([[5., 0.],
           [0., 7.]], dtype=float16)
    """
    backend, operation = backend_for(input, index, source, out), _PUT_ADD if accumulate else _PUT
    x = backend.array(input, "input")
    index, source = backend.indices(index, x), backend.array(source, "source")
    flat, index, source = _vector(backend, x), _vector(backend, index), _vector(backend, source)
    if source.shape != index.shape:
        raise ShapeError(f"source has {source.shape[0]} elements, but index has {index.shape[0]}")
    if out is not None and backend.shapes([out], "out") == [x.shape] and backend.is_row_major(out):
        evaluate(operation, flat if out is x else _vector(backend, out), (flat, 0, index, source))
        return out
    result = evaluate(operation, None, (flat, 0, index, source))
    return written(backend, out, result if x.ndim == 1 else result.reshape(x.shape))


def nonzero(input: Any, *, out: Any = None) -> Any:
    """The int64 coordinates of the elements that are not zero: a row for each, in row-major order.

    >>> hc.math.nonzero(np.array([[0, 2], [np.nan, -0.0]], np.float16))
    array([[0, 1],
           [1, 0]])
    """
    return evaluate(_NONZERO, out, (input,))
