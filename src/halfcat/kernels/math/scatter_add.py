"""Compiled: the kernel of ``scatter_add``, which keeps a float64 total for each place of a block."""

from ctypes import c_uint16
from functools import partial
from typing import Any

from llvmlite import ir

from halfcat.core.status import NO_MEMORY
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, primitive
from halfcat.jit.system import imin
from halfcat.kernels.math.gather_scatter import SOURCE, SUMS, unrolled, visitor
from halfcat.kernels.math.iterator import TARGET, allocate_scratch, as_block, copy_strided, free_scratch
from halfcat.kernels.simd.lanes import DOUBLE, number, rounded, spans, to_doubles
from halfcat.kernels.simd.vectors import LANES, doubles, integers, load, splat, store

#: Up to this many places for each entry, sweeping all of the sums beats visiting those that are used.
SWEEP = 4
#: The bits of -0.0, which every sum starts from, since adding it changes no value.
UNTOUCHED = -(1 << 63)
#: Halves that are gathered from their places, and then rounded together.
BATCH = 256

new_halves = on_stack(c_uint16, BATCH)


def terms(kind: int, builder: ir.IRBuilder, raw: ir.Value, alpha: ir.Value) -> ir.Value:
    return builder.fmul(to_doubles(builder, raw, kind), number(builder, alpha, raw.type.count))


def add_term(builder: ir.IRBuilder, total: ir.Value, term: ir.Value) -> None:
    store(builder, total, builder.fadd(load(builder, total, term.type), term))


@primitive
def clear_row(builder: ir.IRBuilder, totals: ir.Value, count: ir.Value) -> None:
    for span in spans(builder, count):
        span.store(totals, splat(integers(8, LANES), UNTOUCHED))


def settled(kind: int, builder: ir.IRBuilder, raw: ir.Value, totals: ir.Value) -> ir.Value:
    """Halves plus their totals, rounded. One whose total is UNTOUCHED keeps its bits."""
    bits = builder.bitcast(totals, integers(8, raw.type.count))
    result = rounded(builder, builder.fadd(to_doubles(builder, raw, kind), totals), kind)
    return builder.select(builder.icmp_signed("==", bits, splat(bits.type, UNTOUCHED)), raw, result)


def scatter_add_unit(kind: int) -> list[Any]:
    """A kernel for blocks that hold all of the reduced axis. It sums in float64, and then rounds once."""

    def add(
        builder: ir.IRBuilder, target: ir.Value, source: ir.Value, total: ir.Value, alpha: ir.Value
    ) -> None:
        add_term(builder, total, terms(kind, builder, load(builder, source, integers(2, 1)), alpha))

    def clear(
        builder: ir.IRBuilder, target: ir.Value, source: ir.Value, total: ir.Value, alpha: ir.Value
    ) -> None:
        store(builder, total, WORD(UNTOUCHED))

    def settle(
        builder: ir.IRBuilder, target: ir.Value, source: ir.Value, total: ir.Value, alpha: ir.Value
    ) -> None:
        store(
            builder,
            target,
            settled(kind, builder, load(builder, target, integers(2, 1)), load(builder, total, doubles(1))),
        )
        clear(builder, target, source, total, alpha)  # so that a repeated index adds nothing more

    @primitive
    def settle_row(builder: ir.IRBuilder, target: ir.Value, totals: ir.Value, count: ir.Value) -> None:
        for span in spans(builder, count):
            span.store(target, settled(kind, builder, span.load(target), span.load(totals, DOUBLE)))

    clear_each, settle_each = visitor(clear), visitor(settle)
    add_each = visitor(add, unrolled(add_term, partial(terms, kind)), SOURCE, SUMS)

    @compiled
    def settle_run(target: int, step: int, totals: int, length: int) -> int:
        if step == 2:
            return settle_row(target, totals, length)
        halves = address_of(new_halves())
        for first in range(0, length, BATCH):
            count = imin(BATCH, length - first)
            copy_strided(halves, target + first * step, count, 2, step)
            settle_row(halves, totals + 8 * first, count)
            copy_strided(target + first * step, halves, count, step, 2)
        return 0

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        target, sums, extent = block.operands[TARGET], block.operands[SUMS], block.extent
        # The sums lie as the target's elements do: `runs` of `length`, which in the target are `gap` apart.
        if target.col == 0:
            entries, runs, length, gap, step = block.cols, block.rows, extent, target.row, target.jump
            sums.row, sums.col, sums.jump = 8 * extent, 0, 8
        else:
            entries, runs, length, gap, step = block.rows, extent, block.cols, target.jump, target.col
            sums.row, sums.col, sums.jump = 0, 8, 8 * block.cols
        sums.at = allocate_scratch(8 * runs * length)
        if sums.at == 0:
            return NO_MEMORY
        if extent <= SWEEP * entries:
            clear_row(sums.at, runs * length)
            status = add_each(block)
            if gap == step * length:
                runs, length = 1, runs * length
            for run in range(0 if status else runs):
                settle_run(target.at + run * gap, step, sums.at + 8 * run * length, length)
        else:
            status = clear_each(block) | add_each(block) | settle_each(block)
        free_scratch(sums.at, 8 * runs * length)
        return status

    return [kernel]
