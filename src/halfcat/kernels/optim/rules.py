"""The update rules and stochastic rounding, for float32 torch tensors and for the kernels' vectors alike.

Every operation here is one correctly rounded IEEE operation, in a fixed order, so both give the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfcat.core.table import FLOAT16

#: Columns that a kernel updates at once. The squares of a row are added up in as many partial sums.
LANES = 16
LEAST_NORMAL_FLOAT16, LEAST_NORMAL_FLOAT32 = 2.0**-14, 2.0**-126
#: The odd multipliers of the hash, as signed 32-bit integers: 2^32 times the fractions of φ and of √2.
SPREAD, MIX = 0x9E3779B9 - 2**32, 0x6A09E667


class Coefficients(NamedTuple):
    """The numbers of one step. Those that depend on the step's count have been worked out."""

    scale: Any  # of the gradient: undoes the loss scale, and is negative to maximize
    lr: Any
    weight_decay: Any = 0.0
    eps: Any = 0.0
    momentum: Any = 0.0
    first_rate: Any = 0.0  # the share of the gradient in the new first moment
    second_rate: Any = 0.0  # the share of its square in the new second moment


class Arithmetic(NamedTuple):
    """What the rules need besides operators and the methods of a tensor."""

    sqrt: Callable[[Any], Any]
    as_bits: Callable[[Any], Any]  # int32
    as_floats: Callable[[Any], Any]


# A rule gives the direction of the step and the new moments. It passes on a moment that it does not keep.


def sgd(ops: Arithmetic, c: Coefficients, grad: Any, square: Any, first: Any, second: Any) -> Any:
    return grad, first, second


def momentum(ops: Arithmetic, c: Coefficients, grad: Any, square: Any, first: Any, second: Any) -> Any:
    first = first * c.momentum + grad * c.first_rate
    # Left alone, the momentum of an idle row would stay subnormal for ever, which many CPUs are slow at.
    first = (first * 0.0).where(first.abs() < LEAST_NORMAL_FLOAT32, first)
    return first, first, second


def nesterov(ops: Arithmetic, c: Coefficients, grad: Any, square: Any, first: Any, second: Any) -> Any:
    _, first, _ = momentum(ops, c, grad, square, first, second)
    return grad + first * c.momentum, first, second


def adagrad(ops: Arithmetic, c: Coefficients, grad: Any, square: Any, first: Any, second: Any) -> Any:
    second = second + square
    return grad / (ops.sqrt(second) + c.eps), first, second


def adam(ops: Arithmetic, c: Coefficients, grad: Any, square: Any, first: Any, second: Any) -> Any:
    first = first + (grad - first) * c.first_rate
    second = second + (square - second) * c.second_rate
    return first / (ops.sqrt(second) + c.eps), first, second


class Rule(NamedTuple):
    function: Callable[..., Any]
    has_first: bool
    has_second: bool


RULES = {
    "sgd": Rule(sgd, False, False),
    "momentum": Rule(momentum, True, False),
    "nesterov": Rule(nesterov, True, False),
    "adagrad": Rule(adagrad, False, True),
    "adam": Rule(adam, True, True),
}


class Variant(NamedTuple):
    """All that selects a kernel."""

    rule: str
    kind: int  # of the weight
    grad_kind: int
    decays: bool  # whether there is weight decay
    rowwise: bool
    stochastic: bool


def gradient(variant: Variant, c: Coefficients, total: Any, weight: Any) -> Any:
    """What the rule sees, where ``total`` is the sum of a row's entries."""
    grad = total * c.scale
    return grad + weight * c.weight_decay if variant.decays else grad


def mean_square(partial_sums: Any, cols: Any) -> Any:
    """The mean of a row's squares, from their LANES partial sums on the last axis."""
    for _ in range(LANES.bit_length() - 1):
        low, high = partial_sums.chunk(2, -1)
        partial_sums = low + high
    return partial_sums / cols


def updated(
    ops: Arithmetic, variant: Variant, c: Coefficients, weight: Any, grad: Any, square: Any, *moments: Any
) -> tuple[Any, Any, Any]:
    """The new weight, not yet rounded, and the new moments."""
    direction, first, second = RULES[variant.rule].function(ops, c, grad, square, *moments)
    return weight - direction * c.lr, first, second


def round_stochastically(ops: Arithmetic, value: Any, kind: int, position: Any, key: Any) -> Any:
    """One of the two nearest values of a half type, drawn so that its expectation is ``value``.

    The draw is a hash of two int32 values: the element's position in its parameter, and the step's key.
    """
    noise = position * SPREAD + key
    noise = (noise ^ (noise >> 15 & 0x1FFFF)) * MIX
    dropped = 13 if kind == FLOAT16 else 16
    mask, size = (1 << dropped) - 1, value.abs()
    if kind == FLOAT16:  # its subnormals are spaced as its least normals are, so they are rounded as those
        subnormal = size < LEAST_NORMAL_FLOAT16
        size = (size + LEAST_NORMAL_FLOAT16).where(subnormal, size)
    size = ops.as_floats(ops.as_bits(size) + (noise >> 32 - dropped & mask) & ~mask)
    if kind == FLOAT16:
        size = (size - LEAST_NORMAL_FLOAT16).where(subnormal, size)
    return value.where(value.isnan(), size.copysign(value))
