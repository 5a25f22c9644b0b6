"""Compiled: sums the rows of each segment in float64, for ``index_add`` and for sparse tensors.

The operands are the target and the rows of the two lists, all contiguous along the iterator's axis 0. A
segment's row in the target is at ``row`` times its number plus ``jump`` times its key.
"""

from ctypes import POINTER, Structure, c_double
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import call, ceil_div, imax, imin, prefetch, select, symbol, udiv
from halfcat.kernels.math.gather_scatter import AHEAD, copy_row
from halfcat.kernels.math.grouping import Groups, as_groups
from halfcat.kernels.math.iterator import (
    KEPT,
    LoopBlock,
    TensorIterator,
    as_block,
    count_cells,
    locate,
    new_block,
    run_parallel,
)
from halfcat.kernels.math.scatter_add import add_term, clear_row, terms
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import DOUBLE, Span, number, rounded, spans, to_doubles
from halfcat.kernels.simd.vectors import LANES, Variable, doubles, integers, load, offset, splat

ONE = 0x3FF0000000000000  # as float64 bits
#: Columns in a block, so that the rows of a long segment stay in cache while they are swept.
BLOCK_COLS = 4096
#: Segments of one column that are summed before they are rounded together.
COLUMN_TOTALS = 512
#: How much of a row is asked for ahead of time. The CPU's own prefetcher follows a longer one.
PREFETCHED_BYTES = 512
#: What an element and an entry cost, in additions, and the work in a task.
ELEMENT_COST, ENTRY_COST, TASK_WORK = 3, 96, 128 * 1024


class Sweep(Structure):
    _fields_ = (("iterator", POINTER(TensorIterator)), ("groups", POINTER(Groups)), *words("parts", "batch"))


new_sweep, as_sweep, the_task = on_stack(Sweep), pointer_to(Sweep), symbol("halfcat_segment_task")
new_totals = on_stack(c_double, COLUMN_TOTALS)


@compiled
def row_of(block: LoopBlock, split: int, position: int) -> int:
    """The address of the row of an entry, where the first list has the positions below ``split``."""
    operand = block.operands[1 + (position < split)]
    return operand.at + (position - select(position < split, 0, split)) * operand.jump


def segment_unit(operation: str, single_column: int, kind: int) -> list[Any]:
    """The operation "sum" counts the second list ``alpha`` times.

    So does "accumulate", which adds the target too. "product" multiplies the two lists' sums.
    """
    lanes = 1 if single_column else LANES
    # Two terms need no more than float32, and one needs no arithmetic.
    pair = 0 if single_column or operation == "product" else 1 if operation == "accumulate" else 2
    copies_singles, adds_target = pair and operation == "sum", operation == "accumulate"

    @primitive
    def sum_rows(
        builder: ir.IRBuilder, target: Any, cols: Any, entries: Any, count: Any, *lists: Any
    ) -> None:
        mask, split, alpha, first, first_step, second, second_step = lists
        nothing = splat(doubles(lanes), -0.0)
        for span in [Span(builder, WORD(0), None, 1)] if single_column else spans(builder, cols):
            total, other = Variable(builder, nothing), Variable(builder, nothing)
            with cgutils.for_range(builder, count) as loop:
                position = builder.and_(load(builder, offset(builder, entries, 8, loop.index), WORD), mask)
                early = builder.icmp_signed("<", position, split)
                base = builder.select(early, first, second)
                step = builder.select(early, first_step, second_step)
                term = to_doubles(builder, span.load(builder.add(base, builder.mul(position, step))), kind)
                if operation == "product":
                    other.set(builder.fadd(other.get(), builder.select(early, nothing, term)))
                    term = builder.select(early, term, nothing)
                else:
                    term = builder.fmul(term, number(builder, builder.select(early, WORD(ONE), alpha), lanes))
                total.set(builder.fadd(total.get(), term))
            result = builder.fmul(total.get(), other.get()) if operation == "product" else total.get()
            if adds_target:
                result = builder.fadd(to_doubles(builder, span.load(target), kind), result)
            span.store(target, rounded(builder, result, kind))

    @primitive
    def add_rows(builder: ir.IRBuilder, target: ir.Value, a: ir.Value, b: ir.Value, cols: ir.Value) -> None:
        for span in spans(builder, cols) if pair else ():
            terms = (widen(builder, span.load(row), kind) for row in (a, b))
            span.store(target, rounded(builder, builder.fadd(*terms), kind))

    @compiled
    def kernel(address: int, groups_address: int, begin: int, end: int) -> int:
        block, groups = as_block(address), as_groups(groups_address)
        target, cols, alpha = block.operands[0], block.cols, block.alpha
        entries, starts = groups.entries, groups.starts
        shift, split = groups.position_bits, groups.lists[0].count
        first, first_step, second_step = block.operands[2].at, block.operands[2].jump, block.operands[1].jump
        second, mask, last = block.operands[1].at - split * second_step, (1 << shift) - 1, starts[end] - 1
        for segment in range(begin, end):
            start, count = starts[segment], starts[segment + 1] - starts[segment]
            to = target.at + segment * target.row + (entries[start] >> shift) * target.jump
            for i in range(start, start + (0 if single_column else imin(count, AHEAD))):
                row = row_of(block, split, entries[imin(i + AHEAD, last)] & mask)
                for line in range(0, imin(2 * cols, PREFETCHED_BYTES), 64):
                    prefetch(row + line)
            if count <= pair and alpha == ONE:
                a = row_of(block, split, entries[start] & mask)
                b = row_of(block, split, entries[start + count - 1] & mask)
                if copies_singles and count == 1:
                    copy_row(to, a, cols)
                else:
                    add_rows(to, to if adds_target else a, b, cols)
            else:
                at = address_of(entries) + 8 * start
                sum_rows(to, cols, at, count, mask, split, alpha, first, first_step, second, second_step)
        return 0

    return [kernel]


def column_unit(kind: int) -> list[Any]:
    """The "sum" of rows of one element, without a branch on the length of a segment."""

    @primitive
    def add(builder: ir.IRBuilder, total: ir.Value, source: ir.Value, scale: ir.Value) -> None:
        add_term(builder, total, terms(kind, builder, load(builder, source, integers(2, 1)), scale))

    @primitive
    def round_row(builder: ir.IRBuilder, target: ir.Value, totals: ir.Value, count: ir.Value) -> None:
        for span in spans(builder, count):
            span.store(target, rounded(builder, span.load(totals, DOUBLE), kind))

    @compiled
    def kernel(address: int, groups_address: int, begin: int, end: int) -> int:
        block, groups, totals = as_block(address), as_groups(groups_address), address_of(new_totals())
        entries, shift, split = groups.entries, groups.position_bits, groups.lists[0].count
        for first in range(begin, end, COLUMN_TOTALS):
            count, total, key = imin(COLUMN_TOTALS, end - first), totals - 8, -1
            clear_row(totals, count)
            for i in range(groups.starts[first], groups.starts[first + count]):
                entry = entries[i]
                total, key = total + 8 * (entry >> shift != key), entry >> shift
                position = entry & (1 << shift) - 1
                add(total, row_of(block, split, position), select(position < split, ONE, block.alpha))
            round_row(block.operands[0].at + 2 * first, totals, count)
        return 0

    return [kernel]


@compiled
def segment_task(address: int, task: int) -> int:
    sweep, block = as_sweep(address), new_block()
    iterator, begin = sweep.iterator, task % sweep.parts * sweep.batch
    locate(iterator, iterator.origin, block, udiv(task, sweep.parts), KEPT)
    block.operands[0].row = iterator.origin.operands[0].row
    return call(iterator.kernel, block, sweep.groups, begin, imin(begin + sweep.batch, sweep.groups.count))


@compiled
def sum_segments(iterator: TensorIterator, groups: Groups, kernel: int) -> int:
    """Run a kernel on every segment, for each block of the kept axes. Axis 1 is reduced, and is not used."""
    sweep, across = new_sweep(), iterator.axes[0]
    if groups.count == 0:
        return 0
    iterator.kernel, across.tile = kernel, imin(across.size, BLOCK_COLS)
    cells = count_cells(iterator, KEPT)
    work = groups.starts[groups.count] * (across.tile * ELEMENT_COST + ENTRY_COST)
    sweep.iterator, sweep.groups = address_of(iterator), address_of(groups)
    sweep.batch = ceil_div(groups.count, imax(udiv(work, TASK_WORK), 1))
    sweep.parts = ceil_div(groups.count, sweep.batch)
    return run_parallel(the_task(), address_of(sweep), cells * sweep.parts, cells * work)


def segment_task_unit() -> list[Any]:
    return [segment_task]
