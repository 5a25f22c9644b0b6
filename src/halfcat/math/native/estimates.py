"""LLVM instructions for float32 estimates of arithmetic with a float64 number.

An estimate that is not near a tie rounds to the same half as the float64 result, at a third of the cost.
"""

from llvmlite import ir

from halfcat.cpu.halves import FLOAT16_NORMAL, bits_of
from halfcat.cpu.state import LANES
from halfcat.cpu.vectors import Variable, any_lane, floats, integers, lanewise, splat
from halfcat.jit.structs import WORD
from halfcat.math.native.lanes import SIGN
from halfcat.math.native.state import ADD, DIV, MUL, SUB
from halfcat.plan.table import FLOAT16

#: An estimate is off by fewer than this many of its last places.
ULPS = 4
#: A number is split into two float32 values if its exponent is at most this far from 0.
SPLIT_EXPONENT = 60


def with_number(
    builder: ir.IRBuilder, operation: int, x: ir.Value, number: ir.Value, *, first: bool
) -> tuple[ir.Value, ir.Value]:
    """One of the four operations, where the number comes ``first`` or second.

    Also returns whether the number is too large or too small for float32 to give an estimate.
    """
    high = builder.fptrunc(number, floats(LANES))
    combine = {ADD: builder.fadd, SUB: builder.fsub, MUL: builder.fmul, DIV: builder.fdiv}[operation]
    result = combine(high, x) if first else combine(x, high)
    if operation in (ADD, SUB):  # after a cancellation, the number's lower digits count
        low = builder.fptrunc(builder.fsub(number, builder.fpext(high, number.type)), high.type)
        result = builder.fadd(result, low) if first else combine(result, low)
    exponent = (bits_of(builder, high) >> 23 & 0xFF) - (127 - SPLIT_EXPONENT)
    return result, builder.extract_element(exponent.test(">", 2 * SPLIT_EXPONENT), WORD(0))


def near_tie(builder: ir.IRBuilder, values: ir.Value, kind: int) -> ir.Value:
    """Whether any lane is within ULPS of halfway between two values of ``kind``."""
    tie, halves = 1 << (12 if kind == FLOAT16 else 15), integers(2, 2 * LANES)

    def within(lanes: ir.Value, subnormals: int) -> ir.Value:
        """Tests both halves of each float32 at once: the low for a tie, the high for a small size."""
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
