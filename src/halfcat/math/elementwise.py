"""Elementwise operations. Operands broadcast, and any but one may be a Python number."""

from collections.abc import Callable
from contextlib import nullcontext
from sys import modules
from typing import Any

from halfcat.backends import BY_TYPE, NUMPY
from halfcat.backends.base import DYNAMO, is_traced
from halfcat.core.status import CAT, TINY, UNSUPPORTED_OUT
from halfcat.joins import cat
from halfcat.math import operations as ops
from halfcat.math.checks import real
from halfcat.math.operations import Operation
from halfcat.math.route import run, side_of, written
from halfcat.settings import options


def add(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input + alpha * other``, rounded once.

    >>> hc.math.add(np.array([1, 2048], np.float16), 1)
    array([2.000e+00, 2.048e+03], dtype=float16)
    """
    return run(ops.ADD, out, (input, other)) if alpha == 1 else _add_scaled(input, other, alpha, out)


def sub(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input - alpha * other``, rounded once."""
    return (
        run(ops.SUB, out, (input, other))
        if alpha == 1
        else _add_scaled(input, other, -real(alpha, "alpha"), out)
    )


def _add_scaled(input: Any, other: Any, alpha: float, out: Any) -> Any:
    if ops.is_number(other):
        return run(ops.ADD, out, (input, other * real(alpha, "alpha")))
    return run(ops.ADD_SCALED, out, (input, other, alpha))


def _binary(operation: Operation, summary: str) -> Callable[..., Any]:
    def function(input: Any, other: Any, *, out: Any = None) -> Any:
        return run(operation, out, (input, other))

    function.__name__ = function.__qualname__ = operation.name
    function.__doc__ = summary
    return function


mul = _binary(ops.MUL, "``input * other``, rounded once.")
div = _binary(ops.DIV, "``input / other``, rounded once.")
fmod = _binary(ops.FMOD, "The remainder of ``input / other`` with the sign of ``input``, as in C.")
remainder = _binary(
    ops.REMAINDER, "The remainder of ``input / other`` with the sign of ``other``, as in Python."
)
eq = _binary(ops.EQ, "``input == other``, as booleans.")
ne = _binary(ops.NE, "``input != other``, as booleans.")
lt = _binary(ops.LT, "``input < other``, as booleans.")
le = _binary(ops.LE, "``input <= other``, as booleans.")
gt = _binary(ops.GT, "``input > other``, as booleans.")
ge = _binary(ops.GE, "``input >= other``, as booleans.")


def clamp(input: Any, min: Any = None, max: Any = None, *, out: Any = None) -> Any:
    """``input`` raised to ``min`` and then lowered to ``max``; NaN wherever one of the three is.

    >>> hc.math.clamp(torch.tensor([-2.0, 0.5, 7.0]).half(), 0, 6)
    tensor([0.0000, 0.5000, 6.0000], dtype=torch.float16)
    """
    if min is None and max is None:
        raise TypeError("clamp needs min, max or both")
    return run(ops.CLAMP, out, (input, min, max))


def astype(input: Any, dtype: Any, *, out: Any = None) -> Any:
    """A copy in ``dtype``, rounded as the backend rounds: a join of one input that casts.

    >>> hc.math.astype(torch.tensor([2049.0, 2051.0, 65520.0]), torch.float16)
    tensor([2048., 2052.,   inf], dtype=torch.float16)
    """
    traced = DYNAMO in modules and is_traced()
    backend = None if traced or out is not None else BY_TYPE.get(type(input))
    result = (
        backend.copy((input,), 0, CAT, dtype, None)
        if backend and (backend is NUMPY or input.is_contiguous())
        else UNSUPPORTED_OUT
    )
    if type(result) is not int:
        return result
    side = side_of(input, out)
    x = side.array(input, "input")
    if not traced and x.ndim and side.joins_to_cast(x, dtype) and getattr(out, "dtype", dtype) == dtype:
        # A join loads no kernel for a tiny call, but here one gains at any size.
        with options(delegate=False) if result == TINY else nullcontext():
            return cat([x], dtype=dtype if out is None else None, out=out)
    result = side.astype(x, dtype)
    return result if out is None else written(side, out, result)
