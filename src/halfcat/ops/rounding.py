"""Tells a fallback when halves or float32 give the float64 result's rounding, at a fraction of its cost.

The answers come from NumPy, so that no mode or transform of torch sees them being worked out.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

#: How many numbers are remembered. Trades memory against trying a number again, which takes a millisecond.
CACHED_NUMBERS = 1024
_UFUNCS = {"mul": np.multiply, "div": np.divide}


class Format(NamedTuple):
    """The exponents are those that ``frexp`` gives for the least and the greatest normal value."""

    digits: int
    lowest: int
    highest: int


FLOAT16, BFLOAT16 = Format(11, -13, 16), Format(8, -125, 128)


def format_of(dtype: Any) -> Format:
    """That of either library's half dtype."""
    return BFLOAT16 if "bfloat16" in str(dtype) else FLOAT16


@np.errstate(all="ignore")
def _rounded(sizes: Any, half: Format) -> Any:
    """Float64 magnitudes rounded to the half type, and kept as float64."""
    last_place = np.maximum(np.frexp(sizes)[1], half.lowest) - half.digits
    nearest = np.ldexp(np.rint(np.ldexp(sizes, -last_place)), last_place)
    return np.where(nearest >= 2.0**half.highest, np.inf, nearest)


@lru_cache(CACHED_NUMBERS)
def _nearest_size(size: float, half: Format) -> float:
    return float(_rounded(np.float64(size), half))


def nearest(number: float, half: Format) -> float:
    return math.copysign(_nearest_size(abs(number), half), number)


@lru_cache(CACHED_NUMBERS)
@np.errstate(all="ignore")
def _agrees_on_every_half(formula: str, size: float, is_first: bool, half: Format) -> bool:
    bits = np.arange(1 << 15, dtype=np.uint16)
    every = bits.view(np.float16) if half == FLOAT16 else (bits.astype(np.uint32) << 16).view(np.float32)
    results = []
    for kind in (np.float32, np.float64):
        operands = every.astype(kind), kind(size)
        result = _UFUNCS[formula](*(operands[::-1] if is_first else operands))
        results.append(_rounded(result.astype(np.float64), half))
    return np.array_equal(results[0], results[1], equal_nan=True)


def number_suits_float32(formula: str, number: float, is_first: bool, half: Format) -> bool:
    """For a formula of a half and a number. Most factors and divisors do, and few terms of a sum would."""
    return formula in _UFUNCS and _agrees_on_every_half(formula, abs(number), is_first, half)


def alpha_suits_float32(alpha: float, half: Format) -> bool:
    """A power of two leaves a term with the digits of a half, unless that is beyond the range of float32."""
    low, high = (2.0**-30, 2.0**30) if half == FLOAT16 else (2.0**-16, 1)
    return low <= abs(alpha) <= high and abs(math.frexp(alpha)[0]) == 0.5
