"""Compiled: the builtin that finds the indices of the ``k`` best elements. Its arguments are ``(x, dim, k)``.

Values become integer *ranks*, higher for better, a vector at a time. Only those above the worst of the best
so far reach a min-heap, or for a large ``k`` a list that is sorted whenever it is full. A key is a rank above
an inverted index, so that of equal values the first wins.
"""

from ctypes import c_int16, c_int32, c_int64
from typing import Any

from llvmlite import ir

from halfcat.core.build import kind_of, new_axes
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import NO_MEMORY, OK, SHAPE_MISMATCH, UNSUPPORTED, UNSUPPORTED_DTYPE, UNSUPPORTED_OUT
from halfcat.core.table import FLOAT16, FLOAT32, KIND_WIDTHS, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, primitive, words_at
from halfcat.jit.system import ceil_div, emit_prefetch, imax, imin, memset, udiv, unbox
from halfcat.kernels.math.call import (
    Call,
    as_builtin,
    bind,
    is_too_large,
    make_target,
    need,
    open_iterator,
    read_axis,
    read_halves,
    row_major,
)
from halfcat.kernels.math.iterator import (
    KEPT,
    REDUCED,
    SHORT,
    TARGET,
    TASK_ELEMENTS,
    LoopBlock,
    allocate_scratch,
    as_block,
    bring,
    copy_elements,
    free_scratch,
    new_iterator,
    run,
    simplify,
)
from halfcat.kernels.math.state import MAX_CANDIDATES, NAN_LAST, OF_FLOAT32, OF_HALVES, SMALLEST
from halfcat.kernels.simd.halves import FLOAT32_INFINITY
from halfcat.kernels.simd.lanes import INFINITY, spans
from halfcat.kernels.simd.vectors import (
    LANES,
    READ_AHEAD,
    Variable,
    integers,
    intrinsic,
    lanewise,
    load,
    repeated,
    splat,
    store,
)

#: Elements that are ranked at once. Most chunks of a long row are then passed over by their highest rank.
CHUNK = 512
#: Keys in the heaps of a block whose columns are searched side by side, which should stay in L2.
HEAP_KEYS = 32 * 1024
#: Strips that such columns are cut into, and what each of the ``k`` costs, in additions.
STRIPS, RESULT_COST = 4, 512
#: Counting takes the square of an axis's length, and beats the heap if that is under this many times ``k``.
COUNTING_LIMIT = 1500
#: From this ``k`` a radix sort beats a heap, and its list has room for this many times ``k``.
SORTING_FROM, LIST_ROOM = 64, 3
#: Heaps side by side beat sorting a column at a time if the axis is this many times longer than ``k``.
SIDE_BY_SIDE_FROM = 64
#: The methods: a heap for one column at a time, heaps for contiguous columns at once, counting and sorting.
ONE_HEAP, SIDE_BY_SIDE, COUNTING, SORTING = range(4)
INDEX_MASK = MAX_CANDIDATES - 1

new_order, new_starts = on_stack(c_int16, CHUNK), on_stack(c_int64, 256)
count_bits = primitive(lambda builder, bits: builder.ctpop(bits))
lowest_bit = primitive(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1)))


@compiled
def replace_worst(heap: Any, size: int, key: int) -> None:
    parent, child = 0, 1
    while child < size:
        child += heap[imin(child + 1, size - 1)] < heap[child]
        if heap[child] >= key:
            break
        heap[parent] = heap[child]
        parent, child = child, 2 * child + 1
    heap[parent] = key


@compiled
def offer(heap: Any, k: int, rank: int, index: int) -> int:
    """Returns the rank that later elements have to beat."""
    if rank > heap[0] >> 32:
        replace_worst(heap, k, rank << 32 | INDEX_MASK - index)
    return heap[0] >> 32


@compiled
def write_indices(heap: Any, k: int, target: int, step: int) -> None:
    for i in range(k - 1, -1, -1):
        words_at(target + i * step)[0] = INDEX_MASK - (heap[0] & INDEX_MASK)
        replace_worst(heap, i, heap[i])


@compiled
def sort_keys(keys: Any, spare: Any, count: int, width: int) -> None:
    """By ranks of an even ``width``, the best first. Equal ones stay in their order."""
    starts = new_starts()
    for byte in range(width):
        shift, flip = 32 + 8 * byte, 0x7F if byte == width - 1 else 0xFF
        memset(starts, 0, 8 * 256)
        for i in range(count):
            starts[keys[i] >> shift & 0xFF ^ flip] += 1
        total = 0
        for digit in range(256):
            starts[digit], total = total, total + starts[digit]
        for i in range(count):
            digit = keys[i] >> shift & 0xFF ^ flip
            spare[starts[digit]] = keys[i]
            starts[digit] += 1
        keys, spare = spare, keys


def search_unit(kind: int) -> list[Any]:
    """A kernel for blocks whose rows are all of ``dim``.

    A block's ``extent`` is ``k``, its ``scalar`` the flags, and its ``wrap`` the method.
    """
    width = KIND_WIDTHS[kind]
    vector, lowest, infinity = (
        integers(width, LANES),
        -1 << 8 * width - 1,
        INFINITY.get(kind, FLOAT32_INFINITY),
    )
    new_ranks = on_stack(c_int16 if width == 2 else c_int32, CHUNK)

    def lanes_of(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
        return repeated(builder, builder.trunc(word, vector.element))

    def bits_above(builder: ir.IRBuilder, ranks: ir.Value, floors: ir.Value) -> ir.Value:
        above = builder.icmp_signed(">", load(builder, ranks, vector), floors)
        return builder.zext(builder.bitcast(above, ir.IntType(LANES)), WORD)

    above = primitive(lambda builder, ranks, floor: bits_above(builder, ranks, lanes_of(builder, floor)))
    above_each = primitive(lambda builder, ranks, at: bits_above(builder, ranks, load(builder, at, vector)))

    @primitive
    def write_ranks(builder: ir.IRBuilder, ranks: Any, row: Any, count: Any, *rest: Any) -> ir.Value:
        """Whole vectors, padded with ``lowest``, which no value has. Returns the highest rank."""
        ahead, flip, nan_rank = rest[0], lanes_of(builder, rest[1]), lanes_of(builder, rest[2])
        highest = Variable(builder, splat(vector, lowest))
        for span in spans(builder, count):
            emit_prefetch(builder, builder.add(span.address(row, vector.element), ahead))
            raw = builder.xor(span.load(row, vector.element), flip)
            size = builder.and_(raw, splat(vector, ~lowest))
            rank = builder.select(builder.icmp_signed("<", raw, splat(vector, 0)), builder.neg(size), size)
            rank = builder.select(builder.icmp_signed(">", size, splat(vector, infinity)), nan_rank, rank)
            if span.mask is not None:
                rank = builder.select(span.mask, rank, splat(vector, lowest))
            store(builder, span.address(ranks, vector.element), rank)
            highest.set(lanewise(builder, "smax", highest.get(), rank))
        best = intrinsic(builder, "vector.reduce.smax.{}", vector, vector.element, highest.get())
        return builder.sext(best, WORD)

    @compiled
    def ranked(flags: int, ranks: Any, row: int, count: int, ahead: int) -> int:
        flip, nan_rank = lowest if flags & SMALLEST else 0, lowest + 1 if flags & NAN_LAST else ~lowest
        return write_ranks(ranks, row, count, ahead, flip, nan_rank)

    @compiled
    def rank_column(block: LoopBlock, ranks: Any, at: int, count: int) -> int:
        step = block.operands[1].row
        if step != width:
            copy_elements(address_of(ranks), at, count, width, step, width)
        return ranked(block.scalar, ranks, at if step == width else address_of(ranks), count, READ_AHEAD)

    @compiled
    def count_column(block: LoopBlock, at: int, target: int) -> None:
        """For at most CHUNK rows. An element's place is the number that beat it, found with no branch."""
        ranks, order, rows = new_ranks(), new_order(), block.rows
        rank_column(block, ranks, at, rows)
        for i in range(rows):
            own, rank = i & -LANES, ranks[i]
            earlier = above(address_of(ranks) + own * width, rank - 1) & (1 << i - own) - 1
            place = count_bits(earlier | above(address_of(ranks) + own * width, rank))
            start = 0
            while start < own:
                place, start = (
                    place + count_bits(above(address_of(ranks) + start * width, rank - 1)),
                    start + LANES,
                )
            while start + LANES < rows:
                start += LANES
                place += count_bits(above(address_of(ranks) + start * width, rank))
            order[place] = i
        for place in range(block.extent):
            words_at(target + place * block.operands[TARGET].jump)[0] = order[place]

    @compiled
    def search_column(block: LoopBlock, at: int, heap: Any) -> None:
        ranks, k, floor = new_ranks(), block.extent, lowest
        for first in range(0, block.rows, CHUNK):
            count = imin(CHUNK, block.rows - first)
            best = rank_column(block, ranks, at + first * block.operands[1].row, count)
            floor, start = imax(floor, best - 1) if k == 1 else floor, 0
            while start < count and floor < best:
                hits = above(address_of(ranks) + start * width, floor)
                while hits:
                    i = start + lowest_bit(hits)
                    floor, hits = offer(heap, k, ranks[i], first + i), hits & hits - 1
                start += LANES

    @compiled
    def sort_column(block: LoopBlock, at: int, target: int, keys: Any, room: int) -> None:
        """``keys`` has two lists of ``room``, which is all rows or at least a vector more than ``k``."""
        ranks, k, floor, found = new_ranks(), block.extent, lowest, 0
        spare = words_at(address_of(keys) + 8 * room)
        for first in range(0, block.rows, CHUNK):
            count, start = imin(CHUNK, block.rows - first), 0
            best = rank_column(block, ranks, at + first * block.operands[1].row, count)
            while start < count and floor < best:
                hits = above(address_of(ranks) + start * width, floor)
                if found + count_bits(hits) > room:
                    sort_keys(keys, spare, found, width)
                    floor, found = keys[k - 1] >> 32, k
                while hits:
                    i = start + lowest_bit(hits)
                    keys[found] = ranks[i] << 32 | INDEX_MASK - (first + i)
                    found, hits = found + 1, hits & hits - 1
                start += LANES
        sort_keys(keys, spare, found, width)
        for i in range(k):
            words_at(target + i * block.operands[TARGET].jump)[0] = INDEX_MASK - (keys[i] & INDEX_MASK)

    @compiled
    def search_columns(block: LoopBlock, heaps: int) -> None:
        """Side by side, for at most CHUNK contiguous columns."""
        ranks, floors, x, k, cols = new_ranks(), new_ranks(), block.operands[1], block.extent, block.cols
        flags, at, step, ahead = block.scalar, x.at, x.row, x.row * ceil_div(READ_AHEAD, cols * width)
        for col in range(cols + LANES - 1 & -LANES):
            floors[col] = lowest
        for i in range(block.rows):
            ranked(flags, ranks, at + i * step, cols, ahead)
            start = 0
            while start < cols:
                hits = above_each(address_of(ranks) + start * width, address_of(floors) + start * width)
                while hits:
                    col = start + lowest_bit(hits)
                    floors[col] = offer(words_at(heaps + 8 * k * col), k, ranks[col], i)
                    hits &= hits - 1
                start += LANES

    @compiled
    def kernel(address: int) -> int:
        block = as_block(address)
        target, x, k = block.operands[TARGET], block.operands[1], block.extent
        if block.wrap == COUNTING:
            for col in range(block.cols):
                count_column(block, x.at + col * x.col, target.at + col * target.col)
            return OK
        if block.wrap == SORTING:
            room = imin(LIST_ROOM * k, block.rows)
            keys = allocate_scratch(16 * room)
            for col in range(block.cols if keys else 0):
                sort_column(block, x.at + col * x.col, target.at + col * target.col, words_at(keys), room)
            free_scratch(keys, 16 * room)
            return OK if keys else NO_MEMORY
        together = block.cols if block.wrap == SIDE_BY_SIDE else 1
        heaps = allocate_scratch(8 * k * together)
        for first in range(0, block.cols if heaps else 0, together):
            for i in range(k * together):
                words_at(heaps)[i] = lowest << 32 | INDEX_MASK
            if block.wrap == SIDE_BY_SIDE:
                search_columns(block, heaps)
            else:
                search_column(block, x.at + first * x.col, words_at(heaps))
            for i in range(together):
                write_indices(
                    words_at(heaps + 8 * k * i), k, target.at + (first + i) * target.col, target.jump
                )
        free_scratch(heaps, 8 * k * together)
        return OK if heaps else NO_MEMORY

    return [kernel]


@compiled
def read_floats(job: Call, x: View, value: int) -> int:
    """Describe an input of halves or of float32, and choose its kernel."""
    x.dtype_code = 0
    status, variant = read_halves(job, x, value), OF_HALVES
    if status == UNSUPPORTED_DTYPE and kind_of(x.dtype_code) == FLOAT32:
        status, variant, job.kind = OK, OF_FLOAT32, FLOAT16
    return status if status else need(job, variant)


@compiled
def topk(job: Call, args: Any, count: int) -> int:
    """The caller has checked that ``k`` is from 0 to the size of ``dim``."""
    x, iterator, sizes, k = job.views[1], new_iterator(), new_axes(), unbox(args[2])
    status = UNSUPPORTED_OUT if job.out else read_floats(job, x, args[0])
    if status != OK:
        return status
    axis = read_axis(args[1], x.rank)
    if axis == NO_AXIS:
        return SHAPE_MISMATCH
    if k == 0 or x.sizes[axis] > MAX_CANDIDATES or is_too_large(x):
        return UNSUPPORTED
    for d in range(x.rank):
        sizes[d] = k if d == axis else x.sizes[d]
    status = make_target(job, job.backend.int64, x.rank, sizes, row_major(new_axes(), x.rank))
    if status != OK:
        return status

    open_iterator(iterator, x.rank, x.sizes)
    bind(iterator, TARGET, job.views[TARGET])
    bind(iterator, 1, x)
    searched, origin = iterator.axes[x.rank - 1 - axis], iterator.origin
    origin.operands[TARGET].jump, searched.steps[TARGET] = searched.steps[TARGET], 0
    simplify(iterator, 1)
    bring(iterator, 0, KEPT, SHORT)
    bring(iterator, 1, REDUCED, 1)
    kept, searched, width = iterator.axes[0], iterator.axes[1], iterator.widths[1]
    method = SIDE_BY_SIDE if kept.steps[1] == width and searched.steps[1] != width else ONE_HEAP
    if k >= SORTING_FROM and (method == ONE_HEAP or searched.size < SIDE_BY_SIDE_FROM * k):
        method = SORTING
    if (
        k > 1
        and searched.size <= CHUNK
        and searched.size * searched.size < COUNTING_LIMIT * imin(k, SORTING_FROM)
    ):
        method = COUNTING
    cost = 1 + udiv(RESULT_COST * k, searched.size)
    cols = ceil_div(TASK_ELEMENTS, cost * searched.size)
    if method == SIDE_BY_SIDE:  # in strips of whole vectors, of which there are several for the threads
        cols = imin(ceil_div(kept.size, STRIPS * LANES) * LANES, imin(CHUNK, ceil_div(HEAP_KEYS, k)))
    kept.tile, searched.tile = imin(kept.size, cols), searched.size
    iterator.batch = imax(udiv(TASK_ELEMENTS, cost * kept.tile * searched.size), 1)
    origin.extent, origin.scalar, origin.wrap = k, job.flags, method
    return run(iterator, job.kernel.main, cost)


def topk_unit() -> list[Any]:
    return [as_builtin(topk)]
