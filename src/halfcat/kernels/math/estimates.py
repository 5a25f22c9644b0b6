"""Compiled: float32 estimates of arithmetic with a float64 number.

A tie is a value halfway between two halves. An estimate that is not near one rounds to the same half as the
float64 result, at half the cost. A number has a *shortcut* if trying it on every significand shows that the
kernel can do with a cheaper test, or with none.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from halfcat.core.table import FLOAT16
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.kernels.math.state import PRODUCT, QUOTIENT, SCALED
from halfcat.kernels.simd.halves import FLOAT16_NORMAL, Bits, bits_of
from halfcat.kernels.simd.lanes import DOUBLE, SIGN, number, rounded_to_odd, whole_spans
from halfcat.kernels.simd.vectors import (
    LANES,
    Variable,
    any_lane,
    doubles,
    floats,
    integers,
    intrinsic,
    lanewise,
    repeated,
    splat,
)

FORMULAS = ("add", "sub", "mul", "div")
#: An estimate is off by fewer than this many of its last places.
ULPS = 4
#: A number is split into two float32 values if its exponent is at most this far from 0.
SPLIT_EXPONENT = 60
#: The same for a shortcut, and for the values that it multiplies. No product then underflows.
SHORTCUT_EXPONENT = 30
#: The stored bits of the significand of each type. A tie has one more than its half.
DOUBLE_BITS, SINGLE_BITS, FLOAT16_BITS, BFLOAT16_BITS = 52, 23, 10, 7
#: The shortcut of a power of two as ``alpha``. The scaled term has a half's digits, so nothing is tested.
POWER_OF_TWO = -1
#: The ``marks`` of an ``alpha`` with short products that are inexact. Only zero has none of them.
EVERY_PRODUCT = 0x7FFFFFFF
#: A product with at most this many more bits than a half often makes a tie. If more than one in
#: DOUBTFUL_SHARE is marked and so short, as for an ``alpha`` of 7, float64 throughout is quicker.
TIE_MAKING_BITS, DOUBTFUL_SHARE = 4, 20


def with_number(
    builder: ir.IRBuilder, formula: str, x: ir.Value, number: ir.Value, *, first: bool
) -> tuple[ir.Value, ir.Value]:
    """One of FORMULAS, where the number comes ``first`` or second.

    Also returns whether the number is too large or too small for float32 to give an estimate.
    """
    high = builder.fptrunc(number, floats(LANES))
    combine = getattr(builder, f"f{formula}")
    result = combine(high, x) if first else combine(x, high)
    if formula in ("add", "sub"):  # after a cancellation, the number's lower digits count
        low = builder.fptrunc(builder.fsub(number, builder.fpext(high, number.type)), high.type)
        result = builder.fadd(result, low) if first else combine(result, low)
    exponent = (bits_of(builder, high) >> 23 & 0xFF) - (127 - SPLIT_EXPONENT)
    return result, builder.extract_element(exponent.test(">", 2 * SPLIT_EXPONENT), WORD(0))


def near_tie(builder: ir.IRBuilder, values: ir.Value, kind: int) -> ir.Value:
    """Whether any lane is within ULPS of halfway between two values of ``kind``."""
    tie, halves = 1 << (12 if kind == FLOAT16 else 15), integers(2, 2 * LANES)

    def within(lanes: ir.Value, subnormals: int) -> ir.Value:
        """One 16-bit test of each float32: its low word for a tie, its high word for a subnormal half."""
        start, mask, length = (
            builder.bitcast(splat(integers(4, LANES), high << 16 | low), halves)
            for low, high in ((tie - ULPS, 1), (2 * tie - 1, SIGN - 1), (2 * ULPS, subnormals))
        )
        places = builder.and_(builder.sub(builder.bitcast(lanes, halves), start), mask)
        return any_lane(builder, builder.icmp_unsigned("<", places, length))

    if kind != FLOAT16:
        return within(values, 0)
    near = Variable(builder, within(values, (FLOAT16_NORMAL >> 16) - 1))
    with builder.if_then(near.get(), likely=False):
        # Adding the least normal float16 to a subnormal one puts its ties where the others' are.
        size, normal = lanewise(builder, "fabs", values), splat(values.type, 2.0**-14)
        near.set(
            within(
                builder.select(builder.fcmp_ordered("<", size, normal), builder.fadd(size, normal), size), 0
            )
        )
    return near.get()


def product(builder: ir.IRBuilder, x: ir.Value, number: ir.Value) -> ir.Value:
    """The float32 nearest to the product, or next to nearest.

    Both parts of the number have its sign and neither is zero, so infinities and zeros come out right.
    """
    bits = builder.bitcast(number, integers(8, LANES))
    high = builder.bitcast(builder.and_(bits, splat(bits.type, -1 << 29)), number.type)
    low = builder.fadd(builder.fsub(number, high), builder.fmul(high, splat(high.type, 2.0**-60)))
    high, low = builder.fptrunc(high, x.type), builder.fptrunc(low, x.type)
    return lanewise(builder, "fma", x, high, builder.fmul(x, low))


def scaled_sum(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, alpha: ir.Value, marks: ir.Value, kind: int
) -> tuple[ir.Value, ir.Value]:
    """``a + b * alpha``, and whether a lane is in doubt.

    A ``product`` with no bit in ``marks`` is exact and has a half's digits, so the sum is as one of halves.
    Any other is the nearest float32. The sum can then pass a tie only by landing on it or by a cancellation,
    and either leaves it with no more digits than a tie.
    """
    term = product(builder, b, alpha)
    total, stored = builder.fadd(a, term), FLOAT16_BITS if kind == FLOAT16 else BFLOAT16_BITS
    is_short = (bits_of(builder, total) & (1 << SINGLE_BITS - stored - 1) - 1).test("==", 0)
    return total, any_lane(builder, builder.and_(is_short, _has_any(builder, term, marks)))


def _has_any(builder: ir.IRBuilder, values: ir.Value, mask: ir.Value) -> ir.Value:
    """The float32 lanes that have one of the bits of a word."""
    masks = Bits(builder, repeated(builder, builder.trunc(mask, ir.IntType(32))))
    return (bits_of(builder, values) & masks).test("!=", 0)


def has_tiny(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> ir.Value:
    """Whether a lane is too small for ``product``, and not zero."""
    if kind == FLOAT16:
        return ir.IntType(1)(0)
    size = builder.sub(builder.and_(raw, splat(raw.type, SIGN - 1)), splat(raw.type, 1))
    return any_lane(builder, builder.icmp_unsigned("<", size, splat(raw.type, 127 - SHORTCUT_EXPONENT << 7)))


def _significands(builder: ir.IRBuilder, stored: ir.Value) -> Iterator[ir.Value]:
    """The body of a ``for`` over this is written once, and runs on vectors of all of them, as integers."""
    count, words = builder.shl(WORD(1), stored), integers(4, LANES)
    for span in whole_spans(builder, count):
        first = repeated(builder, builder.trunc(builder.add(count, span.start), words.element))
        yield builder.sitofp(builder.add(first, ir.Constant(words, list(range(LANES)))), floats(LANES))


def _reduced(builder: ir.IRBuilder, name: str, lanes: ir.Value) -> ir.Value:
    result = intrinsic(builder, f"vector.reduce.{name}.{{}}", lanes.type, lanes.type.element, lanes)
    return builder.zext(result, WORD)


def _misrounded(formula: str, builder: ir.IRBuilder, bits: Any, factor: Any, stored: Any) -> ir.Value:
    """A significand whose ``product`` with ``factor`` rounds to odd unlike the float64 result, or 0."""
    words, found = integers(8, LANES), Variable(builder, splat(floats(LANES), 0))
    dropped = repeated(builder, builder.lshr(WORD((1 << DOUBLE_BITS - 2) - 1), stored))
    for x in _significands(builder, stored):
        estimate = builder.fpext(product(builder, x, number(builder, factor)), doubles(LANES))
        exact = getattr(builder, f"f{formula}")(builder.fpext(x, estimate.type), number(builder, bits))
        odd = [rounded_to_odd(builder, builder.bitcast(each, words), dropped) for each in (estimate, exact)]
        found.set(builder.select(builder.icmp_signed("!=", *odd), x, found.get()))
    return _reduced(builder, "umax", builder.fptosi(found.get(), integers(4, LANES)))


def _factor(formula: str, builder: ir.IRBuilder, bits: ir.Value, significand: ir.Value) -> ir.Value:
    """The factor that stands in for a number, corrected if a significand was misrounded.

    The float64 0.7 misses 7/10 by enough to move some float64 products off their ties. A factor that misses
    it by 2^29 times as much moves the same float32 products.
    """
    given, x = number(builder, bits, 1), repeated(builder, builder.sitofp(significand, DOUBLE), 1)
    factor = builder.fdiv(splat(x.type, 1), given) if formula == "div" else given
    tie = builder.fpext(builder.fptrunc(builder.fmul(x, factor), floats(1)), x.type)
    if formula == "div":
        miss = builder.fdiv(lanewise(builder, "fma", builder.fneg(tie), given, x), x)
    else:
        miss = builder.fdiv(lanewise(builder, "fma", x, given, builder.fneg(tie)), tie)
    step = builder.fmul(miss, splat(x.type, 2.0 ** (DOUBLE_BITS - SINGLE_BITS)))
    corrected = lanewise(builder, "fma", factor, step, factor)
    is_corrected = builder.icmp_signed("!=", significand, WORD(0))
    return builder.bitcast(builder.select(is_corrected, corrected, factor), WORD)


def _factor_finder(formula: str) -> Any:
    misrounded, factor_for = primitive(partial(_misrounded, formula)), primitive(partial(_factor, formula))

    @compiled
    def find_factor(bits: int, stored: int) -> int:
        significand = 0
        for _ in range(2):
            factor = factor_for(bits, significand)
            significand = misrounded(bits, factor, stored)
            if significand == 0:
                return factor
        return 0

    return find_factor


_factor_for_product, _factor_for_quotient = _factor_finder("mul"), _factor_finder("div")


@primitive
def _count_doubts(builder: ir.IRBuilder, bits: ir.Value, marks: ir.Value, stored: ir.Value) -> ir.Value:
    """How many marked products are short enough to make ties, or a huge count if ``marks`` is unsound."""
    alpha, count = number(builder, bits), Variable(builder, splat(integers(4, LANES), 0))
    low_bits = builder.lshr(WORD((1 << SINGLE_BITS - TIE_MAKING_BITS) - 1), stored)
    for x in _significands(builder, stored):
        term, exact = product(builder, x, alpha), builder.fmul(builder.fpext(x, alpha.type), alpha)
        is_marked = _has_any(builder, term, marks)
        is_wrong = builder.select(
            is_marked,
            builder.fcmp_ordered("!=", term, builder.fptrunc(exact, term.type)),
            builder.fcmp_ordered("!=", builder.fpext(term, exact.type), exact),
        )
        doubts = bits_of(builder, builder.and_(is_marked, builder.not_(_has_any(builder, term, low_bits))))
        count.set(builder.add(count.get(), doubts.unless(is_wrong, 1 << FLOAT16_BITS).value))
    return _reduced(builder, "add", count.get())


@compiled
def find_shortcut(flags: int, bits: int, kind: int, is_first: bool) -> int:
    """What a SHORTCUT kernel needs to know of the number with these bits, or 0 if it has no shortcut.

    For a factor or a divisor, that is the float64 whose ``product`` rounds rightly on every half. For
    ``alpha``, it is POWER_OF_TWO or the ``marks`` of ``scaled_sum``.
    """
    stored, exponent = (
        FLOAT16_BITS if kind == FLOAT16 else BFLOAT16_BITS,
        (bits >> DOUBLE_BITS & 0x7FF) - 1023,
    )
    if abs(exponent) > SHORTCUT_EXPONENT:
        return 0
    if not flags & SCALED:
        if flags & QUOTIENT and not is_first:
            return _factor_for_quotient(bits, stored)
        return _factor_for_product(bits, stored) if flags & PRODUCT else 0
    if bits << 12 == 0:
        return POWER_OF_TWO
    if kind == FLOAT16 or exponent < 0:  # or else a product could overflow where the sum does not
        for marks in ((1 << SINGLE_BITS - stored) - 1, EVERY_PRODUCT):
            if _count_doubts(bits, marks, stored) * DOUBTFUL_SHARE <= 1 << stored:
                return marks
    return 0
