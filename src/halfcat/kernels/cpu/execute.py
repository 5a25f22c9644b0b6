"""Compiled: carries out a scheduled table, tile by tile."""

from ctypes import c_uint8
from typing import Any

from halfcat.core.build import new_axes, simplify
from halfcat.core.table import WIDTH_MASK, PieceLayout
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import atomic_or, call, ceil_div, imax, imin, memcpy, udiv
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.copy.permutes import is_permuted
from halfcat.kernels.cpu.copy.runs import LONG_RUN, new_block, padded_run, prefetch_run
from halfcat.kernels.cpu.schedule import STAGED_BYTES, schedule
from halfcat.kernels.cpu.state import STREAMED_RUN, CopyBlock, Job
from halfcat.kernels.cpu.strips import ListedCall, copy_strips, list_call
from halfcat.kernels.cpu.tiles import MAX_LISTED
from halfcat.kernels.simd.vectors import CACHE_LINE

as_job, new_scratch = pointer_to(Job), on_stack(c_uint8, STAGED_BYTES)
new_calls = on_stack(ListedCall, MAX_LISTED)


@compiled
def staged_cast(block: CopyBlock, layout: PieceLayout) -> int:
    """Cast a block of any layout by way of contiguous scratch, skipped on a side that is contiguous."""
    step, before, after = new_block(), address_of(new_scratch()), address_of(new_scratch())
    rows, cols, width, source_width = block.rows, block.cols, block.width, layout.dtype_code & WIDTH_MASK
    step.rows, step.cols, step.stream, step.distant = rows, cols, 0, 0
    if block.source_col == source_width and block.source_row == cols * source_width:
        before = block.source
    else:
        step.source, step.source_row, step.source_col = block.source, block.source_row, block.source_col
        step.target, step.target_row, step.target_col = before, cols * source_width, source_width
        step.width = source_width
        call(layout.gather, step)
    direct = block.target_col == width and block.target_row == cols * width
    step.rows, step.cols, step.source, step.target = 1, rows * cols, before, block.target if direct else after
    flags = call(layout.kernel, step)
    if not direct:
        step.source, step.source_row, step.source_col = after, cols * width, width
        step.target, step.target_row, step.target_col = block.target, block.target_row, block.target_col
        step.rows, step.cols, step.width = rows, cols, width
        call(layout.scatter, step)
    return flags


@compiled
def may_spill(job: Job, layout: PieceLayout, corner: Any) -> bool:
    """Whether a join may pad a piece's runs in the tile at ``corner``.

    A padded run reads on into the next row, which the last row lacks, and writes over later pieces.
    """
    table, rows = job.table, layout.dims[layout.rows]
    if table.cut or table.fill or layout.cols != table.axis:
        return False
    is_last = corner[layout.rows] + job.tile[layout.rows] >= rows.size
    return not is_last and not is_permuted(table.whole.dims[layout.rows].stride, rows.stride)


@compiled
def copy_small_pieces(job: Job, first: int, high: int) -> int:
    """Copy pieces that are each one short run, while they are like the ``first`` and end by ``high``.

    The call of a kernel would cost more than the copy. Returns the number of the next piece.
    """
    table, ahead, fetched = job.table, job.ahead, job.fetched
    pieces, count, cut, width = table.pieces, table.count, table.cut, table.whole.dims[0].stride
    layout, limit = pieces[first].layout, STREAMED_RUN if job.stream else LONG_RUN
    known, origin = address_of(layout), table.address + layout.offset
    for i in range(first, count):
        piece = pieces[i]
        in_whole, nbytes = origin + piece.start * width, piece.extent * width
        if nbytes >= limit or piece.start + piece.extent > high or address_of(piece.layout) != known:
            return i
        if ahead and i + ahead < count:
            prefetch_run(pieces[i + ahead].address, fetched)
        memcpy(piece.address if cut else in_whole, in_whole if cut else piece.address, nbytes)
    return count


@compiled
def copy_tile(address: int, number: int) -> int:
    """Copy the part of every piece that lies in one tile of a job."""
    job = as_job(address)
    table = job.table
    rank, axis, cut, whole, pieces = table.rank, table.axis, table.cut, table.whole.dims, table.pieces
    corner, sizes, index, block = new_axes(), new_axes(), new_axes(), new_block()
    block.width, block.stream, block.distant = table.whole.dtype_code & WIDTH_MASK, job.stream, job.distant
    origin, runs, block.plan = table.address, the_kernels().addresses[0], address_of(job.plan)
    for d in range(rank - 1, -1, -1):
        tiles = ceil_div(whole[d].size, job.tile[d]) if number else 1
        rest = udiv(number, tiles)
        corner[d], index[d], number = (number - rest * tiles) * job.tile[d], 0, rest
        sizes[d] = imin(job.tile[d], whole[d].size - corner[d])
        origin += corner[d] * whole[d].stride
    lead, calls, listed, length = job.lead, new_calls(), 0, 0
    if 0 < job.strip <= sizes[lead]:  # the loop below then lists the calls of the first strip
        length, sizes[lead] = sizes[lead], job.strip
    sizes[rank], corner[rank] = 1, 0
    low, high, whole_step = corner[axis], corner[axis] + sizes[axis], whole[axis].stride

    first, end = 0, table.count
    while first < end:  # find the first piece that ends after the tile's start
        middle = (first + end) >> 1
        passed = pieces[middle].start + pieces[middle].extent <= low
        first, end = (middle + 1, end) if passed else (first, middle)

    flags = known = shift = outer = missed = plain = spills = 0
    dense, i = job.dense, first
    while i < table.count:
        piece, i = pieces[i], i + 1
        if piece.start >= high:
            break
        layout = piece.layout
        dims, rows, cols = layout.dims, layout.rows, layout.cols
        if address_of(layout) != known:
            known, shift, outer, missed = address_of(layout), 0, 0, 0
            for d in range(rank):
                if d != axis:
                    side = job.strip if length and d == lead else job.tile[d]
                    sizes[d] = imin(side, dims[d].size - corner[d])
                    shift, missed = shift + corner[d] * dims[d].stride, missed | (sizes[d] <= 0)
                outer |= d != rows and d != cols and dims[d].size > 1
            target, source = (dims, whole) if cut else (whole, dims)
            block.target_row, block.target_col = target[rows].stride, target[cols].stride
            block.source_row, block.source_col = source[rows].stride, source[cols].stride
            in_runs = layout.kernel == runs and dims[axis].stride == whole_step == block.width
            plain, spills = in_runs and rank == 1, in_runs and may_spill(job, layout, corner)
        if missed:
            continue
        after = copy_small_pieces(job, i - 1, high) if plain and low <= piece.start else 0
        if after >= i:
            i = after
            continue
        start = imax(piece.start, low)
        in_whole, in_piece = origin + layout.offset + (start - low) * whole_step, shift
        if job.interleaved:
            if cut:
                block.target_row = address_of(piece)
            else:
                block.source_col = address_of(piece)
        else:
            sizes[axis] = imin(piece.start + piece.extent, high) - start
            in_piece += piece.address + (start - piece.start) * dims[axis].stride
            if job.ahead and i + job.ahead <= table.count:
                prefetch_run(pieces[i - 1 + job.ahead].address + shift, job.fetched)
        block.rows, block.cols = sizes[rows], sizes[cols]
        if spills and block.cols * block.width < CACHE_LINE:
            padded = padded_run(block.cols)
            if start + padded <= high and (padded - block.cols) * block.width <= block.source_row:
                block.cols = padded
        d = 0
        while d >= 0:
            block.target, block.source = (in_piece, in_whole) if cut else (in_whole, in_piece)
            if not length:
                flags |= staged_cast(block, layout) if layout.gather else call(layout.kernel, block)
            else:
                if listed == MAX_LISTED:
                    flags |= copy_strips(job, calls, listed, length, 0)
                    listed = dense = 0
                list_call(calls[listed], job, block, layout.kernel, dims[lead].stride)
                listed += 1
            d = rank - 1 if outer else -1
            while d >= 0:  # count through the axes that the kernel does not loop over
                if d != rows and d != cols:
                    step = 1 if index[d] + 1 < sizes[d] else -index[d]
                    index[d] += step
                    in_whole, in_piece = in_whole + step * whole[d].stride, in_piece + step * dims[d].stride
                    if step == 1:
                        break
                d -= 1
        if job.interleaved:
            break
    if listed:
        flags |= copy_strips(job, calls, listed, length, origin if dense else 0)
    if flags:
        atomic_or(job.flags, flags)
    return 0


@compiled
def prepare(address: int) -> int:
    """Simplify and schedule a job's table. Returns 0, or the key of a kernel that is not loaded."""
    job = as_job(address)
    job.flags[0] = 0
    simplify(job.table)
    return schedule(job)


def execute_unit() -> list[Any]:
    return [prepare, copy_tile]
