"""Reductions. ``dim`` is an axis, several, or None for all. NumPy's ``axis=`` and ``keepdims=`` work too."""

import builtins
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from halfcat.backends import backend_for, backend_of
from halfcat.core.shapes import Shape
from halfcat.dispatch import Arguments
from halfcat.joins import UNSET, either_name
from halfcat.kernels.math.state import MOMENTS
from halfcat.math.elementwise import div, eq, scale, sub
from halfcat.math.naming import named
from halfcat.math.shards import evaluate, row_by_row, with_rows
from halfcat.ops.math import written
from halfcat.ops.reduction import SUM, Pieces, Reduction, axes_or_all, count_terms, unreduced
from halfcat.sources import Shards

Dims = int | Sequence[int] | None


def _of_shards(operation: Reduction, out: Any, shards: Shards, rest: Arguments) -> Any:
    backend, pieces = backend_for(shards.arrays[0]), with_rows(shards)
    rest = operation.checked(backend, shards.shape, rest)
    if 0 not in axes_or_all(rest[0], shards.shape):
        return row_by_row(lambda shard, part: evaluate(operation, part, (shard, *rest)), shards, out)
    if not pieces or not backend.is_half(shards.dtype) or backend.needs_gradient(pieces):
        return evaluate(operation, out, (shards, *rest))
    return written(backend, out, operation.merged(backend, pieces, rest))


def _reduce(operation: Reduction, out: Any, input: Any, *rest: Any) -> Any:
    if type(input) is Shards:
        return _of_shards(operation, out, input, rest)
    return evaluate(operation, out, (input, *rest))


def _function(operation: Reduction, summary: str) -> Callable[..., Any]:
    def function(
        input: Any,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        out: Any = None,
        axis: Dims = UNSET,
        keepdims: bool = False,
    ) -> Any:
        dim = dim if axis is UNSET else either_name(dim, axis, None)
        return _reduce(operation, out, input, dim, keepdim or keepdims, dtype)

    return named(function, operation.name, summary)


sum = _function(
    SUM,
    """The sum, accumulated wide and rounded once.

    >>> hc.math.sum(np.ones((4096, 2), np.float16), 0).tolist()
    [4096.0, 4096.0]
    """,
)

_MEAN: Reduction = Reduction(
    "mean",
    lambda pieces: SUM.merge(pieces) / pieces.count,
    rounds=True,
    sums_in_groups=True,
    derivatives={
        "input": lambda grad, shape, dim: div(unreduced(grad, shape, dim), count_terms(dim, shape)).expand(
            shape
        )
    },
)
mean = _function(_MEAN, "The wide sum divided by the number of its terms, rounded once.")


def _extreme(name: str, of_two: str) -> Reduction:
    def derivative(grad: Any, input: Any, dim: Shape | None) -> Any:
        """Shared evenly among ties."""
        ties = eq(input, evaluate(operation, None, (input.detach(), dim, True, None)))
        count = ties.sum(axes_or_all(dim, input.shape), keepdim=True)
        return (unreduced(grad, input.shape, dim).float() / count).to(input.dtype) * ties

    def merge(pieces: Pieces) -> Any:
        return reduce(getattr(pieces.backend.library, of_two), pieces.each(operation))

    operation = Reduction(name, merge, derivatives={"input": derivative})
    return operation


amin = _function(_extreme("amin", "minimum"), "The least value, or NaN if there is one.")
amax = _function(_extreme("amax", "maximum"), "The greatest value, or NaN if there is one.")


def inverse_norm(x: Any, dim: Shape | None) -> Any:
    """One over the norm, or 0 where that is 0, with the axes kept. It is float64 for halves."""
    backend = backend_of(x)
    dtype = backend.wide_dtype(x) if backend.is_half(x.dtype) else None
    return evaluate(_INVERSE_NORM, None, (x, dim, True, dtype))


def _inverted(x: Any) -> Any:
    return (x != 0) / (x + (x == 0))


def _inverted_norm(x: Any, **options: Any) -> Any:
    return _inverted(backend_of(x).library.linalg.vector_norm(x, **options))


def _norm_derivative(grad: Any, input: Any, dim: Shape | None) -> Any:
    return scale(input, unreduced(grad, input.shape, dim) * inverse_norm(input, dim))


_NORM: Reduction = Reduction(
    "norm",
    lambda pieces: builtins.sum(part * part for part in pieces.each(_NORM)) ** 0.5,
    rounds=True,
    numpy="linalg.vector_norm",
    torch="linalg.vector_norm",
    derivatives={"input": _norm_derivative},
)
_INVERSE_NORM = Reduction(
    "inverse_norm",
    lambda pieces: _inverted(_NORM.merge(pieces)),
    rounds=True,
    numpy=_inverted_norm,
    torch=_inverted_norm,
    derivatives={"input": lambda grad, input, dim: scale(input, -grad * inverse_norm(input, dim) ** 3)},
)
norm = _function(
    _NORM,
    """The Euclidean norm, whose squares are summed in float64.

    >>> hc.math.norm(np.array([300, 400], np.float16))
    np.float16(500.0)
    """,
)


def _merged_variance(pieces: Pieces) -> Any:
    """The spread within each piece, plus that of the pieces' means."""
    center = _MEAN.merge(pieces)
    parts = zip(pieces.each(_VAR), pieces.each(_MEAN), pieces.terms, strict=True)
    spread = builtins.sum((variance + (middle - center) ** 2) * terms for variance, middle, terms in parts)
    return spread / max(pieces.count - pieces.args[3], 0)


def _variance_derivative(grad: Any, input: Any, dim: Shape | None, correction: float) -> Any:
    import torch

    factor = (
        unreduced(grad, input.shape, dim).float() * 2 / max(count_terms(dim, input.shape) - correction, 0)
    )
    return sub(input, mean(input, dim, True, dtype=torch.float32)) * factor


def _deviation_derivative(grad: Any, input: Any, dim: Shape | None, correction: float) -> Any:
    import torch

    spread = evaluate(_STD, None, (input, dim, True, torch.float32, correction))
    return _variance_derivative(grad.reshape(spread.shape) * _inverted(spread) / 2, input, dim, correction)


_VAR = Reduction(
    "var", _merged_variance, flags=MOMENTS, rounds=True, derivatives={"input": _variance_derivative}
)
_STD = Reduction(
    "std",
    lambda pieces: _merged_variance(pieces) ** 0.5,
    flags=MOMENTS,
    rounds=True,
    derivatives={"input": _deviation_derivative},
)


def _spread(operation: Reduction, summary: str) -> Callable[..., Any]:
    def function(
        input: Any,
        dim: Dims = None,
        *,
        correction: float | None = 1,
        keepdim: bool = False,
        dtype: Any = None,
        out: Any = None,
        axis: Dims = UNSET,
        keepdims: bool = False,
    ) -> Any:
        dim = dim if axis is UNSET else either_name(dim, axis, None)
        return _reduce(
            operation, out, input, dim, keepdim or keepdims, dtype, 1 if correction is None else correction
        )

    return named(function, operation.name, summary)


var = _spread(
    _VAR,
    """The squared deviations, summed and divided by their number less ``correction``. NumPy's default is 0.

    >>> hc.math.var(np.array([1000, 1001, 1002], np.float16))
    np.float16(1.0)
    """,
)
std = _spread(_STD, "The square root of ``var``, which is not rounded first.")
