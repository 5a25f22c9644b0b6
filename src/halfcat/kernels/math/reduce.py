"""Compiled: the reduction kernels. Each adds a block to running totals, which start as zero bytes.

The order of a sum depends on the shape and strides alone: not on the CPU, and not on the threads.
"""

from collections.abc import Callable
from ctypes import Structure
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import BFLOAT16, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, pointer_to, primitive
from halfcat.jit.system import emit_prefetch, imin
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
    number,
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
#: A row of up to GROUP times this many terms is summed in this many lanes, which are quicker to join.
FEW_LANES = 8

Fetch = Callable[[ir.Value], list[ir.Value]]


class Totals(Structure):
    """How a task's totals lie in memory, and what turns them into results.

    A *layer* has one total for each result. A variance has two layers, and a matvec one for each vector.
    """

    _fields_ = (
        *words("layers", "layer_bytes"),
        *words("parts"),  # sets of layers that follow one another, and are joined for the result
        *words("terms", "correction"),  # of each result; `correction` is the bits of a float64
        *words("width"),  # of the result's elements: a half, a float32 or a float64
    )


as_totals = pointer_to(Totals)


class Sum:
    """The sum of one input, or of the products of two."""

    total, filler, layers, in_groups = DOUBLE, 0, 1, True

    def __init__(self, kind: int) -> None:
        self.kind = kind

    def term(self, builder: ir.IRBuilder, raws: list[ir.Value], *, wide: bool = False) -> ir.Value:
        factors = [(to_doubles if wide else widen)(builder, raw, self.kind) for raw in raws]
        return builder.fmul(*factors) if factors[1:] else factors[0]

    def _added(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch, *, wide: bool) -> ir.Value:
        def step(total: ir.Value, i: ir.Value) -> ir.Value:
            return builder.fadd(total, self.term(builder, fetch(i), wide=wide))

        return accumulate(builder, count, splat((doubles if wide else floats)(LANES), 0), step)

    def group(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch) -> list[ir.Value]:
        """For each layer, the totals lane by lane of at most GROUP vectors."""
        brief = self._added(builder, count, fetch, wide=False)
        total = Variable(builder, builder.fpext(brief, doubles(LANES)))
        if self.kind == BFLOAT16:  # which has the range of float32, and so can overflow it on the way
            gap = builder.fsub(brief, brief)
            with builder.if_then(any_lane(builder, builder.fcmp_unordered("uno", gap, gap)), likely=False):
                total.set(self._added(builder, count, fetch, wide=True))
        return [total.get()]

    def join(self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.fadd(a, b)

    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        """The float64 results."""
        return totals[0]


class Mean(Sum):
    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        return builder.fdiv(totals[0], terms)


class Norm(Sum):
    """The last layer sums squares in float64, where those of halves neither overflow nor underflow."""

    in_groups = False

    def group(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch) -> list[ir.Value]:
        sums, squares = (Variable(builder, splat(doubles(LANES), 0)) for _ in range(2))
        with cgutils.for_range(builder, count) as loop:
            x = to_doubles(builder, fetch(loop.index)[0], self.kind)
            sums.set(builder.fadd(sums.get(), x))
            squares.set(lanewise(builder, "fmuladd", x, x, squares.get()))
        return [sums.get(), squares.get()][-self.layers :]

    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        return lanewise(builder, "sqrt", totals[0])


class InverseNorm(Norm):
    """0 where the norm is."""

    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        norm, zero = super().result(builder, totals, terms, correction), splat(doubles(LANES), 0)
        inverse = builder.fdiv(splat(norm.type, 1), norm)
        return builder.select(builder.fcmp_ordered("==", norm, zero), zero, inverse)


class Variance(Norm):
    """From the sums of the values and of their squares, in one pass.

    These cancel only if the values are close together. Halves then have so few digits that both sums are
    exact, and the fused multiply-adds keep their difference accurate.
    """

    layers = 2

    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        (sums, squares), zero = totals, splat(doubles(LANES), 0)
        minus_mean = builder.fneg(builder.fdiv(sums, terms))
        residue = lanewise(builder, "fma", minus_mean, terms, sums)
        spread = lanewise(builder, "fma", minus_mean, sums, squares)
        spread = lanewise(builder, "fma", minus_mean, residue, spread)
        spread = builder.select(builder.fcmp_ordered("<=", spread, zero), zero, spread)
        return builder.fdiv(spread, builder.fsub(terms, correction))


class Deviation(Variance):
    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        return lanewise(builder, "sqrt", super().result(builder, totals, terms, correction))


class Extreme:
    """The maximum or minimum, found among integer ranks: 0 for the worst value, and highest for NaN."""

    total, layers, in_groups = HALF, 1, False

    def __init__(self, kind: int, *, lowest: bool) -> None:
        self.kind, self.filler = kind, INFINITY[kind] | (0 if lowest else SIGN)
        self._flip, self._sign, self._shift, self._nans = (
            splat(integers(2, LANES), value) for value in (SIGN * lowest, SIGN, 15, SIGN - 1 - INFINITY[kind])
        )

    def group(self, builder: ir.IRBuilder, count: ir.Value, fetch: Fetch) -> list[ir.Value]:
        def step(best: ir.Value, i: ir.Value) -> ir.Value:
            raw = builder.xor(fetch(i)[0], self._flip)
            ordered = builder.xor(raw, builder.or_(builder.ashr(raw, self._shift), self._sign))
            return self.join(builder, best, builder.sub(ordered, self._nans))  # negative NaNs wrap round

        return [accumulate(builder, count, splat(integers(2, LANES), 0), step)]

    def join(self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return lanewise(builder, "umax", a, b)

    def result(self, builder: ir.IRBuilder, totals: list[ir.Value], terms: Any, correction: Any) -> ir.Value:
        ordered = builder.add(totals[0], self._nans)
        raw = builder.xor(ordered, builder.or_(builder.ashr(builder.not_(ordered), self._shift), self._sign))
        return to_doubles(builder, builder.xor(raw, self._flip), self.kind)


#: By the name of the operation.
REDUCERS: dict[str, Any] = {
    **{"sum": Sum, "dot": Sum, "mean": Mean, "var": Variance, "std": Deviation},
    **{"norm": Norm, "inverse_norm": InverseNorm},
    **{"amin": partial(Extreme, lowest=True), "amax": partial(Extreme, lowest=False)},
}


def add_to(reducer: Any, builder: ir.IRBuilder, address: Any, layer_bytes: Any, values: list[Any]) -> None:
    """Join each value to the totals at ``address`` in its layer."""
    for layer, value in enumerate(values):
        at = offset(builder, address, layer, layer_bytes)
        store(builder, at, reducer.join(builder, load(builder, at, value.type), value))


def folded(reducer: Any, builder: ir.IRBuilder, value: ir.Value, lanes: int = 1) -> ir.Value:
    """The halves of a vector joined, until ``lanes`` are left."""
    while value.type.count > lanes:
        value = reducer.join(builder, *regroup(builder, [value], value.type.count // 2))
    return value


def finisher(reducer: Any) -> Any:
    vector = ir.VectorType(reducer.total, LANES)

    @primitive
    def round_totals(builder: ir.IRBuilder, target: Any, count: Any, totals: Any, *layout: Any) -> None:
        layer_bytes, parts, part_bytes, terms, correction, width = layout

        def joined(first: ir.Value) -> ir.Value:
            def step(total: ir.Value, k: ir.Value) -> ir.Value:
                part = load(builder, builder.add(first, builder.mul(k, part_bytes)), vector)
                return reducer.join(builder, total, part)

            return accumulate(builder, parts, splat(vector, 0), step)

        numbers = repeated(builder, builder.sitofp(terms, DOUBLE)), number(builder, correction)
        for span in spans(builder, count):
            first = span.address(totals, reducer.total)
            layers = [joined(offset(builder, first, k, layer_bytes)) for k in range(reducer.layers)]
            result = reducer.result(builder, layers, *numbers)
            single = builder.bitcast(builder.fptrunc(result, floats(LANES)), integers(4, LANES))
            for value in (rounded(builder, result, reducer.kind), single, result):
                with builder.if_then(builder.icmp_signed("==", width, WORD(bytes_in(value.type.element)))):
                    span.store(target, value)

    @compiled
    def finish(target: int, count: int, totals: int, layout: int) -> int:
        """Round ``count`` results into a contiguous target."""
        t = as_totals(layout)
        part_bytes = t.layers * t.layer_bytes
        return round_totals(
            target, count, totals, t.layer_bytes, t.parts, part_bytes, t.terms, t.correction, t.width
        )

    return finish


def reduce_unit(name: str, arity: int, kind: int) -> list[Any]:
    """``along`` and ``across`` take a block with contiguous rows and totals with room for whole vectors."""
    reducer = REDUCERS[name](kind)

    @primitive
    def reduce_row(builder: ir.IRBuilder, totals: Any, layer_bytes: Any, count: Any, *rows: Any) -> None:
        def add_group(first: Span, size: ir.Value) -> None:
            def fetch(k: ir.Value) -> list[ir.Value]:
                span = Span(builder, offset(builder, first.start, LANES, k), first.mask)
                for row in rows[:arity]:
                    read_ahead(builder, span.address(row, HALF))
                return [span.load(row, HALF, reducer.filler) for row in rows[:arity]]

            for layer, group in zip(layers, reducer.group(builder, size, fetch), strict=True):
                layer.set(reducer.join(builder, layer.get(), group))

        nothing, whole = splat(ir.VectorType(reducer.total, LANES), 0), builder.and_(count, WORD(-LANES))
        layers = [Variable(builder, nothing) for _ in range(reducer.layers)]
        with cgutils.for_range_slice(builder, WORD(0), whole, WORD(GROUP * LANES)) as (first, _):
            left = builder.udiv(builder.sub(whole, first), WORD(LANES))
            size = builder.select(builder.icmp_signed("<", left, WORD(GROUP)), left, WORD(GROUP))
            add_group(Span(builder, first), size)
        for end in ragged_end(builder, count):
            add_group(end, WORD(1))
        add_to(reducer, builder, totals, layer_bytes, [folded(reducer, builder, x.get()) for x in layers])

    @primitive
    def add_short_row(builder: ir.IRBuilder, totals: Any, count: Any, *rows: Any) -> ir.Value | None:
        """Nonzero if it did. A sum that is not finite is left out, since float32 may have overflowed."""
        if not reducer.in_groups:
            return None
        brief = Variable(builder, splat(floats(LANES), 0))
        for span in spans(builder, count):
            read_ahead(builder, span.address(rows[0], HALF))
            term = reducer.term(builder, [span.load(row) for row in rows[:arity]])
            brief.set(builder.fadd(brief.get(), term))
        groups = builder.fpext(folded(reducer, builder, brief.get(), FEW_LANES), doubles(FEW_LANES))
        total = folded(reducer, builder, groups)
        gap = builder.fsub(total, total)
        is_finite = any_lane(builder, builder.fcmp_ordered("ord", gap, gap))
        with builder.if_then(is_finite, likely=True):
            add_to(reducer, builder, totals, WORD(0), [total])
        return builder.zext(is_finite, WORD)

    def reduce_span(span: Span, height: ir.Value, rows: Any, steps: Any) -> list[ir.Value]:
        def fetch(k: ir.Value) -> list[ir.Value]:
            starts = [span.builder.add(rows[i], span.builder.mul(k, steps[i])) for i in range(arity)]
            emit_prefetch(span.builder, offset(span.builder, span.address(starts[0], HALF), GROUP, steps[0]))
            return [span.load(start, HALF, reducer.filler) for start in starts]

        return reducer.group(span.builder, height, fetch)

    @primitive
    def reduce_rows(builder: ir.IRBuilder, totals: Any, layer_bytes: Any, *block: Any) -> None:
        height, count, *inputs = block
        for span in spans(builder, count):
            values = reduce_span(span, height, inputs[:2], inputs[2:])
            add_to(reducer, builder, span.address(totals, reducer.total), layer_bytes, values)

    total_bytes = bytes_in(reducer.total)

    @compiled
    def along(address: int, totals: int, layout: int) -> int:
        """Each row goes into a total of its own."""
        block, layer_bytes = as_block(address), as_totals(layout).layer_bytes
        x, y = block.operands[1], block.operands[2]
        cols, first, second, x_row, y_row = block.cols, x.at, y.at, x.row, y.row
        for total in range(totals, totals + block.rows * total_bytes, total_bytes):
            if cols > GROUP * FEW_LANES or not add_short_row(total, cols, first, second):
                reduce_row(total, layer_bytes, cols, first, second)
            first, second = first + x_row, second + y_row
        return 0

    @compiled
    def across(address: int, totals: int, layout: int) -> int:
        """Each column goes into a total of its own."""
        block, layer_bytes = as_block(address), as_totals(layout).layer_bytes
        x, y = block.operands[1], block.operands[2]
        for i in range(0, block.rows, GROUP):
            height, first, second = imin(GROUP, block.rows - i), x.at + i * x.row, y.at + i * y.row
            reduce_rows(totals, layer_bytes, height, block.cols, first, second, x.row, y.row)
        return 0

    return [along, across, finisher(reducer)]
