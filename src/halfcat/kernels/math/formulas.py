"""Compiled: the elementwise kernels, each one formula in the same template.

Halves are combined in float32, which has over twice their digits, so rounding its result again is the
same as rounding once. A number that the half type cannot hold takes the formula to float64, though
mostly only where a float32 estimate lies near a tie. One input of arithmetic may be a wider array.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import FLOAT32
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.kernels.math import estimates, state
from halfcat.kernels.math.iterator import as_block
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import (
    DOUBLE,
    HALF,
    INFINITY,
    SIGN,
    Span,
    number,
    ragged_end,
    read_ahead,
    rounded,
    stream_if,
    to_doubles,
    while_any,
    whole_spans,
)
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    LANES,
    Variable,
    doubles,
    floats,
    integers,
    lanewise,
    load,
    repeated,
    splat,
)


def _rest(builder: ir.IRBuilder, size: ir.Value, divisor: ir.Value) -> ir.Value:
    """The exact remainder of two magnitudes, if the float type holds their quotient as an integer."""
    times = lanewise(builder, "trunc", builder.fdiv(size, divisor))
    rest = lanewise(builder, "fma", builder.fneg(times), divisor, size)
    # The quotient may have been rounded up to a whole number, which takes the divisor once too often.
    rest = builder.select(
        builder.fcmp_ordered("<", rest, splat(rest.type, 0)), builder.fadd(rest, divisor), rest
    )
    return builder.select(builder.fcmp_ordered("<", size, divisor), size, rest)


def fmod(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The exact remainder with the sign of ``a``, by long division where the quotient is huge."""
    size, divisor = Variable(builder, lanewise(builder, "fabs", a)), lanewise(builder, "fabs", b)
    base = splat(a.type, 2.0 ** (51 if a.type.element == DOUBLE else 22))
    multiple = Variable(builder, divisor)

    def too_small() -> ir.Value:
        larger = builder.fmul(multiple.get(), base)
        grows = builder.fcmp_ordered(">", larger, multiple.get())  # which 0 and infinity do not
        return builder.and_(grows, builder.fcmp_ordered("<", larger, size.get()))

    for lanes in while_any(builder, too_small):
        multiple.set(builder.select(lanes, builder.fmul(multiple.get(), base), multiple.get()))
    for lanes in while_any(builder, lambda: builder.fcmp_ordered(">", multiple.get(), divisor)):
        size.set(_rest(builder, size.get(), multiple.get()))
        multiple.set(builder.select(lanes, builder.fdiv(multiple.get(), base), multiple.get()))
    return lanewise(builder, "copysign", _rest(builder, size.get(), divisor), a)


def remainder(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The remainder with the sign of ``b``, as Python's ``%`` gives it."""
    rest, zero = fmod(builder, a, b), splat(a.type, 0)
    opposed = builder.xor(builder.fcmp_ordered("<", rest, zero), builder.fcmp_ordered("<", b, zero))
    moves = builder.and_(opposed, builder.fcmp_ordered("!=", rest, zero))
    return lanewise(builder, "copysign", builder.select(moves, builder.fadd(rest, b), rest), b)


def ordered(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> tuple[ir.Value, ir.Value]:
    """Signed integers in the order of the values, with both zeros at 0, and a mask of the NaNs."""
    size = builder.and_(raw, splat(raw.type, SIGN - 1))
    negative = builder.icmp_signed("<", raw, splat(raw.type, 0))
    is_nan = builder.icmp_signed(">", size, splat(raw.type, INFINITY[kind]))
    return builder.select(negative, builder.neg(size), size), is_nan


def clamp(builder: ir.IRBuilder, kind: int, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """NaN if any of the three is, and ``high`` wherever ``low`` is above it."""
    rank, any_nan = ordered(builder, x, kind)
    for bound, beyond in ((low, "<"), (high, ">")):
        limit, is_nan = ordered(builder, bound, kind)
        moves, any_nan = builder.icmp_signed(beyond, rank, limit), builder.or_(any_nan, is_nan)
        x, rank = builder.select(moves, bound, x), builder.select(moves, limit, rank)
    return builder.select(any_nan, splat(x.type, SIGN - 1), x)


def compare(relation: str, builder: ir.IRBuilder, kind: int, a: ir.Value, b: ir.Value) -> ir.Value:
    (first, first_nan), (second, second_nan) = ordered(builder, a, kind), ordered(builder, b, kind)
    holds = builder.icmp_signed(relation, first, second)
    holds = builder.select(builder.or_(first_nan, second_nan), splat(holds.type, relation == "!="), holds)
    return builder.zext(holds, integers(1, a.type.count))


_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
#: These take and give floats.
ARITHMETIC: dict[str, Any] = {
    "add": ir.IRBuilder.fadd,
    "sub": ir.IRBuilder.fsub,
    "mul": ir.IRBuilder.fmul,
    "div": ir.IRBuilder.fdiv,
    "fmod": fmod,
    "remainder": remainder,
    "add_scaled": lambda builder, a, b, alpha: builder.fadd(a, builder.fmul(b, alpha)),
}
#: These take the kind and the halves' bits, and give what is stored.
SELECTIONS: dict[str, Any] = {
    "copy": lambda builder, kind, x: x,
    "clamp": clamp,
    **{formula: partial(compare, relation) for formula, relation in _RELATIONS.items()},
}


def _vectors_of(builder: ir.IRBuilder, row: ir.Value, step: ir.Value, element: ir.Type) -> ir.Value:
    """Where to load a row's vectors from: itself, or a vector of its one value if its step is 0."""
    copies = cgutils.alloca_once(builder, ir.VectorType(element, LANES))
    builder.store(repeated(builder, load(builder, row, element)), copies)
    return builder.select(builder.icmp_signed("==", step, WORD(0)), builder.ptrtoint(copies, WORD), row)


def formula_unit(formula: str, arity: int, scaled: bool, variant: int, kind: int) -> list[Any]:
    """A kernel for blocks whose rows are contiguous, or in an input may have a column step of 0.

    The input that ``variant`` names as a float64 number is the block's ``scalar``. A ``scaled`` formula gets
    the block's ``alpha`` after its ``arity`` inputs. With a shortcut, the spare one of those two fields has
    the word from ``estimates.find_shortcut``.
    """
    wide_input, form = variant % 3, variant - variant % 3
    shortcut, is_mixed, elements = form == state.SHORTCUT, form > state.SHORTCUT, [HALF] * arity
    if is_mixed:
        elements[wide_input - 1] = DOUBLE if form == state.FLOAT64_TO_HALF else ir.IntType(32)

    def mixed(builder: ir.IRBuilder, raws: list[ir.Value], alpha: ir.Value) -> ir.Value:
        values = [
            widen(builder, raw, kind if element == HALF else FLOAT32) if element != DOUBLE else raw
            for raw, element in zip(raws, elements, strict=True)
        ]
        if scaled or DOUBLE in elements:
            values = [builder.fpext(value, doubles(LANES)) for value in values]
        result = ARITHMETIC[formula](builder, *values, *[alpha] * scaled)
        if form != state.FLOAT32_TO_FLOAT32:
            return rounded(builder, result, kind)
        return builder.bitcast(builder.fptrunc(result, floats(LANES)), integers(4, LANES))

    def evaluate(builder: ir.IRBuilder, raws: list[ir.Value], scalar: ir.Value, alpha: ir.Value) -> ir.Value:
        def computed() -> ir.Value:
            values = [(to_doubles if wide_input or scaled else widen)(builder, raw, kind) for raw in raws]
            if wide_input:
                values[wide_input - 1] = scalar
            return rounded(builder, ARITHMETIC[formula](builder, *values, *[alpha] * scaled), kind)

        def unless(doubtful: ir.Value, estimate: ir.Value) -> ir.Value:
            result = Variable(builder, rounded(builder, estimate, kind))
            with builder.if_then(doubtful, likely=False):
                result.set(computed())
            return result.get()

        def with_alpha(marks: ir.Value) -> ir.Value:
            (a, b), result = (widen(builder, raw, kind) for raw in raws), Variable(builder, raws[0])
            is_power = builder.icmp_signed("==", marks, WORD(estimates.POWER_OF_TWO))
            with builder.if_else(is_power) as (untested, tested):
                with untested:
                    total = lanewise(builder, "fma", b, builder.fptrunc(alpha, b.type), a)
                    result.set(rounded(builder, total, kind))
                with tested:
                    total, doubtful = estimates.scaled_sum(builder, a, b, alpha, marks, kind)
                    doubtful = builder.or_(doubtful, estimates.has_tiny(builder, raws[1], kind))
                    result.set(unless(doubtful, total))
            return result.get()

        if is_mixed:
            return mixed(builder, raws, alpha)
        if formula in SELECTIONS:
            return SELECTIONS[formula](builder, kind, *raws)
        if scaled and shortcut:
            return with_alpha(builder.bitcast(builder.extract_element(scalar, WORD(0)), WORD))
        if not wide_input or formula not in estimates.FORMULAS:
            return computed()
        x = widen(builder, raws[2 - wide_input], kind)
        if shortcut:
            return unless(
                estimates.has_tiny(builder, raws[2 - wide_input], kind), estimates.product(builder, x, alpha)
            )
        estimate, doubtful = estimates.with_number(builder, formula, x, scalar, first=wide_input == 1)
        return unless(builder.or_(doubtful, estimates.near_tie(builder, estimate, kind)), estimate)

    @primitive
    def along_row(builder: ir.IRBuilder, target: Any, count: Any, stream: Any, *operands: Any) -> None:
        scalar, alpha, *inputs = operands  # the three inputs' addresses, and then their steps
        steps, numbers = inputs[3 : 3 + arity], (number(builder, scalar), number(builder, alpha))
        rows = [_vectors_of(builder, inputs[i], steps[i], elements[i]) for i in range(arity)]

        def fetch(span: Span, i: int) -> ir.Value:
            address = builder.add(rows[i], builder.mul(span.start, steps[i]))
            read_ahead(builder, address)
            return span.load_at(address, elements[i])

        def put(span: Span, value: ir.Value) -> None:
            if formula in _RELATIONS:
                span.store(target, value)
            else:
                stream_if(span, builder.trunc(stream, ir.IntType(1)), target, value)

        # If all inputs but the first are constant along the row, their conversion leaves the loop.
        alone = builder.icmp_signed("==", reduce(builder.or_, steps[1:], WORD(0)), WORD(0))
        with builder.if_else(alone) as (constants, moving):
            with constants:
                others = [load(builder, rows[i], ir.VectorType(elements[i], LANES)) for i in range(1, arity)]
                for span in whole_spans(builder, count):
                    put(span, evaluate(builder, [fetch(span, 0), *others], *numbers))
            with moving:
                for span in (
                    whole_spans(builder, count) if arity > 1 and (is_mixed or wide_input != 2) else ()
                ):
                    put(span, evaluate(builder, [fetch(span, i) for i in range(arity)], *numbers))
        for span in ragged_end(builder, count):
            span.store(target, evaluate(builder, [fetch(span, i) for i in range(arity)], *numbers))

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        target, a, b, c = block.operands[0], block.operands[1], block.operands[2], block.operands[3]
        for i in range(block.rows):
            to, x, y, z = target.at + i * target.row, a.at + i * a.row, b.at + i * b.row, c.at + i * c.row
            stream = block.stream & (to & CACHE_LINE - 1 == 0)
            along_row(to, block.cols, stream, block.scalar, block.alpha, x, y, z, a.col, b.col, c.col)
        return 0

    return [kernel]
