"""Compiled: the reduction kernels. Each adds a block to running totals, which start as zero bytes.

The order of a sum depends on the shape and strides alone: not on the CPU, and not on the threads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import BFLOAT16
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import imin
from halfcat.kernels.math.iterator import as_block
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import (
    DOUBLE,
    HALF,
    INFINITY,
    SIGN,
    Span,
    accumulate,
    bytes_in,
    ragged_end,
    read_ahead,
    rounded,
    spans,
    to_doubles,
)
from halfcat.kernels.simd.vectors import (
    LANES,
    Variable,
    any_lane,
    doubles,
    floats,
    integers,
    lanewise,
    load,
    offset,
    regroup,
    repeated,
    splat,
    store,
)

#: Terms that one lane adds in float32 before the sum moves to float64. Trades accuracy against speed.
GROUP = 16

Fetch = Callable[[ir.Value], list[ir.Value]]


class Sum:
    """The sum of one input, or of the products of two."""

    total, filler = DOUBLE, 0

    def __init__(self, kind: int) -> None:
        self.kind = kind

    def _added(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch, *, wide: bool) -> ir.Value:
        def step(total: ir.Value, i: ir.Value) -> ir.Value:
            factors = [(to_doubles if wide else widen)(builder, raw, self.kind) for raw in fetch(i)]
            return builder.fadd(total, builder.fmul(*factors) if factors[1:] else factors[0])

        return accumulate(builder, count, splat((doubles if wide else floats)(LANES), 0), step)

    def group(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch) -> ir.Value:
        """The totals, lane by lane, of at most GROUP vectors."""
        brief = self._added(builder, count, fetch, wide=False)
        total = Variable(builder, builder.fpext(brief, doubles(LANES)))
        if self.kind == BFLOAT16:  # which has the range of float32, and so can overflow it on the way
            gap = builder.fsub(brief, brief)
            with builder.if_then(any_lane(builder, builder.fcmp_unordered("uno", gap, gap)), likely=False):
                total.set(self._added(builder, count, fetch, wide=True))
        return total.get()

    def join(self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.fadd(a, b)

    def result(self, builder: ir.IRBuilder, total: ir.Value, divisor: ir.Value) -> ir.Value:
        value = Variable(builder, total)
        with builder.if_then(builder.icmp_signed("!=", divisor, WORD(1))):
            value.set(builder.fdiv(total, repeated(builder, builder.sitofp(divisor, DOUBLE))))
        return rounded(builder, value.get(), self.kind)


class Extreme:
    """The maximum or minimum, found among integer ranks: 0 for the worst value, and highest for NaN."""

    total = HALF

    def __init__(self, kind: int, *, lowest: bool) -> None:
        self.filler = INFINITY[kind] | (0 if lowest else SIGN)
        self._flip, self._sign, self._shift, self._nans = (
            splat(integers(2, LANES), value) for value in (SIGN * lowest, SIGN, 15, SIGN - 1 - INFINITY[kind])
        )

    def group(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch) -> ir.Value:
        def step(best: ir.Value, i: ir.Value) -> ir.Value:
            raw = builder.xor(fetch(i)[0], self._flip)
            ordered = builder.xor(raw, builder.or_(builder.ashr(raw, self._shift), self._sign))
            return self.join(builder, best, builder.sub(ordered, self._nans))  # negative NaNs wrap round

        return accumulate(builder, count, splat(integers(2, LANES), 0), step)

    def join(self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return lanewise(builder, "umax", a, b)

    def result(self, builder: ir.IRBuilder, total: ir.Value, divisor: ir.Value) -> ir.Value:
        ordered = builder.add(total, self._nans)
        raw = builder.xor(ordered, builder.or_(builder.ashr(builder.not_(ordered), self._shift), self._sign))
        return builder.xor(raw, self._flip)


REDUCERS: dict[str, Any] = {
    "sum": Sum,
    "min": partial(Extreme, lowest=True),
    "max": partial(Extreme, lowest=False),
}


def reduce_unit(name: str, arity: int, kind: int) -> list[Any]:
    """``along`` and ``across`` take a block with contiguous rows and totals with room for whole vectors."""
    reducer = REDUCERS[name](kind)
    vector = ir.VectorType(reducer.total, LANES)

    def add_to(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        store(builder, address, reducer.join(builder, load(builder, address, value.type), value))

    @primitive
    def reduce_row(builder: ir.IRBuilder, totals: Any, i: Any, count: Any, *rows: Any) -> None:
        def fetch(span: Span) -> list[ir.Value]:
            for row in rows[:arity]:
                read_ahead(builder, span.address(row, HALF))
            return [span.load(row, HALF, reducer.filler) for row in rows[:arity]]

        total, whole = Variable(builder, splat(vector, 0)), builder.and_(count, WORD(-LANES))
        with cgutils.for_range_slice(builder, WORD(0), whole, WORD(GROUP * LANES)) as (first, _):
            left = builder.udiv(builder.sub(whole, first), WORD(LANES))
            size = builder.select(builder.icmp_signed("<", left, WORD(GROUP)), left, WORD(GROUP))
            group = reducer.group(
                builder, size, lambda k: fetch(Span(builder, offset(builder, first, LANES, k)))
            )
            total.set(reducer.join(builder, total.get(), group))
        for end in ragged_end(builder, count):
            raws = fetch(end)
            total.set(reducer.join(builder, total.get(), reducer.group(builder, WORD(1), lambda k: raws)))  # noqa: B023
        value = total.get()
        while value.type.count > 1:
            value = reducer.join(builder, *regroup(builder, [value], value.type.count // 2))
        add_to(builder, offset(builder, totals, bytes_in(reducer.total), i), value)

    def reduce_span(span: Span, height: ir.Value, rows: Any, steps: Any) -> ir.Value:
        def fetch(k: ir.Value) -> list[ir.Value]:
            starts = (span.builder.add(rows[i], span.builder.mul(k, steps[i])) for i in range(arity))
            return [span.load(start, HALF, reducer.filler) for start in starts]

        return reducer.group(span.builder, height, fetch)

    @primitive
    def reduce_rows(builder: ir.IRBuilder, totals: Any, height: Any, count: Any, *inputs: Any) -> None:
        for span in spans(builder, count):
            add_to(
                builder,
                span.address(totals, reducer.total),
                reduce_span(span, height, inputs[:2], inputs[2:]),
            )

    def merged(span: Span, totals: ir.Value, parts: ir.Value, gap: ir.Value) -> ir.Value:
        builder, first = span.builder, span.address(totals, reducer.total)

        def step(total: ir.Value, k: ir.Value) -> ir.Value:
            return reducer.join(
                builder, total, load(builder, builder.add(first, builder.mul(k, gap)), vector)
            )

        return accumulate(builder, parts, splat(vector, 0), step)

    @primitive
    def round_totals(builder: ir.IRBuilder, target: Any, count: Any, divisor: Any, *totals: Any) -> None:
        for span in spans(builder, count):
            span.store(target, reducer.result(builder, merged(span, *totals), divisor))

    @compiled
    def along(address: int, totals: int) -> int:
        """Each row goes into a total of its own."""
        block = as_block(address)
        x, y = block.operands[1], block.operands[2]
        for i in range(block.rows):
            reduce_row(totals, i, block.cols, x.at + i * x.row, y.at + i * y.row)
        return 0

    @compiled
    def across(address: int, totals: int) -> int:
        """Each column goes into a total of its own."""
        block = as_block(address)
        x, y = block.operands[1], block.operands[2]
        for i in range(0, block.rows, GROUP):
            height = imin(GROUP, block.rows - i)
            reduce_rows(totals, height, block.cols, x.at + i * x.row, y.at + i * y.row, x.row, y.row)
        return 0

    @compiled
    def finish(target: int, count: int, divisor: int, totals: int, parts: int, gap: int) -> int:
        """Join ``parts`` rows of totals, which lie ``gap`` bytes apart, and round them into ``target``."""
        return round_totals(target, count, divisor, totals, parts, gap)

    return [along, across, finish]
