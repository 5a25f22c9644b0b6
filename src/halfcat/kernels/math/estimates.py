"""Compiled: float32 estimates of arithmetic with a float64 number.

A tie is a value halfway between two halves. An estimate that is not near one rounds to the same half as the
float64 result, at half the cost. A number has a *shortcut* if its estimates all round rightly, so that the
kernel need not test them.
"""

from functools import partial

from llvmlite import ir

from halfcat.core.table import FLOAT16
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.kernels.math.state import PRODUCT, QUOTIENT, SCALED
from halfcat.kernels.simd.halves import FLOAT16_NORMAL, Bits, bits_of
from halfcat.kernels.simd.lanes import SIGN, number, whole_spans
from halfcat.kernels.simd.vectors import (
    LANES,
    Variable,
    any_lane,
    floats,
    integers,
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


def factor_of(builder: ir.IRBuilder, formula: str, number: ir.Value) -> ir.Value:
    """The number for a ``product`` that stands in for "mul" or "div"."""
    return builder.fdiv(splat(number.type, 1), number) if formula == "div" else number


def has_tiny(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    """Whether a bfloat16 lane is too small for ``product``, and not zero."""
    size = builder.sub(builder.and_(raw, splat(raw.type, SIGN - 1)), splat(raw.type, 1))
    return any_lane(builder, builder.icmp_unsigned("<", size, splat(raw.type, 127 - SHORTCUT_EXPONENT << 7)))


def _ties_are_exact(formula: str, builder: ir.IRBuilder, bits: ir.Value, digits: ir.Value) -> ir.Value:
    """Whether, for every significand, a ``product`` with as few digits as a tie is the float64 result."""
    given, count, words = number(builder, bits), builder.shl(WORD(1), digits), integers(4, LANES)
    factor, combine = factor_of(builder, formula, given), getattr(builder, f"f{formula}")
    low_bits = builder.trunc(builder.lshr(WORD((1 << 22) - 1), digits), words.element)
    false = Variable(builder, splat(ir.VectorType(ir.IntType(1), LANES), 0))
    for span in whole_spans(builder, count):
        first = repeated(builder, builder.trunc(builder.add(count, span.start), words.element))
        x = builder.sitofp(builder.add(first, ir.Constant(words, list(range(LANES)))), floats(LANES))
        estimate, exact = product(builder, x, factor), combine(builder.fpext(x, given.type), given)
        short = (bits_of(builder, estimate) & Bits(builder, repeated(builder, low_bits))).test("==", 0)
        differs = builder.fcmp_ordered("!=", builder.fpext(estimate, exact.type), exact)
        false.set(builder.or_(false.get(), builder.and_(short, differs)))
    return builder.zext(builder.not_(any_lane(builder, false.get())), WORD)


_suits_product, _suits_quotient = (primitive(partial(_ties_are_exact, name)) for name in ("mul", "div"))


@compiled
def has_shortcut(flags: int, bits: int, kind: int, is_first: bool) -> bool:
    """Whether float32 alone gives the float64 result's rounding, for the number with these bits.

    Most factors and divisors qualify, 0.9 among them, a tenth of whose products are ties. ``alpha`` does if
    it is a power of two, since the scaled term then has no more digits than a half.
    """
    if abs((bits >> 52 & 0x7FF) - 1023) > SHORTCUT_EXPONENT:
        return False
    if flags & SCALED:
        return bits << 12 == 0
    digits = 10 if kind == FLOAT16 else 7
    if flags & QUOTIENT:
        return not is_first and _suits_quotient(bits, digits) != 0
    return flags & PRODUCT != 0 and _suits_product(bits, digits) != 0
