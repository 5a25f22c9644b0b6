"""Compiled: the kernel that copies any block, as runs of bytes."""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, pointer_to, primitive
from halfcat.jit.system import ceil_div, imin, memcpy, prefetch
from halfcat.kernels.cpu.copy.permutes import WINDOW, permuted
from halfcat.kernels.cpu.state import STREAMED_RUN, CopyBlock
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    READ_AHEAD,
    integers,
    load,
    store,
)

#: From this length a run is worth the call and start-up of memcpy.
LONG_RUN = 2048
#: From this length a run of whole cache lines is streamed. Shorter ones scatter memory's write bursts.
STREAMED_LINES = 256
#: A loop over fewer elements than this costs more than a pass over the block for each of them.
FEW = 6

as_block = pointer_to(CopyBlock)


def _mover(nbytes: int, *, stream: bool = False) -> Any:
    def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
        store(builder, target, load(builder, source, integers(1, nbytes)), stream=stream)

    return primitive(build)


move_line, stream_line = _mover(CACHE_LINE), _mover(CACHE_LINE, stream=True)


@primitive
def short_runs(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value, *loops: Any
) -> None:
    """Runs of 1 to 128 bytes: one move each for a power of two, otherwise two that overlap.

    ``loops`` are a count and the two steps, for the outer loop and then for the inner one.
    """

    def each(addresses: Sequence[ir.Value], count: ir.Value, *steps: ir.Value) -> Iterator[list[ir.Value]]:
        with cgutils.for_range(builder, count) as loop:
            yield [
                builder.add(at, builder.mul(loop.index, step))
                for at, step in zip(addresses, steps, strict=True)
            ]

    done = builder.append_basic_block()
    for size in (1, 2, 4, 8, 16, 32, 64):
        vector, last = integers(1, size), builder.sub(nbytes, WORD(size))
        for fits, starts in (("==", [WORD(0)]), ("<", [WORD(0), last]))[: 1 if size == 1 else 2]:
            bound = size if fits == "==" else 2 * size + (size == 64)
            with builder.if_then(builder.icmp_signed(fits, nbytes, WORD(bound))):
                for row in each((target, source), *loops[:3]):
                    for to, start in each(row, *loops[3:]):
                        for at in starts:
                            store(builder, builder.add(to, at), load(builder, builder.add(start, at), vector))
                builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


@compiled
def is_streamed(target: int, nbytes: int) -> bool:
    return nbytes >= STREAMED_RUN or (nbytes >= STREAMED_LINES and (target | nbytes) % CACHE_LINE == 0)


@compiled
def runs(address: int) -> int:
    """Any block, as runs of bytes: its rows if they are contiguous, otherwise its elements."""
    block = as_block(address)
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
        return 0
    elif count < imin(repeats, FEW):  # keep the long loop inside
        count, repeats = repeats, count
        target_step, target_skip = target_skip, target_step
        source_step, source_skip = source_skip, source_step
    if nbytes <= 2 * CACHE_LINE:
        done = 0
        while done < repeats and target_step <= WINDOW // 2:
            target, source = block.target + done * target_skip, block.source + done * source_skip
            if not permuted(target, source, count, target_step, source_step, nbytes, 1, 1):
                break
            done += 1
        if not done:
            short_runs(
                block.target,
                block.source,
                nbytes,
                repeats,
                target_skip,
                source_skip,
                count,
                target_step,
                source_step,
            )
        return 0
    last, stream = nbytes - CACHE_LINE, block.stream & is_streamed(block.target | target_step, nbytes)
    ahead = ceil_div(READ_AHEAD, nbytes) if block.distant and count > 1 else 0
    for i in range(count):
        target, source = block.target + i * target_step, block.source + i * source_step
        for line in range(0, nbytes if ahead and nbytes < LONG_RUN else 0, CACHE_LINE):
            prefetch(source + ahead * source_step + line)
            if not stream:
                prefetch(target + ahead * target_step + line)
        if nbytes >= LONG_RUN and not stream:
            memcpy(target, source, nbytes)
            continue
        at = -target & CACHE_LINE - 1
        if at:
            move_line(target, source)
        if stream:
            while at <= last:
                stream_line(target + at, source + at)
                at += CACHE_LINE
        while at <= last:
            move_line(target + at, source + at)
            at += CACHE_LINE
        if at < nbytes:
            move_line(target + last, source + last)
    return 0


def runs_unit() -> list[Any]:
    return [runs]
