"""Compiled: kernels that fill contiguous rows a vector at a time, from a strided source or by a cast."""

from typing import Any

from llvmlite import ir

from halfcat.core.table import KIND_WIDTHS
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import primitive
from halfcat.jit.system import imin
from halfcat.kernels.cpu.copy import casts
from halfcat.kernels.cpu.copy.runs import as_block, is_streamed
from halfcat.kernels.cpu.state import STREAMED_RUN
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    LANES,
    integers,
    load,
    offset,
    permute,
    shuffle,
    store_all,
)


def along_rows(step: Any, target_width: int, source_step: int) -> list[Any]:
    """A kernel for contiguous target rows, from ``step(lanes)(builder, target, source, stream)``."""
    many, one = primitive(step(LANES)), primitive(step(1))

    @compiled
    def kernel(address: int) -> int:
        block, flags = as_block(address), 0
        cols = block.cols
        for row in range(block.rows):
            target, source = block.target + row * block.target_row, block.source + row * block.source_row
            if cols < LANES:
                for col in range(cols):
                    flags |= one(target + col * target_width, source + col * source_step, 0)
                continue
            col = first = last = 0
            if cols * target_width >= STREAMED_RUN:  # the second step starts on a cache line of the target
                col = (-target & CACHE_LINE - 1) // target_width
                for head in range(0, col, LANES):
                    flags |= many(target + head * target_width, source + head * source_step, 0)
            if block.stream and is_streamed(target, cols * target_width):
                # A line that gets both kinds of store is very slow, so a step beside a ragged end is plain.
                first, last = col + LANES * (col > 0), cols - LANES * ((cols - col) % LANES > 0)
            while col < cols:
                at, stream = imin(col, cols - LANES), col + LANES <= last and col >= first
                flags |= many(target + at * target_width, source + at * source_step, stream)
                col += LANES
        return flags

    return [kernel]


def line_unit(width: int, stride: int) -> list[Any]:
    """Rows whose source elements lie ``stride`` elements apart: repeated, reversed or every few."""

    def step(lanes: int) -> Any:
        def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stream: ir.Value) -> None:
            low, span = min(0, stride * (lanes - 1)), abs(stride) * (lanes - 1) + 1
            length = 1 << span.bit_length() - 1  # two loads of this length cover the span exactly
            head, tail = (
                load(builder, offset(builder, source, low + start, width), integers(width, length))
                for start in (0, span - length)
            )
            wanted = (i * stride - low for i in range(lanes))
            picks = [i if i < length else i + 2 * length - span for i in wanted]
            row = permute(builder, [head, tail], picks) if stride else shuffle(builder, head, head, picks)
            store_all(builder, [(target, row)], stream)

        return build

    return along_rows(step, width, stride * width)


def convert_unit(source_kind: int, target_kind: int, like_numpy: int) -> list[Any]:
    """Contiguous rows of one kind into contiguous rows of another."""

    def step(lanes: int) -> Any:
        def build(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, stream: ir.Value) -> ir.Value:
            raw = load(builder, source, integers(KIND_WIDTHS[source_kind], lanes))
            result, flags = casts.cast(builder, raw, source_kind, target_kind, like_numpy)
            store_all(builder, [(target, result)], stream)
            return flags

        return build

    return along_rows(step, KIND_WIDTHS[target_kind], KIND_WIDTHS[source_kind])
