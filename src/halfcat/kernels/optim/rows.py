"""Compiled: the kernels that sum the gradient of a row in float32 and update its weights and moments."""

from collections.abc import Iterator
from ctypes import POINTER, Structure, c_float, c_int32
from typing import Any

from llvmlite import ir

from halfcat.core.table import FLOAT32, KIND_WIDTHS, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import ceil_div, imin, prefetch
from halfcat.kernels.math.grouping import Groups
from halfcat.kernels.optim import rules
from halfcat.kernels.optim.floats import ON_VECTORS, Vector
from halfcat.kernels.optim.rules import LANES, RULES, Coefficients, Variant
from halfcat.kernels.optim.state import KernelInfo
from halfcat.kernels.simd.halves import narrow, widen
from halfcat.kernels.simd.lanes import Span, spans
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    Variable,
    floats,
    integers,
    load,
    offset,
    repeated,
    splat,
    store,
)

#: The longest row. Its sums are kept on the stack.
MAX_COLS = 16 * 1024
#: Columns of later rows that are asked for, and twice as many of later entries. Trades hiding the wait for
#: memory against the loads in flight.
COLS_AHEAD, MAX_ROWS_AHEAD = 768, 24
#: How much of a row is asked for. The CPU's own prefetcher follows a longer one.
PREFETCHED_BYTES = 1024
FLOAT, INT32 = ir.FloatType(), ir.IntType(32)


class Parameter(Structure):
    """A contiguous weight, moments and gradient, in rows of ``cols``. The last dense row may be shorter.

    The segments of a sparse gradient's ``groups`` are the rows to update, and its second list has the
    entries of ``values``. Of a dense gradient's, only ``count`` is set: the number of rows.
    """

    _fields_ = (
        ("kernel", POINTER(KernelInfo)),
        *words("weight", "values", "first", "second"),  # addresses
        *words("elements", "cols", "is_dense", "key"),
        *words("weight_end", "first_task", "tasks"),
        ("coefficients", c_int32 * len(Coefficients._fields)),  # as float32 bits
        ("groups", Groups),
    )


as_parameter, new_totals = pointer_to(Parameter), on_stack(c_float, MAX_COLS)


def _clear(builder: ir.IRBuilder, totals: ir.Value, span: Span) -> None:
    store(builder, offset(builder, totals, 4, span.start), splat(floats(LANES), -0.0))


def _total(builder: ir.IRBuilder, totals: ir.Value, span: Span) -> ir.Value:
    return load(builder, offset(builder, totals, 4, span.start), floats(LANES))


def _widened(span: Span, row: ir.Value, kind: int) -> ir.Value:
    raw = span.load(row, ir.IntType(8 * KIND_WIDTHS[kind]))
    return span.builder.bitcast(raw, floats(LANES)) if kind == FLOAT32 else widen(span.builder, raw, kind)


@primitive
def clear_totals(builder: ir.IRBuilder, totals: ir.Value, cols: ir.Value) -> None:
    for span in spans(builder, cols, LANES):
        _clear(builder, totals, span)


@compiled
def prefetch_row(address: int, nbytes: int) -> None:
    for line in range(address & -CACHE_LINE, address + imin(nbytes, PREFETCHED_BYTES), CACHE_LINE):
        prefetch(line)


def _update_row(variant: Variant) -> Any:
    rule, kind = RULES[variant.rule], variant.kind

    @primitive
    def update_row(builder: ir.IRBuilder, totals: Any, cols: Any, *row: Any) -> None:
        """The gradient is at ``dense``, or if that is 0 in ``totals``, which are left cleared.

        ``position`` is that of the row's first element.
        """
        dense, weights, firsts, seconds, coefficients, position, key = row

        def everywhere(scalar: ir.Value, lanes: int = LANES) -> Vector:
            return Vector(builder, repeated(builder, scalar, lanes))

        numbers = (offset(builder, coefficients, i, 4) for i in range(len(Coefficients._fields)))
        c = Coefficients(*(everywhere(load(builder, number, FLOAT)) for number in numbers))

        def gradients(*, clears: bool) -> Iterator[tuple[Span, Vector, Vector]]:
            for span in spans(builder, cols, LANES):
                total = Variable(builder, splat(floats(LANES), 0.0))
                with builder.if_else(builder.icmp_signed("!=", dense, WORD(0))) as (given, summed):
                    with given:
                        total.set(_widened(span, dense, variant.grad_kind))
                    with summed:
                        total.set(_total(builder, totals, span))
                        if clears:
                            _clear(builder, totals, span)
                weight = Vector(builder, _widened(span, weights, kind))
                yield span, weight, rules.gradient(variant, c, weight.like(total.get()), weight)

        first = second = None
        if variant.rowwise:
            sums = Variable(builder, splat(floats(LANES), 0.0))
            for _, _, grad in gradients(clears=False):  # it is zero past the end of the row
                sums.set((grad.like(sums.get()) + grad * grad).value)
            mean = rules.mean_square(Vector(builder, sums.get()), everywhere(builder.sitofp(cols, FLOAT), 1))
            square = everywhere(builder.extract_element(mean.value, INT32(0)))
            second = everywhere(load(builder, seconds, FLOAT))
        start = everywhere(builder.trunc(position, INT32))
        counter = Variable(builder, (start + ir.Constant(integers(4, LANES), [*range(LANES)])).value)
        for span, weight, grad in gradients(clears=True):
            if rule.has_first:
                first = grad.like(_widened(span, firsts, FLOAT32))
            if not variant.rowwise:
                square = grad * grad
                second = grad.like(_widened(span, seconds, FLOAT32)) if rule.has_second else None
            weight, *moments = rules.updated(ON_VECTORS, variant, c, weight, grad, square, first, second)
            if variant.stochastic:
                positions = start.like(counter.get())
                counter.set((positions + LANES).value)
                keys = everywhere(builder.trunc(key, INT32))
                weight = rules.round_stochastically(ON_VECTORS, weight, kind, positions, keys)
            span.store(weights, narrow(builder, weight.value, kind))
            if rule.has_first:
                span.store(firsts, narrow(builder, moments[0].value, FLOAT32))
            if variant.rowwise:  # every span works out the same one, which LLVM moves out of the loop
                store(builder, seconds, builder.extract_element(moments[1].value, WORD(0)))
            elif rule.has_second:
                span.store(seconds, narrow(builder, moments[1].value, FLOAT32))

    return update_row


def update_unit(*options: Any) -> list[Any]:
    variant = Variant(*options)
    width, grad_width = KIND_WIDTHS[variant.kind], KIND_WIDTHS[variant.grad_kind]
    _, has_first, has_second = RULES[variant.rule]
    update_row, rowwise = _update_row(variant), variant.rowwise

    @primitive
    def add_entry(builder: ir.IRBuilder, totals: ir.Value, entry: ir.Value, cols: ir.Value) -> None:
        for span in spans(builder, cols, LANES):
            total = builder.fadd(_total(builder, totals, span), _widened(span, entry, variant.grad_kind))
            store(builder, offset(builder, totals, 4, span.start), total)

    @compiled
    def kernel(address: int, begin: int, end: int) -> int:
        p, totals = as_parameter(address), new_totals()
        groups, cols, weight, first, second = p.groups, p.cols, p.weight, p.first, p.second
        entries, starts = groups.entries, groups.starts
        shift, split = groups.position_bits, groups.lists[0].count
        entry_bytes, second_cols, mask = grad_width * cols, 1 if rowwise else cols, (1 << shift) - 1
        ahead = imin(ceil_div(COLS_AHEAD, cols), MAX_ROWS_AHEAD)
        clear_totals(totals, cols)
        for segment in range(begin, end):
            row, length, dense = segment, cols, 0
            if p.is_dense:
                length, dense = imin(cols, p.elements - row * cols), p.values + row * entry_bytes
            else:
                row = entries[starts[segment]] >> shift
                later = entries[starts[imin(segment + ahead, end - 1)]] >> shift
                prefetch_row(weight + width * cols * later, width * cols)
                if has_first:
                    prefetch_row(first + 4 * cols * later, 4 * cols)
                if has_second:
                    prefetch_row(second + 4 * second_cols * later, 4 * second_cols)
                for i in range(starts[segment], starts[segment + 1]):
                    later = (entries[imin(i + 2 * ahead, starts[end] - 1)] & mask) - split
                    if later >= 0:
                        prefetch_row(p.values + later * entry_bytes, entry_bytes)
                    if entries[i] & mask >= split:
                        add_entry(totals, p.values + ((entries[i] & mask) - split) * entry_bytes, cols)
            at = row * cols
            seconds, numbers = second + 4 * second_cols * row, address_of(p.coefficients)
            update_row(
                totals, length, dense, weight + width * at, first + 4 * at, seconds, numbers, at, p.key
            )
        return 0

    return [kernel]
