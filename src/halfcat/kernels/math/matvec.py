"""Compiled: the kernel that multiplies a matrix of halves by a few float32 vectors, reading it once.

It is a reduction's kernel with a layer of totals for each vector. Operand 1 is the matrix. Operand 2 is the
first vector, and the others follow ``jump`` bytes apart.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import FLOAT32
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import ceil_div, emit_prefetch, imin
from halfcat.kernels.math.iterator import as_block
from halfcat.kernels.math.reduce import GROUP, Sum, add_to, as_totals, finisher
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import DOUBLE, HALF, spans
from halfcat.kernels.simd.vectors import (
    LANES,
    READ_AHEAD,
    REGISTER_BYTES,
    Variable,
    doubles,
    floats,
    lanewise,
    load,
    offset,
    repeated,
    shuffle,
    splat,
)

#: The rows and the vectors that one loop multiplies. Their sums have to fit the CPU's registers.
ROWS, VECTORS = 4, 4 if REGISTER_BYTES == 64 else 2
#: Halves of the matrix that stay in L1 while all the vectors pass by.
PANEL = 6 * 1024


def _lane_sums(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """A vector of the sum of each part's lanes."""

    def pairwise(a: ir.Value, b: ir.Value, lanes: int) -> ir.Value:
        return builder.fadd(*(shuffle(builder, a, b, range(start, 2 * lanes, 2)) for start in (0, 1)))

    count = len(parts)
    while len(parts) > 1:
        parts = [pairwise(a, b, a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    (sums,) = parts
    while sums.type.count > count:
        sums = pairwise(sums, sums, sums.type.count // 2)
    return sums


def _along(reducer: Sum, vectors: int) -> Any:
    """Adds the products of ROWS rows. If fewer are ``left``, the last is repeated into spare totals."""

    @primitive
    def multiply(builder: ir.IRBuilder, totals: Any, layer_bytes: Any, left: Any, *block: Any) -> None:
        count, x, x_row, ahead, y, y_jump = block
        lanes, rows = REGISTER_BYTES // 4, [x]
        for r in range(1, ROWS):
            step = builder.select(builder.icmp_signed(">", left, WORD(r)), x_row, WORD(0))
            rows.append(builder.add(rows[-1], step))
        sums = [[Variable(builder, splat(floats(lanes), 0)) for _ in rows] for _ in range(vectors)]
        for span in spans(builder, count, lanes):
            for row in rows:
                emit_prefetch(builder, builder.add(span.address(row, HALF), ahead))
            values = [widen(builder, span.load(row), reducer.kind) for row in rows]
            for v, layer in enumerate(sums):
                factor = widen(builder, span.load(offset(builder, y, v, y_jump), ir.IntType(32)), FLOAT32)
                for total, value in zip(layer, values, strict=True):
                    total.set(lanewise(builder, "fmuladd", value, factor, total.get()))
        layers = [_lane_sums(builder, [total.get() for total in layer]) for layer in sums]
        add_to(reducer, builder, totals, layer_bytes, [builder.fpext(one, doubles(ROWS)) for one in layers])

    return multiply


def _across(reducer: Sum, vectors: int) -> Any:
    """Adds ``height`` rows, each times its element of the vector."""

    @primitive
    def multiply(builder: ir.IRBuilder, totals: Any, layer_bytes: Any, height: Any, *block: Any) -> None:
        count, x, x_row, ahead, y, y_jump = block
        for span in spans(builder, count):
            sums = [Variable(builder, splat(floats(LANES), 0)) for _ in range(vectors)]
            with cgutils.for_range(builder, height) as loop:
                row, first = builder.add(x, builder.mul(loop.index, x_row)), offset(builder, y, 4, loop.index)
                emit_prefetch(builder, builder.add(span.address(row, HALF), ahead))
                value = widen(builder, span.load(row), reducer.kind)
                for v, total in enumerate(sums):
                    factor = load(builder, offset(builder, first, v, y_jump), ir.FloatType())
                    total.set(lanewise(builder, "fmuladd", value, repeated(builder, factor), total.get()))
            layers = [builder.fpext(total.get(), doubles(LANES)) for total in sums]
            add_to(reducer, builder, span.address(totals, DOUBLE), layer_bytes, layers)

    return multiply


def _kernel(name: str, several: Any, one: Any, height: int) -> Any:
    """Takes a panel of rows through all vectors, ``height`` rows at a time, while the next is prefetched."""
    total_step, vector_step = (8, 0) if name == "along" else (0, 4)

    def kernel(address: int, totals: int, layout: int) -> int:
        block, vectors, layer = as_block(address), as_totals(layout).layers, as_totals(layout).layer_bytes
        x, y, cols = block.operands[1], block.operands[2], block.cols
        panel = height * ceil_div(PANEL if vectors > VECTORS else READ_AHEAD, height * cols)
        for top in range(0, block.rows, panel):
            v, end, ahead = 0, imin(top + panel, block.rows), panel * x.row
            while v < vectors:
                is_several = v + VECTORS <= vectors
                for i in range(top, end, height):
                    rows, into = imin(height, end - i), totals + v * layer + i * total_step
                    at, first = x.at + i * x.row, y.at + v * y.jump + i * vector_step
                    if is_several:
                        several(into, layer, rows, cols, at, x.row, ahead, first, y.jump)
                    else:
                        one(into, layer, rows, cols, at, x.row, ahead, first, y.jump)
                v += VECTORS if is_several else 1
        return 0

    return compiled(kernel, name)


def matvec_unit(kind: int) -> list[Any]:
    reducer = Sum(kind)
    along = _kernel("along", _along(reducer, VECTORS), _along(reducer, 1), ROWS)
    across = _kernel("across", _across(reducer, VECTORS), _across(reducer, 1), GROUP)
    return [along, across, finisher(reducer)]
