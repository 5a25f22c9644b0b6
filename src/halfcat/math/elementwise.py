"""Elementwise functions: the record of each operation, and the call that takes its arguments.

Derivatives are torch's formulas, written with these functions so that they round once too.
"""

from collections.abc import Callable
from typing import Any

from halfcat.backends import BY_TYPE, backend_for
from halfcat.backends.base import Backend
from halfcat.dispatch import Arguments, attempt
from halfcat.kernels.math.state import (
    BOOLEAN,
    BOUNDS,
    EXACT_NUMBERS,
    HALF_RESULT,
    PRODUCT,
    QUOTIENT,
    SCALED,
    SLOW,
)
from halfcat.math.naming import named
from halfcat.math.shards import evaluate, joined
from halfcat.ops.elementwise import Elementwise
from halfcat.ops.math import CAST, is_number, real, written


def _function(operation: Elementwise, summary: str) -> Callable[..., Any]:
    def function(input: Any, other: Any, *, out: Any = None) -> Any:
        return evaluate(operation, out, (input, other))

    return named(function, operation.name, summary)


def _arithmetic(name: str, flags: int = 0, **record: Any) -> Elementwise:
    return Elementwise(name, flags=EXACT_NUMBERS | flags, rounds=True, **record)


def _unchanged(grad: Any) -> Any:
    return grad


_ADD = _arithmetic("add", exact_on_halves=True, derivatives={"input": _unchanged, "other": _unchanged})
_SUB = _arithmetic(
    "sub",
    numpy="subtract",
    exact_on_halves=True,
    derivatives={"input": _unchanged, "other": lambda grad: -grad},
)
_ADD_SCALED = _arithmetic(
    "add",
    SCALED | SLOW,
    parameters=("input", "other", "alpha"),
    formula="add_scaled",
    numpy=lambda a, b, alpha: a + b * alpha,
    torch=lambda a, b, alpha: a.add(b, alpha=alpha),
    derivatives={"input": _unchanged, "other": lambda grad, alpha: mul(grad, alpha)},
)


def add(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input + alpha * other``, rounded once.

    >>> hc.math.add(np.array([1, 2048], np.float16), 1)
    array([2.000e+00, 2.048e+03], dtype=float16)
    """
    return evaluate(_ADD, out, (input, other)) if alpha == 1 else _add_scaled(input, other, alpha, out)


def sub(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """``input - alpha * other``, rounded once."""
    if alpha == 1:
        return evaluate(_SUB, out, (input, other))
    return _add_scaled(input, other, -real(alpha, "alpha"), out)


def _add_scaled(input: Any, other: Any, alpha: float, out: Any) -> Any:
    if is_number(other):
        return evaluate(_ADD, out, (input, other * real(alpha, "alpha")))
    return evaluate(_ADD_SCALED, out, (input, other, alpha))


_MUL = _arithmetic(
    "mul",
    PRODUCT,
    numpy="multiply",
    exact_on_halves=True,
    derivatives={
        "input": lambda grad, other: mul(grad, other),
        "other": lambda grad, input: mul(grad, input),
    },
)
mul: Callable[..., Any] = _function(_MUL, "``input * other``, rounded once.")

_SCALE = _arithmetic(
    "mul",
    HALF_RESULT | SLOW,
    numpy="multiply",
    derivatives={
        "input": lambda grad, other: scale(grad, other),
        "other": lambda grad, input: mul(grad.float(), input),
    },
)


def scale(x: Any, factors: Any, out: Any = None) -> Any:
    """Halves times float64 factors, rounded once to the halves' dtype."""
    return evaluate(_SCALE, out, (x, factors))


_DIV = _arithmetic(
    "div",
    QUOTIENT | SLOW,
    numpy="divide",
    exact_on_halves=True,
    derivatives={
        "input": lambda grad, other: div(grad, other),
        "other": lambda grad, input, other: mul(-grad, div(div(input, other), other)),
    },
)
div: Callable[..., Any] = _function(_DIV, "``input / other``, rounded once.")


def _remainder_derivatives(rounding_mode: str) -> dict[str, Callable[..., Any]]:
    def of_divisor(grad: Any, input: Any, other: Any) -> Any:
        import torch

        dividend = input if is_number(input) else input.double()
        return (-grad * torch.div(dividend, other.double(), rounding_mode=rounding_mode)).to(grad.dtype)

    return {"input": _unchanged, "other": of_divisor}


fmod = _function(
    _arithmetic("fmod", SLOW, derivatives=_remainder_derivatives("trunc")),
    "The remainder of ``input / other`` with the sign of ``input``, as in C.",
)


class _Remainder(Elementwise):
    def wide(self, backend: Backend, args: Arguments) -> Any:
        """torch gives a zero the sign of the dividend, where Python gives it that of the divisor."""
        rest = super().wide(backend, args)
        if backend.name == "numpy":
            return rest
        return rest.where(rest != 0, rest.copysign(args[1]).detach() - (rest.detach() - rest))


remainder = _function(
    _Remainder(
        "remainder", flags=EXACT_NUMBERS | SLOW, rounds=True, derivatives=_remainder_derivatives("floor")
    ),
    "The remainder of ``input / other`` with the sign of ``other``, as in Python.",
)


def _comparison(name: str, numpy: str, symbol: str) -> Callable[..., Any]:
    operation = Elementwise(name, flags=BOOLEAN, numpy=numpy, derivatives=None)
    return _function(operation, f"``input {symbol} other``, as booleans.")


eq, ne = _comparison("eq", "equal", "=="), _comparison("ne", "not_equal", "!=")
lt, le = _comparison("lt", "less", "<"), _comparison("le", "less_equal", "<=")
gt, ge = _comparison("gt", "greater", ">"), _comparison("ge", "greater_equal", ">=")


def _clamp_in_torch(x: Any, low: Any, high: Any) -> Any:
    """torch takes two tensors or two numbers."""
    is_mixed = low is not None and high is not None and is_number(low) != is_number(high)
    return x.clamp(min=low).clamp(max=high) if is_mixed else x.clamp(low, high)


def _clamp_derivative(position: int) -> Callable[..., Any]:
    """By torch's own, whose value where an element equals a bound differs between releases."""

    def derivative(grad: Any, input: Any, min: Any, max: Any) -> Any:
        import torch

        has_tensor_bound = isinstance(min, torch.Tensor) or isinstance(max, torch.Tensor)

        def prepared(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return x.detach().expand(grad.shape)
            # torch refuses a bound that overflows.
            rounded = torch.tensor(x, dtype=torch.float64, device="cpu").to(grad.dtype)
            return rounded.to(grad.device) if has_tensor_bound else rounded.item()

        operands: list[Any] = [None if x is None else prepared(x) for x in (input, min, max)]

        def total(x: Any) -> Any:
            return torch.clamp(*[x if i == position else other for i, other in enumerate(operands)]).sum()

        if backend_for(grad).in_mode():  # where a transform may forbid the usual way
            share = torch.func.grad(total)(operands[position])
        else:
            share = torch.autograd.functional.vjp(total, operands[position])[1]
        return (grad * share).masked_fill(share == 0, 0)

    return derivative


_CLAMP = Elementwise(
    "clamp",
    ("input", "min", "max"),
    flags=BOUNDS,
    rounds=True,
    exact_on_halves=True,
    numpy="clip",
    torch=_clamp_in_torch,
    derivatives={"input": _clamp_derivative(0), "min": _clamp_derivative(1), "max": _clamp_derivative(2)},
)


def clamp(input: Any, min: Any = None, max: Any = None, *, out: Any = None) -> Any:
    """``input`` raised to ``min`` and then lowered to ``max``; NaN wherever one of the three is.

    >>> hc.math.clamp(torch.tensor([-2.0, 0.5, 7.0]).half(), 0, 6)
    tensor([0.0000, 0.5000, 6.0000], dtype=torch.float16)
    """
    if min is None and max is None:
        raise TypeError("clamp needs min, max or both")
    return evaluate(_CLAMP, out, (input, min, max))


def astype(input: Any, dtype: Any, *, out: Any = None) -> Any:
    """A copy in ``dtype``, rounded as NumPy or torch rounds: a join of one input that casts.

    >>> hc.math.astype(torch.tensor([2049.0, 2051.0, 65520.0]), torch.float16)
    tensor([2048., 2052.,   inf], dtype=torch.float16)
    """
    backend = BY_TYPE.get(type(input)) or backend_for(input := joined(input), out)
    x = input if type(input) is backend.array_type else backend.array(input, "input")
    # torch's join would not keep another memory order.
    if type(x) is backend.array_type and (backend.name == "numpy" or (x.is_cpu and x.is_contiguous())):
        fits = dtype is not None and getattr(out, "dtype", dtype) == dtype
        result = attempt(CAST, backend, out, ((x,), 0, dtype if out is None else None)) if fits else None
        if result is not None:
            return result
    return written(backend, out, backend.astype(x, dtype))
