"""The formulas whose results are exact. Each gives its outputs, and last a mask of its doubtful lanes.

A lane is *doubtful* if NumPy's loop might give other bits, or raise a flag that the formula does not.
That loop then computes it. Only the formulas in ``state.ARITHMETIC`` raise flags, and never FE_INVALID. A
signalling NaN is always doubtful.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from halfcat.jit.structs import WORD
from halfcat.kernels.math import formulas as shared
from halfcat.kernels.simd.halves import HAS_HALF_CONVERSION
from halfcat.kernels.simd.lanes import HALF, SIGN
from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.simd.vectors import LANES, Variable, any_lane, load, offset, repeated
from halfcat.kernels.ufuncs import estimates
from halfcat.kernels.ufuncs.calls import gather
from halfcat.kernels.ufuncs.operands import Halves

Result = tuple[Any, ...]


def arithmetic(values: Lanes, a: Halves, b: Halves | None = None) -> Result:
    """A NaN is certain only if it is the one quiet NaN among the inputs. Of two, either may come out."""
    builder, result = values.builder, a.context.rounded(values)
    odd_nans = Variable(builder, result.is_nan.value)
    with builder.if_then(any_lane(builder, odd_nans.get()), likely=False):
        passed_on = (a.is_nan ^ b.is_nan) & ~b.is_signalling if b else a.is_nan
        odd_nans.set((result.is_nan & (~passed_on | a.is_signalling)).value)
    doubtful = Lanes(builder, odd_nans.get())
    if a.is_float16 and HAS_HALF_CONVERSION:  # NumPy looks for underflow before rounding, and the CPU after
        doubtful |= result.size == a.normal
    elif a.is_float16:
        doubtful |= (result.size <= a.normal) & (values != 0) | (result.size == a.infinity)
    return result.bits, doubtful


def sqrt(a: Halves) -> Result:
    return a.context.rounded(a.value.call("sqrt")).bits, (a.rank < 0) | a.is_signalling


def to_integer(intrinsic: str, a: Halves) -> Result:
    """The sign is right already. Copying it keeps LLVM from rounding the halves themselves, one by one."""
    return a.context.rounded(a.value.call(intrinsic).call("copysign", a.value)).bits, False


def sign(a: Halves) -> Result:
    one = a.bits & -SIGN | a.one
    return one.unless(a.size == 0, 0 if a.is_float16 else a.bits).unless(a.is_nan, a.bits), False


def modf(a: Halves) -> Result:
    whole = a.value.call("trunc")
    fraction = (a.value - whole).call("copysign", a.value)
    return a.context.rounded(fraction).bits, a.context.rounded(whole).bits, a.is_extreme


def frexp(a: Halves) -> Result:
    bits, zero = a.value.convert("bitcast", 4), a.size == 0
    exponent = ((bits >> 23 & 0xFF) - 126).unless(zero, 0)
    return a.context.rounded((bits - (exponent << 23)).convert("bitcast")).bits, exponent, a.is_extreme


def _exact(formula: Callable[..., ir.Value], a: Halves, b: Halves) -> Lanes:
    return Lanes(a.bits.builder, formula(a.bits.builder, a.value.value, b.value.value))


def rest(formula: Callable[..., ir.Value], a: Halves, b: Halves) -> Result:
    return a.context.rounded(_exact(formula, a, b)).bits, a.is_extreme | b.is_extreme | (b.size == 0)


def floor_divide(a: Halves, b: Halves) -> Result:
    """Python's ``//``, with each step rounded to float32 as it is in NumPy."""
    left = _exact(shared.fmod, a, b)
    times = (a.value - left) / b.value
    times = times.unless((left != 0) & ((left < 0) ^ (b.value < 0)), times - 1)
    whole = times.call("floor")
    result = a.context.rounded(whole.unless(times - whole > 0.5, whole + 1))
    doubtful = a.is_extreme | b.is_extreme | ~result.is_finite
    return result.bits.unless(times == 0, (a.bits ^ b.bits) & -SIGN), doubtful


def both_parts(a: Halves, b: Halves) -> Result:
    quotient, doubtful = floor_divide(a, b)
    return quotient, rest(shared.remainder, a, b)[0], doubtful


def _unordered(a: Halves, b: Halves) -> Lanes:
    """Whether comparing a bfloat16 NaN raises a flag depends on the release of ml_dtypes."""
    return (a.is_nan | b.is_nan) & (not a.is_float16)


def compare(relation: str, a: Halves, b: Halves) -> Result:
    builder = a.bits.builder
    holds = shared.compare(relation, builder, a.context.kind, a.bits.value, b.bits.value)
    return Lanes(builder, holds) != 0, _unordered(a, b)


def extreme(relation: str, a: Halves, b: Halves, *, skips_nan: bool = False) -> Result:
    """Of two zeros, NumPy takes the first and ml_dtypes the second."""
    wins, doubtful = compare(relation + "=" * a.is_float16, a, b)
    return b.bits.unless(wins | (b if skips_nan else a).is_nan, a.bits), doubtful


def clip(a: Halves, low: Halves, high: Halves) -> Result:
    builder = a.bits.builder
    clamped = shared.clamp(builder, a.context.kind, a.bits.value, low.bits.value, high.bits.value)
    return Lanes(builder, clamped).unless(a.is_nan, a.bits), low.is_nan | high.is_nan


def nextafter(a: Halves, b: Halves) -> Result:
    moved = (a.bits - 1).unless((b.rank > a.rank) ^ (a.bits < 0), a.bits + 1)
    doubtful = (a.size <= a.normal) | (a.size >= a.infinity - 1) | b.is_nan
    return moved.unless(a.rank == b.rank, a.bits), doubtful


def heaviside(a: Halves, b: Halves) -> Result:
    return b.bits.unless(a.rank < 0, 0).unless(a.rank > 0, a.one), a.is_nan | b.is_nan


def lookup(a: Halves) -> Result:
    """An entry of the table has the result in its lower half, and the flags that it may raise above."""
    builder, row = a.bits.builder, a.context.first_input
    halves = (builder.zext(load(builder, offset(builder, row, i, 2), HALF), WORD) for i in range(LANES))
    found = Lanes(builder, gather(builder, [offset(builder, a.context.table, 4, i) for i in halves], 4))
    lacking = builder.trunc(builder.shl(builder.not_(a.context.raised), WORD(16)), found.value.type.element)
    return found.convert("trunc", 2), found & Lanes(builder, repeated(builder, lacking)) != 0


_RELATIONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
BY_NAME: dict[str, Callable[..., Result]] = {
    "add": lambda a, b: arithmetic(a.value + b.value, a, b),
    "subtract": lambda a, b: arithmetic(a.value - b.value, a, b),
    "multiply": lambda a, b: arithmetic(a.value * b.value, a, b),
    "divide": lambda a, b: arithmetic(a.value / b.value, a, b),
    "square": lambda a: arithmetic(a.value * a.value, a, a),
    "reciprocal": lambda a: arithmetic(1 / a.value, a),
    **{name: partial(to_integer, name) for name in ("ceil", "floor", "trunc", "rint")},
    **dict.fromkeys(("absolute", "fabs"), lambda a: (a.size, False)),
    "negative": lambda a: (a.bits ^ -SIGN, False),
    "copysign": lambda a, b: (a.size | b.bits & -SIGN, False),
    "isnan": lambda a: (a.is_nan, False),
    "isinf": lambda a: (a.size == a.infinity, False),
    "isfinite": lambda a: (a.is_finite, False),
    "signbit": lambda a: (a.bits < 0, False),
    "logical_not": lambda a: (a.size == 0, False),
    "logical_and": lambda a, b: ((a.size != 0) & (b.size != 0), False),
    "logical_or": lambda a, b: ((a.size != 0) | (b.size != 0), False),
    "logical_xor": lambda a, b: ((a.size != 0) ^ (b.size != 0), False),
    **{name: partial(compare, symbol) for name, symbol in _RELATIONS.items()},
    "maximum": partial(extreme, ">"),
    "minimum": partial(extreme, "<"),
    "fmax": partial(extreme, ">", skips_nan=True),
    "fmin": partial(extreme, "<", skips_nan=True),
    "fmod": partial(rest, shared.fmod),
    "remainder": partial(rest, shared.remainder),
    "divmod": both_parts,
    **{f.__name__: f for f in (sqrt, sign, modf, frexp, floor_divide, clip, nextafter, heaviside, lookup)},
    **estimates.BY_NAME,
}
