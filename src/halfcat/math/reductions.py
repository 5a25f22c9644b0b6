"""Reductions. ``dim`` is an axis, several, or None for all; ``axis=`` is another name for it."""

from collections.abc import Callable, Sequence
from typing import Any

from halfcat.joins import UNSET
from halfcat.math import operations as ops
from halfcat.math.operations import Operation
from halfcat.math.route import run

Dims = int | Sequence[int] | None


def dims_named(dim: Dims, axis: Dims) -> Dims:
    """The value of ``axis=``, which was given."""
    if dim is not None:
        raise TypeError("give dim or axis, not both: they are two names for one argument")
    return axis


def _reduction(operation: Operation, summary: str) -> Callable[..., Any]:
    def function(
        input: Any, dim: Dims = None, keepdim: bool = False, *, out: Any = None, axis: Dims = UNSET
    ) -> Any:
        return run(operation, out, (input, dim if axis is UNSET else dims_named(dim, axis), keepdim))

    function.__name__ = function.__qualname__ = operation.name
    function.__doc__ = summary
    return function


sum = _reduction(
    ops.SUM,
    """The sum, accumulated wide and rounded once.

    >>> hc.math.sum(np.ones((4096, 2), np.float16), 0).tolist()
    [4096.0, 4096.0]
    """,
)
mean = _reduction(ops.MEAN, "The wide sum divided by the number of its terms, rounded once.")
amin = _reduction(ops.AMIN, "The least value, or NaN if there is one.")
amax = _reduction(ops.AMAX, "The greatest value, or NaN if there is one.")


def dot(input: Any, other: Any, *, out: Any = None) -> Any:
    """The sum of the products of two vectors, accumulated wide and rounded once."""
    return run(ops.DOT, out, (input, other))
