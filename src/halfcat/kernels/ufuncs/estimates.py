"""The formulas that estimate a function of the C library's, in float32.

If everything within the error bound rounds to one half, so does the library's result. The other lanes,
under one in a hundred, are doubtful. Each bound covers both errors, with a margin of two.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.ufuncs.operands import MODERATE_EXPONENT, Halves
from halfcat.kernels.ufuncs.state import FE_UNDERFLOW

#: Eight times the rounding error of one float32 operation.
ERROR = 2.0**-21
#: Adding this rounds a float32 to an integer, which is left in its low bits.
ROUNDER = 1.5 * 2**23
#: Powers of two up to this, either way, are normal float32 values.
REACH = 120


def _series(x: Lanes, coefficients: list[float]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.call("fmuladd", x, coefficient)
    return total


def _exp2(x: Lanes) -> Lanes:
    """For ``x`` within REACH of 0."""
    shifted = x + ROUNDER
    rest = _series(x - (shifted - ROUNDER), [math.log(2) ** k / math.factorial(k) for k in range(8)])
    return (rest.convert("bitcast", 4) + (shifted.convert("bitcast", 4) << 23)).convert("bitcast")


def _log2_ratio(s: Lanes, terms: int) -> Lanes:
    """The logarithm of ``(1 + s) / (1 - s)``."""
    return s * _series(s * s, [2 / math.log(2) / (2 * k + 1) for k in range(terms)])


def _log2(x: Lanes) -> Lanes:
    bits, root_of_half = x.convert("bitcast", 4), 0x3F3504F3
    exponent = bits - root_of_half >> 23
    fraction = (bits - (exponent << 23)).convert("bitcast")
    return exponent.convert("sitofp") + _log2_ratio((fraction - 1) / (fraction + 1), 5)


def _settled(a: Halves, estimate: Lanes, error: Lanes | float, doubtful: Lanes) -> tuple[Lanes, Lanes]:
    """Round an estimate with a relative ``error``. An estimate of 0 must be exact."""
    low, high = a.context.rounded(estimate * (1 - error)), a.context.rounded(estimate * (1 + error))
    underflows = (low.size <= a.normal) & (estimate != 0) & a.context.lacks(FE_UNDERFLOW)
    return low.bits, doubtful | (low.bits != high.bits) | ~high.is_finite | underflows


def ldexp(a: Halves, exponent: Lanes) -> tuple[Lanes, Lanes]:
    scale = (exponent.convert("trunc", 4) + 127 << 23).convert("bitcast")
    far = (exponent > 2 * MODERATE_EXPONENT) | (exponent < -2 * MODERATE_EXPONENT)
    return _settled(a, a.value * scale, 0, a.is_extreme | far)


def hypot(a: Halves, b: Halves) -> tuple[Lanes, Lanes]:
    length = (a.value * a.value + b.value * b.value).call("sqrt")
    return _settled(a, length, 2 * ERROR, a.is_extreme | b.is_extreme)


def power(a: Halves, b: Halves) -> tuple[Lanes, Lanes]:
    zero, negative = a.size == 0, a.bits < 0
    exponent = (b.value * _log2(abs(a.value))).unless(zero, 0)
    size, half = _exp2(exponent).unless(zero, 0), b.value * 0.5
    result = size.unless(negative & (half.call("trunc") != half), size * -1)
    undefined = negative & (b.value.call("trunc") != b.value) | zero & (b.rank <= 0)
    doubtful = a.is_extreme | b.is_extreme | undefined | (abs(exponent) > REACH)
    return _settled(a, result, (abs(exponent) + 1.5) * ERROR, doubtful)


def arctan2(a: Halves, b: Halves) -> tuple[Lanes, Lanes]:
    steep = a.size > b.size
    short, long = abs(a.value).unless(steep, abs(b.value)), abs(b.value).unless(steep, abs(a.value))
    turned = short > long * math.tan(math.pi / 8)
    tangent = short.unless(turned, short - long) / long.unless(turned, short + long)
    angle = tangent * _series(tangent * tangent, [(-1) ** k / (2 * k + 1) for k in range(8)])
    angle = angle.unless(turned, angle + math.pi / 4)
    angle = angle.unless(steep, math.pi / 2 - angle)
    angle = angle.unless(b.bits < 0, math.pi - angle)
    return _settled(a, angle.call("copysign", a.value), 2 * ERROR, a.is_extreme | b.is_extreme)


def logaddexp(base: float, a: Halves, b: Halves) -> tuple[Lanes, Lanes]:
    larger, gap = a.value.unless(b.rank > a.rank, b.value), abs(a.value - b.value) * math.log2(base)
    far = gap > REACH
    share = _exp2(gap.unless(far, REACH) * -1)
    excess = _log2_ratio(share / (share + 2), 8) * (1 / math.log2(base))
    total = larger + excess
    error = (excess * (gap + 2) / abs(total) + 0.5) * ERROR
    doubtful = a.is_extreme | b.is_extreme | far & (a.context.lacks(FE_UNDERFLOW) | (larger == 0))
    return _settled(a, total, error, doubtful)


BY_NAME: dict[str, Callable[..., Any]] = {
    **{formula.__name__: formula for formula in (ldexp, hypot, power, arctan2)},
    "logaddexp": partial(logaddexp, math.e),
    "logaddexp2": partial(logaddexp, 2),
}
