"""Compiled: the kernel of ``scatter_add`` for rows that have many more places than entries.

The first entry at a place *owns* it, and takes over the terms of the later ones. So totals are kept for
the entries, where they are rounded a vector at a time, and a place needs only the number of its owner.
"""

from ctypes import c_int64, c_uint16, c_uint32
from typing import Any

from llvmlite import ir

from halfcat.core.status import NO_MEMORY, OK, SHAPE_MISMATCH
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import imax, imin, prefetch
from halfcat.kernels.math.gather_scatter import INDEX, SOURCE, STRETCH, index_at, is_below
from halfcat.kernels.math.iterator import TARGET, LoopBlock, allocate_scratch, as_block, free_scratch
from halfcat.kernels.math.scatter_add import BATCH, UNTOUCHED, add_term, new_halves, row_settler, terms
from halfcat.kernels.simd.lanes import DOUBLE, spans
from halfcat.kernels.simd.vectors import load, store

#: Up to this many places for each entry, a table of owners beats sorting the entries.
MOST_PLACES = 32
#: More places than this are asked for ahead of time.
CACHED_PLACES = 256 * 1024

halves_at, as_owners = pointer_to(c_uint16), pointer_to(c_uint32)
new_places = on_stack(c_int64, BATCH)


@primitive
def hand_over(builder: ir.IRBuilder, owner: ir.Value, own: ir.Value) -> None:
    """Move a term to its owner's total, which may be itself."""
    term = load(builder, own, DOUBLE)
    store(builder, own, WORD(UNTOUCHED))
    add_term(builder, owner, term)


@compiled
def merge_repeats(block: LoopBlock, index: int, totals: int, owners: Any) -> int:
    count, step, wrap, extent, rising = block.cols, block.operands[INDEX].col, block.wrap, block.extent, 1
    while rising < count and index_at(index + (rising - 1) * step, wrap) < index_at(
        index + rising * step, wrap
    ):
        rising += 1
    if rising == count:
        return OK
    for entry in range(count - 1, -1, -1):
        place = index_at(index + entry * step, wrap)
        if not is_below(place, extent):
            return SHAPE_MISMATCH
        if extent > CACHED_PLACES:
            prefetch(address_of(owners) + 4 * index_at(index + imax(entry - STRETCH, 0) * step, 0))
        owners[place] = entry
    for entry in range(count):
        place = index_at(index + entry * step, wrap)
        if not is_below(place, extent) or owners[place] >= count:
            return SHAPE_MISMATCH
        if extent > CACHED_PLACES:
            prefetch(address_of(owners) + 4 * index_at(index + imin(entry + STRETCH, count - 1) * step, 0))
        hand_over(totals + 8 * owners[place], totals + 8 * entry)
    return OK


def owned_add_unit(kind: int) -> list[Any]:
    """A kernel for blocks whose columns are the reduced axis, and are fewer than 2^32."""
    settle_row = row_settler(kind)

    @primitive
    def widen_row(builder: ir.IRBuilder, totals: Any, halves: Any, count: Any, alpha: Any) -> None:
        for span in spans(builder, count):
            span.store(totals, terms(kind, builder, span.load(halves), alpha))

    @compiled
    def add_row(block: LoopBlock, target: int, source: int, index: int, totals: int) -> int:
        count, halves, places = block.cols, new_halves(), new_places()
        source_step, index_step = block.operands[SOURCE].col, block.operands[INDEX].col
        wrap, extent, jump = block.wrap, block.extent, block.operands[TARGET].jump
        if source_step == 2:
            widen_row(totals, source, count, block.alpha)
        for first in range(0, 0 if source_step == 2 else count, BATCH):
            for i in range(imin(BATCH, count - first)):
                halves[i] = halves_at(source + (first + i) * source_step)[0]
            widen_row(totals + 8 * first, halves, imin(BATCH, count - first), block.alpha)
        if merge_repeats(block, index, totals, as_owners(totals + 8 * count)):
            return SHAPE_MISMATCH
        for first in range(0, count, BATCH):
            size = imin(BATCH, count - first)
            for i in range(size):
                place = index_at(index + (first + i) * index_step, wrap)
                if not is_below(place, extent):
                    return SHAPE_MISMATCH
                if extent > CACHED_PLACES:
                    prefetch(
                        target + jump * index_at(index + imin(first + i + STRETCH, count - 1) * index_step, 0)
                    )
                places[i] = target + place * jump
                halves[i] = halves_at(places[i])[0]
            settle_row(halves, totals + 8 * first, size)
            for i in range(size - 1, -1, -1):  # the owner comes first, and so is written last
                halves_at(places[i])[0] = halves[i]
        return OK

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
        nbytes = 8 * block.cols + 4 * block.extent
        totals = allocate_scratch(nbytes)
        status = OK if totals else NO_MEMORY
        for row in range(block.rows if totals else 0):
            to, start = target.at + row * target.row, source.at + row * source.row
            status |= add_row(block, to, start, index.at + row * index.row, totals)
        free_scratch(totals, nbytes)
        return status

    return [kernel]
