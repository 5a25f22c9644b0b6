"""Compiled: writes runs of bytes past the cache.

A cache line that gets both streaming and plain stores is very slow. So what is made in parts shorter than a
line is put together in scratch, a chunk at a time, and streamed from there.
"""

from ctypes import c_uint8
from typing import Any

from llvmlite import ir

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, primitive
from halfcat.jit.system import imin, memcpy
from halfcat.kernels.simd.vectors import CACHE_LINE, integers, load, store

#: The most bytes in a chunk. Trades the start-up of loops against the overlap of reading with writing.
CHUNK_BYTES = 4096

#: It has room for the part of a line that waits, and for a few vectors that overrun the chunk.
new_scratch = on_stack(c_uint8, CHUNK_BYTES + 8 * CACHE_LINE)


def _line_mover(*, stream: bool) -> Any:
    def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
        store(builder, target, load(builder, source, integers(1, CACHE_LINE)), stream=stream)

    return primitive(build)


move_line, stream_line = _line_mover(stream=False), _line_mover(stream=True)


@compiled
def stream_run(target: int, source: int, nbytes: int) -> None:
    """Its ragged ends go through the cache."""
    at = imin(-target & CACHE_LINE - 1, nbytes)
    if at:
        memcpy(target, source, at)
    while at + CACHE_LINE <= nbytes:
        stream_line(target + at, source + at)
        at += CACHE_LINE
    if at < nbytes:
        memcpy(target + at, source + at, nbytes - at)


@compiled
def drain(scratch: int, start: int, end: int, continues: bool) -> int:
    """Stream what ``scratch`` holds for the addresses from ``start`` to ``end``. Returns its new start.

    If the next chunk ``continues`` at ``end``, a last line that is incomplete waits for it in ``scratch``.
    """
    stop = end & -CACHE_LINE if continues and end - start >= CACHE_LINE else end
    stream_run(start, scratch, stop - start)
    move_line(scratch, scratch + stop - start)
    return stop
