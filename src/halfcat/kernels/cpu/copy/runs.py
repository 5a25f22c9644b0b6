"""Compiled: the kernel that copies any block, as runs of bytes."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, never_inline, on_stack, pointer_to, primitive
from halfcat.jit.system import call, ceil_div, floor_power_of_two, imax, imin, memcpy, prefetch, udiv
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.copy.permutes import is_permuted, permuted
from halfcat.kernels.cpu.copy.streams import CHUNK_BYTES, drain, move_line, new_scratch, stream_run
from halfcat.kernels.cpu.state import STREAMED_RUN, CopyBlock
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    READ_AHEAD,
    Variable,
    integers,
    load,
    store,
)

#: The longest run that `short_runs` moves.
SHORT_RUN = 2 * CACHE_LINE
#: From this length a run is worth the call and start-up of memcpy.
LONG_RUN = 2048
#: From this length a run of whole cache lines is streamed. Shorter ones scatter memory's write bursts.
STREAMED_LINES = 256
#: Runs that lie this far apart in the source are taken for separate streams, which later blocks continue.
FAR = 64 * 1024
#: A loop over fewer elements than this costs more than a pass over the block for each of them.
FEW = 6
#: Short runs in one turn of a loop, since a CPU moves more of them in a cycle than it takes branches.
UNROLL = 4

as_block, new_block = pointer_to(CopyBlock), on_stack(CopyBlock)


@primitive
def short_runs(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value, *loops: Any
) -> None:
    """Runs of 1 to 128 bytes: one move each for a power of two, otherwise two that overlap.

    ``loops`` are a count and the two steps, for the outer loop and then for the inner one.
    """

    rows, target_row, source_row, count, target_step, source_step = loops
    whole = builder.and_(count, WORD(-UNROLL))

    def move_all(vector: ir.VectorType, starts: list[ir.Value]) -> None:
        with cgutils.for_range(builder, rows) as outer:
            to = Variable(builder, builder.add(target, builder.mul(outer.index, target_row)))
            start = Variable(builder, builder.add(source, builder.mul(outer.index, source_row)))
            for first, end, unroll in ((WORD(0), whole, UNROLL), (whole, count, 1)):
                with cgutils.for_range_slice(builder, first, end, WORD(unroll)):
                    for _ in range(unroll):
                        for at in starts:
                            value = load(builder, builder.add(start.get(), at), vector)
                            store(builder, builder.add(to.get(), at), value)
                        to.set(builder.add(to.get(), target_step))
                        start.set(builder.add(start.get(), source_step))

    # A case for each power of two, and one for the lengths between it and the next.
    done = builder.append_basic_block()
    bits = builder.sub(WORD(64), builder.ctlz(builder.sub(nbytes, WORD(1)), ir.IntType(1)(0)))
    is_power = builder.zext(builder.icmp_unsigned("==", builder.shl(WORD(1), bits), nbytes), WORD)
    switch = builder.switch(builder.add(builder.add(bits, bits), is_power), done)
    for log in range(SHORT_RUN.bit_length()):
        for exact in (1, 0)[: 1 + (log > 1)]:
            case, size = builder.append_basic_block(), min(1 << log + exact - 1, CACHE_LINE)
            switch.add_case(WORD(2 * log + exact), case)
            builder.position_at_end(case)
            starts = [WORD(0)] if size == 1 << log else [WORD(0), builder.sub(nbytes, WORD(size))]
            move_all(integers(1, size), starts)
            builder.branch(done)
    builder.position_at_end(done)


@compiled
def prefetch_run(start: int, nbytes: int) -> None:
    line, end = start, start + nbytes
    while line + 3 * CACHE_LINE < end:
        prefetch(line)
        prefetch(line + CACHE_LINE)
        prefetch(line + 2 * CACHE_LINE)
        prefetch(line + 3 * CACHE_LINE)
        line += 4 * CACHE_LINE
    while line < end:
        prefetch(line)
        line += CACHE_LINE


@compiled
def is_streamed(target: int, nbytes: int) -> bool:
    return nbytes >= STREAMED_RUN or (nbytes >= STREAMED_LINES and (target | nbytes) % CACHE_LINE == 0)


@compiled
def padded_run(nbytes: int) -> int:
    """The next power of two. A run of that length takes one move in place of two."""
    return floor_power_of_two(2 * nbytes - 1)


@compiled
def copy_runs(block: CopyBlock) -> None:
    """Any block, as runs of bytes: its rows if they are contiguous, otherwise its elements."""
    nbytes, count, repeats = block.width, block.cols, block.rows
    target_step, source_step = block.target_col, block.source_col
    target_skip, source_skip = block.target_row, block.source_row
    if count == 1 or (target_step == nbytes and source_step == nbytes):
        nbytes, count, repeats = nbytes * count, repeats, 1
        target_step, source_step = target_skip, source_skip
        if target_step == nbytes and source_step == nbytes:
            nbytes, count = nbytes * count, 1
    elif target_step == nbytes and permuted(
        block.target, block.source, repeats, target_skip, source_skip, count, nbytes, source_step
    ):
        return
    elif count < imin(repeats, FEW):  # keep the long loop inside
        count, repeats = repeats, count
        target_step, target_skip = target_skip, target_step
        source_step, source_skip = source_skip, source_step
    if nbytes <= SHORT_RUN:
        to, start, done = block.target, block.source, 0
        while done < repeats and is_permuted(target_step, source_step):
            target, source = to + done * target_skip, start + done * source_skip
            if not permuted(target, source, count, target_step, source_step, nbytes, 1, 1):
                break
            done += 1
        # In a dense target, every run but the last may be padded, since the next one is written over that.
        size = padded_run(nbytes) if target_step == nbytes <= imin(source_step, CACHE_LINE) else nbytes
        while count and not done:
            some = count if size == nbytes else count - 1
            short_runs(to, start, size, repeats, target_skip, source_skip, some, target_step, source_step)
            to, start, count, size = to + some * target_step, start + some * source_step, count - some, nbytes
        return
    last, stream = nbytes - CACHE_LINE, block.stream & is_streamed(block.target | target_step, nbytes)
    ahead = ceil_div(READ_AHEAD, nbytes) if block.distant and count > 1 and nbytes < LONG_RUN else 0
    for i in range(count):
        target, source = block.target + i * target_step, block.source + i * source_step
        if ahead:
            prefetch_run(
                source + ahead * source_step if abs(source_step) < FAR else source + 2 * nbytes, nbytes
            )
            prefetch_run(target + ahead * target_step, 0 if stream else nbytes)
        if nbytes >= LONG_RUN and not stream:
            memcpy(target, source, nbytes)
            continue
        if stream:
            stream_run(target, source, nbytes)
            continue
        at = -target & CACHE_LINE - 1
        if at:
            move_line(target, source)
        while at <= last:
            move_line(target + at, source + at)
            at += CACHE_LINE
        if at < nbytes:
            move_line(target + last, source + last)


@compiled
def stream_block(block: CopyBlock, rows_touch: bool) -> None:
    """Copy a block with contiguous target rows to scratch, a chunk at a time, and stream it from there."""
    never_inline()
    part, scratch, width = new_block(), address_of(new_scratch()), block.width
    part.target_row, part.target_col = block.cols * width, width
    part.source_row, part.source_col = block.source_row, block.source_col
    part.width, part.stream, part.distant = width, 0, block.distant
    height, breadth = imax(udiv(CHUNK_BYTES, part.target_row) * rows_touch, 1), udiv(CHUNK_BYTES, width)
    start = end = block.target
    for row in range(0, block.rows, height):
        if not rows_touch:
            start = end = block.target + row * block.target_row
        for col in range(0, block.cols, breadth):
            part.rows, part.cols = imin(height, block.rows - row), imin(breadth, block.cols - col)
            part.source = block.source + row * block.source_row + col * block.source_col
            part.target, end = scratch + end - start, end + part.rows * part.cols * width
            call(the_kernels().addresses[0], part)
            continues = col + breadth < block.cols or (rows_touch and row + height < block.rows)
            start = drain(scratch, start, end, continues)


@compiled
def runs(address: int) -> int:
    """Any block. Runs that are too short to stream by themselves may add up to long ones in the target."""
    block = as_block(address)
    if block.stream and block.target_col == block.width:
        row_bytes = block.cols * block.width
        run = row_bytes if block.source_col == block.width else block.width
        rows_touch = block.target_row == row_bytes
        span = row_bytes * (block.rows if rows_touch else 1)
        if span >= LONG_RUN and not is_streamed(block.target | block.target_row, run):
            stream_block(block, rows_touch)
            return 0
    copy_runs(block)
    return 0


def runs_unit() -> list[Any]:
    return [runs]
