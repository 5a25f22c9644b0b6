"""Reductions. ``dim`` is an axis, several, or None for all; ``axis=`` is another name for it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from halfcat.core.shapes import Shape
from halfcat.joins import UNSET
from halfcat.kernels.math.state import AVERAGES
from halfcat.math.elementwise import div, eq, mul
from halfcat.ops.math import evaluate
from halfcat.ops.reduction import SUM, Reduction, axes_or_all, unreduced

Dims = int | Sequence[int] | None


def dims_named(dim: Dims, axis: Dims) -> Dims:
    """The value of ``axis=``, which was given."""
    if dim is not None:
        raise TypeError("give dim or axis, not both: they are two names for one argument")
    return axis


def _function(operation: Reduction, summary: str) -> Callable[..., Any]:
    def function(
        input: Any, dim: Dims = None, keepdim: bool = False, *, out: Any = None, axis: Dims = UNSET
    ) -> Any:
        return evaluate(operation, out, (input, dim if axis is UNSET else dims_named(dim, axis), keepdim))

    function.__name__ = function.__qualname__ = operation.name
    function.__doc__ = summary
    return function


sum = _function(
    SUM,
    """The sum, accumulated wide and rounded once.

    >>> hc.math.sum(np.ones((4096, 2), np.float16), 0).tolist()
    [4096.0, 4096.0]
    """,
)


def _mean_derivative(grad: Any, shape: Shape, dim: Shape | None) -> Any:
    return div(unreduced(grad, shape, dim), prod(shape[d] for d in axes_or_all(dim, shape))).expand(shape)


mean = _function(
    Reduction("mean", "sum", flags=AVERAGES, rounds=True, derivatives={"input": _mean_derivative}),
    "The wide sum divided by the number of its terms, rounded once.",
)


def _extreme(name: str, reducer: str) -> Reduction:
    def derivative(grad: Any, input: Any, dim: Shape | None) -> Any:
        """Shared evenly among ties."""
        ties = eq(input, evaluate(operation, None, (input.detach(), dim, True)))
        count = ties.sum(axes_or_all(dim, input.shape), keepdim=True)
        return (unreduced(grad, input.shape, dim).float() / count).to(grad.dtype) * ties

    operation = Reduction(name, reducer, derivatives={"input": derivative})
    return operation


amin = _function(_extreme("amin", "min"), "The least value, or NaN if there is one.")
amax = _function(_extreme("amax", "max"), "The greatest value, or NaN if there is one.")

_DOT = Reduction(
    "dot",
    "sum",
    ("input", "other"),
    rounds=True,
    derivatives={
        "input": lambda grad, other: mul(other, grad),
        "other": lambda grad, input: mul(input, grad),
    },
)


def dot(input: Any, other: Any, *, out: Any = None) -> Any:
    """The sum of the products of two vectors, accumulated wide and rounded once."""
    return evaluate(_DOT, out, (input, other))
