"""Compiled: the kernel of ``scatter_add``, which keeps a float64 total for each place.

Where a block's places are few and well used, all have a total at once. Otherwise they take turns, by buckets.
"""

from ctypes import c_int64, c_uint16
from functools import partial
from typing import Any

from llvmlite import ir

from halfcat.core.status import NO_MEMORY, OK
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import atomic_or, extern, imax, imin, udiv
from halfcat.kernels.math.buckets import (
    BUCKET_BYTES,
    HALF_OFFSET,
    PAGE,
    Buckets,
    as_buckets,
    as_halves,
    deal,
    new_buckets,
    reserve,
)
from halfcat.kernels.math.gather_scatter import SOURCE, SUMS, unrolled, visitor
from halfcat.kernels.math.iterator import (
    TARGET,
    LoopBlock,
    allocate_scratch,
    as_block,
    copy_strided,
    free_scratch,
)
from halfcat.kernels.math.state import Kernel
from halfcat.kernels.simd.lanes import DOUBLE, number, rounded, spans, to_doubles
from halfcat.kernels.simd.vectors import LANES, integers, load, splat, store

#: Up to this many places for each entry, sweeping all of the sums beats visiting those that are used.
SWEEP = 8
#: The same where the entries are in buckets already, or several threads could deal them.
SHORTER_SWEEP = 5
#: Fewer places than this make too few buckets to share among threads.
SHARED_PLACES = 128 * 1024
#: The most sums that are kept at once. Trades cache misses against dealing the entries into buckets.
CACHED_SUMS = 768 * 1024
#: Entries that are worth one more thread.
THREAD_ENTRIES = 2048
#: The most tasks that deal entries, and that add up buckets. Each has working space of its own.
MOST_PARTS, MOST_TASKS = 8, 32
#: What a walk over a bucket's entries does to their totals.
CLEAR, ADD, SETTLE = range(3)
#: The bits of -0.0, which every sum starts from, since adding it changes no value.
UNTOUCHED = -(1 << 63)

new_halves, new_totals = on_stack(c_uint16, PAGE), on_stack(c_int64, PAGE)
as_kernel, run_tasks_nogil = pointer_to(Kernel), extern("halfcat_run_tasks_nogil")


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
    """A kernel for blocks that hold all of the reduced axis. It sums in float64, and then rounds once.

    The unit's other two functions are the tasks that the kernel gives to threads.
    """

    def add(
        builder: ir.IRBuilder, target: ir.Value, source: ir.Value, total: ir.Value, alpha: ir.Value
    ) -> None:
        add_term(builder, total, terms(kind, builder, load(builder, source, integers(2, 1)), alpha))

    @primitive
    def settle_row(builder: ir.IRBuilder, target: ir.Value, totals: ir.Value, count: ir.Value) -> None:
        for span in spans(builder, count):
            span.store(target, settled(kind, builder, span.load(target), span.load(totals, DOUBLE)))

    add_one = primitive(add)
    add_each = visitor(add, unrolled(add_term, partial(terms, kind)), SOURCE, SUMS)

    @compiled
    def settle_run(target: int, step: int, totals: int, length: int) -> int:
        if step == 2:
            return settle_row(target, totals, length)
        halves = address_of(new_halves())
        for first in range(0, length, PAGE):
            count = imin(PAGE, length - first)
            copy_strided(halves, target + first * step, count, 2, step)
            settle_row(halves, totals + 8 * first, count)
            copy_strided(target + first * step, halves, count, step, 2)
        return 0

    @compiled
    def settle_page(entries: Any, count: int, target: int, sums: Any) -> None:
        """A place takes its total at its first entry. That is written last, over what later ones read."""
        halves, totals = new_halves(), new_totals()
        for i in range(count):
            offset = entries[i].offset
            halves[i], totals[i] = as_halves(target + offset)[0], sums[offset >> 1]
            sums[offset >> 1] = UNTOUCHED
        settle_row(halves, totals, count)
        for i in range(count - 1, -1, -1):
            as_halves(target + entries[i].offset)[0] = halves[i]

    @compiled
    def walk(buckets: Buckets, bucket: int, sums: Any, step: int) -> None:
        """Take one of the steps for each entry of a bucket, in order."""
        alpha = buckets.block.alpha
        for part in range(buckets.parts):
            chain = part * buckets.chains + bucket
            page, end = buckets.firsts[chain], buckets.ends[chain]
            while page < end:
                entries, count = buckets.entries[page], imin(PAGE, end - page)
                if step == CLEAR:
                    for i in range(count):
                        sums[entries[i].offset >> 1] = UNTOUCHED
                elif step == ADD:
                    for i in range(count):
                        total = address_of(sums) + 8 * (entries[i].offset >> 1)
                        add_one(0, address_of(entries[i]) + HALF_OFFSET, total, alpha)
                else:
                    settle_page(entries, count, buckets.start + bucket * BUCKET_BYTES, sums)
                page = buckets.links[udiv(page, PAGE)]

    @compiled
    def add_buckets(address: int, task: int) -> int:
        buckets = as_buckets(address)
        if buckets.status[0] != OK:
            return 0
        block, places = buckets.block, imin(buckets.span, BUCKET_BYTES) + 1 >> 1
        entries, sums = block.rows * block.cols, words_at(allocate_scratch(8 * places))
        if address_of(sums) == 0:
            return atomic_or(buckets.status, NO_MEMORY)
        lines = block.cols if block.operands[TARGET].col else block.rows
        # A sweep writes every place of a bucket, so none may be another block's.
        sweeps = buckets.span == 2 * block.extent * lines and buckets.span <= SHORTER_SWEEP * 2 * entries
        is_clear = not sweeps and places * buckets.tasks <= SWEEP * entries  # and settling leaves them so
        clear_row(sums, places * is_clear)
        for bucket in range(task, buckets.count, buckets.tasks):
            length = imin(buckets.span - bucket * BUCKET_BYTES, BUCKET_BYTES) >> 1 if sweeps else 0
            clear_row(sums, length)
            for step in range(ADD if sweeps or is_clear else CLEAR, SETTLE + 1 - sweeps):
                walk(buckets, bucket, sums, step)
            settle_run(buckets.start + bucket * BUCKET_BYTES, 2, address_of(sums), length)
        return free_scratch(address_of(sums), 8 * places)

    @compiled
    def add_by_buckets(block: LoopBlock, threads: int) -> int:
        buckets, helpers = new_buckets(), as_kernel(block.helpers)
        if not reserve(buckets, block, imin(threads, MOST_PARTS)):
            return NO_MEMORY
        buckets.tasks = imin(buckets.count, imin(threads, MOST_TASKS))
        if threads == 1:
            deal(address_of(buckets), 0)
            add_buckets(address_of(buckets), 0)
        else:
            run_tasks_nogil(helpers.second, buckets, buckets.parts, threads)
            run_tasks_nogil(helpers.third, buckets, buckets.tasks, threads)
        free_scratch(address_of(buckets.ends), buckets.nbytes)
        return buckets.status[0]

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
        is_shared = block.helpers != 0 and runs * length >= SHARED_PLACES
        threads = imax(udiv(block.rows * block.cols, THREAD_ENTRIES), 1) if is_shared else 1
        if extent > (SWEEP if threads == 1 else SHORTER_SWEEP) * entries or runs * length > CACHED_SUMS:
            return add_by_buckets(block, threads)
        sums.at = allocate_scratch(8 * runs * length)
        if sums.at == 0:
            return NO_MEMORY
        clear_row(sums.at, runs * length)
        status = add_each(block)
        if gap == step * length:
            runs, length = 1, runs * length
        for run in range(0 if status else runs):
            settle_run(target.at + run * gap, step, sums.at + 8 * run * length, length)
        free_scratch(sums.at, 8 * runs * length)
        return status

    return [kernel, deal, add_buckets]
