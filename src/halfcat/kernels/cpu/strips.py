"""Compiled: copies a tile in strips, so that narrow pieces pass through the first-level cache together.

A strip is ``job.strip`` indices of the axis ``job.lead``. The kernel calls of a tile's first strip are listed
once, and repeated for each further strip with the addresses moved on.
"""

from ctypes import Structure, c_uint8
from typing import Any

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack
from halfcat.jit.system import call, ceil_div, imin
from halfcat.kernels.cpu.choice import the_kernels
from halfcat.kernels.cpu.copy.runs import SHORT_RUN, prefetch_run, short_runs
from halfcat.kernels.cpu.copy.streams import stream_run
from halfcat.kernels.cpu.state import CopyBlock, Job
from halfcat.kernels.cpu.tiles import FEW_PIECES, MAX_STRIP_BYTES
from halfcat.kernels.simd.vectors import CACHE_LINE

#: Shorter runs are left to the kernel, which may pad or permute them.
TINY_RUN = 16


class Operand(Structure):
    """The source or the target of a listed call."""

    _fields_ = (
        *words("address", "step"),  # in the first strip, and the bytes from one index of `lead` to the next
        *words("ahead", "runs", "gap", "nbytes"),  # what the first strip prefetches
    )


class ListedCall(Structure):
    _fields_ = (
        ("block", CopyBlock),
        *words("kernel"),
        *words(
            "run"
        ),  # the bytes in a row, if they are so few that they are moved without calling the kernel
        ("piece", Operand),
        ("whole", Operand),
    )


new_scratch = on_stack(c_uint8, MAX_STRIP_BYTES)


@compiled
def prefetch_runs(start: int, runs: int, gap: int, nbytes: int) -> None:
    """Start loading ``runs`` of ``nbytes``, which lie ``gap`` bytes apart."""
    for i in range(runs):
        prefetch_run(start + i * gap, nbytes)


@compiled
def set_operand(operand: Operand, job: Job, block: CopyBlock, address: int, step: int, target: int) -> None:
    """``target`` says which side of the block it is."""
    operand.address, operand.step, operand.ahead = address, step, address + job.strip_ahead * step
    gap, col = (block.target_row, block.target_col) if target else (block.source_row, block.source_col)
    runs, nbytes = block.rows, (block.cols - 1) * col + block.width
    if 0 <= gap < nbytes + CACHE_LINE:
        runs, nbytes = 1, (runs - 1) * gap + nbytes
    operand.runs, operand.gap, operand.nbytes = runs if col <= CACHE_LINE else 0, gap, nbytes


@compiled
def list_call(listed: ListedCall, job: Job, block: CopyBlock, kernel: int, piece_step: int) -> None:
    kept, cut = listed.block, job.table.cut
    kept.target_row, kept.target_col = block.target_row, block.target_col
    kept.source_row, kept.source_col = block.source_row, block.source_col
    kept.rows, kept.cols, kept.width, kept.stream = block.rows, block.cols, block.width, block.stream
    kept.distant, listed.kernel = job.interleaved, kernel
    run, plain = block.cols * block.width, block.target_col == block.source_col == block.width
    listed.run = run if kernel == the_kernels().addresses[0] and plain and TINY_RUN <= run <= SHORT_RUN else 0
    in_piece, in_whole = (block.target, block.source) if cut else (block.source, block.target)
    set_operand(listed.piece, job, block, in_piece, piece_step, cut)
    set_operand(listed.whole, job, block, in_whole, job.table.whole.dims[job.lead].stride, cut == 0)
    if job.interleaved:  # its address is an offset into many pieces, which the kernel prefetches
        listed.piece.runs = 0


@compiled
def copy_strips(job: Job, calls: Any, count: int, length: int, origin: int) -> int:
    """Make the listed calls for every strip of a tile with ``length`` indices. Returns their flags.

    ``origin`` is the tile's address if the calls fill one run of the whole, and otherwise 0. If the result is
    streamed, each strip of such a run is put together in scratch and streamed from there.
    """
    table, strip, scratch = job.table, job.strip, address_of(new_scratch())
    step, streamed = table.whole.dims[job.lead].stride, origin and job.stream and not table.cut
    share = ceil_div(strip * step, count * CACHE_LINE) * CACHE_LINE
    for i in range(count if origin else 0):
        whole = calls[i].whole
        if streamed:
            whole.address += scratch - origin
            whole.step = whole.runs = calls[i].block.stream = 0
        else:  # the calls share out a later strip, so that it is prefetched once and in order
            whole.ahead, whole.runs, whole.nbytes = origin + job.strip_ahead * step + i * share, 1, share

    flags, prefetches, cut = 0, table.count > FEW_PIECES, table.cut
    for first in range(0, length, strip):
        at = imin(first, length - strip)
        for i in range(count):
            block, piece, whole = calls[i].block, calls[i].piece, calls[i].whole
            in_piece, in_whole = piece.address + at * piece.step, whole.address + at * whole.step
            if prefetches:
                prefetch_runs(piece.ahead + at * piece.step, piece.runs, piece.gap, piece.nbytes)
                prefetch_runs(whole.ahead + at * whole.step, whole.runs, whole.gap, whole.nbytes)
            target, source = (in_piece, in_whole) if cut else (in_whole, in_piece)
            run = calls[i].run
            if run:
                short_runs(target, source, run, 1, 0, 0, block.rows, block.target_row, block.source_row)
            else:
                block.target, block.source = target, source
                flags |= call(calls[i].kernel, block)
        if streamed:
            stream_run(origin + at * step, scratch, strip * step)
    return flags
