"""Compiled: dot products, and the conversions between halves and the float32 sums of any product.

Products of halves are exact in float32, so a result differs from NumPy's only by the order of its sums.
"""

from ctypes import POINTER, Structure, c_uint32
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import FLOAT16, FLOAT32, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import call, ceil_div, emit_prefetch, imax, imin, memset, udiv
from halfcat.kernels.cpu.copy.casts import cast
from halfcat.kernels.cpu.state import OVERFLOW, UNDERFLOW
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import HALF, INFINITY, SIGN, add_lanes, read_ahead, spans
from halfcat.kernels.simd.vectors import (
    LANES,
    Variable,
    any_lane,
    floats,
    integers,
    lanewise,
    load,
    offset,
    repeated,
    splat,
    store,
)
from halfcat.kernels.ufuncs.calls import (
    SHORTEST,
    STAGED,
    as_call,
    as_loop,
    contiguous,
    forward_whole,
    in_parallel,
    move,
    raised_errors,
    set_errors,
    tally,
)
from halfcat.kernels.ufuncs.reductions import INT, as_single, as_word, new_halves
from halfcat.kernels.ufuncs.state import FE_OVERFLOW, FE_UNDERFLOW, Loop

#: Rows that are fetched ahead when only a part of each is read.
ROWS_AHEAD = 8
#: Fills unused lanes, where 0 times an infinite weight would raise a flag.
FLOAT16_NAN = 0x7E00


class Matrix(Structure):
    """Steps are in bytes."""

    _fields_ = words("at", "row", "col")


class Dots(Structure):
    """The dot product of each row of ``a`` with the same row of ``b``."""

    _fields_ = (("loop", POINTER(Loop)), ("a", Matrix), ("b", Matrix), *words("out", "out_step", "depth"))


as_dots, new_dots, new_sums = pointer_to(Dots), on_stack(Dots), on_stack(c_uint32, STAGED)


def write_dot(kind: int, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    """The float32 ``total`` plus the dot product of two contiguous rows."""
    a, b, count, total = args
    sums = Variable(builder, splat(floats(LANES), 0))
    for span in spans(builder, count):
        for row in (a, b):
            read_ahead(builder, span.address(row, HALF))
        x, y = (widen(builder, span.load(row), kind) for row in (a, b))
        sums.set(lanewise(builder, "fmuladd", x, y, sums.get()))
    return as_word(builder, builder.fadd(as_single(builder, total), add_lanes(builder, sums.get())))


def write_widen(kind: int, builder: ir.IRBuilder, target: Any, source: Any, count: Any) -> ir.Value:
    """Returns whether there was an infinity."""
    halves = integers(2, LANES)
    infinite = Variable(builder, splat(ir.VectorType(ir.IntType(1), LANES), 0))
    for span in spans(builder, count):
        read_ahead(builder, span.address(source, HALF))
        raw = span.load(source)
        size = builder.and_(raw, splat(halves, SIGN - 1))
        infinite.set(
            builder.or_(infinite.get(), builder.icmp_signed("==", size, splat(halves, INFINITY[kind])))
        )
        span.store(target, builder.bitcast(widen(builder, raw, kind), integers(4, LANES)))
    return builder.zext(any_lane(builder, infinite.get()), WORD)


def write_narrow(kind: int, builder: ir.IRBuilder, target: Any, source: Any, count: Any) -> ir.Value:
    """Returns the errors of the cast. Adding 0 turns -0 into the 0 that NumPy's sums start from."""
    errors = Variable(builder, WORD(0))
    for span in spans(builder, count):
        sums = builder.fadd(builder.bitcast(span.load(source, INT), floats(LANES)), splat(floats(LANES), 0))
        halves, met = cast(builder, builder.bitcast(sums, integers(4, LANES)), FLOAT32, kind, like_numpy=1)
        span.store(target, halves)
        errors.set(builder.or_(errors.get(), met))
    return errors.get()


@primitive
def add_scaled_rows(builder: ir.IRBuilder, *args: ir.Value) -> None:
    """To whole vectors of float32 sums, add each float16 row of a matrix times its weight."""
    sums, matrix, row_step, cols, weights, weight_step, rows = args
    with cgutils.for_range(builder, rows) as loop:
        row = builder.add(matrix, builder.mul(loop.index, row_step))
        weight = load(builder, builder.add(weights, builder.mul(loop.index, weight_step)), HALF)
        scale = widen(builder, repeated(builder, weight), FLOAT16)
        for span in spans(builder, cols):
            emit_prefetch(builder, span.address(offset(builder, row, ROWS_AHEAD, row_step), HALF))
            values, at = widen(builder, span.load(row, filler=FLOAT16_NAN), FLOAT16), span.address(sums, INT)
            store(builder, at, lanewise(builder, "fmuladd", values, scale, load(builder, at, floats(LANES))))


@compiled
def convert(kernel: int, widens: bool, singles: int, halves: int, step: int, count: int) -> int:
    """Run ``widen`` or ``narrow`` between contiguous float32 values and a row of halves."""
    if step == 2:
        return call(kernel, singles, halves, count) if widens else call(kernel, halves, singles, count)
    buffer, found, start = address_of(new_halves()), 0, 0
    while start < count:
        length = imin(STAGED, count - start)
        if widens:
            found |= call(
                kernel, singles + 4 * start, contiguous(buffer, halves + start * step, step, length), length
            )
        else:
            found |= call(kernel, buffer, singles + 4 * start, length)
            move(halves + start * step, step, buffer, 2, length, 2)
        start += length
    return found


@compiled
def convert_block(kernel: int, widens: bool, singles: int, at: int, shape: tuple[int, int, int, int]) -> int:
    rows, row, cols, col = shape
    if row == cols * col or cols == 1:
        rows, cols, col = 1, rows * cols, row if cols == 1 else col
    found = 0
    for i in range(rows):
        found |= convert(kernel, widens, singles + 4 * i * cols, at + i * row, col, cols)
    return found


@compiled
def store_sums(loop: Loop, sums: int, at: int, shape: tuple[int, int, int, int]) -> None:
    met = convert_block(loop.kernels.narrow, False, sums, at, shape)
    if met:
        set_errors(
            raised_errors() | FE_OVERFLOW * (met & OVERFLOW != 0) | FE_UNDERFLOW * (met & UNDERFLOW != 0)
        )


@compiled
def dot(dots: Dots, i: int) -> int:
    a, b, buffers = dots.a, dots.b, (address_of(new_halves()), address_of(new_halves()))
    total, k, block = 0, 0, dots.depth if a.col == 2 and b.col == 2 else STAGED
    while k < dots.depth:
        length = imin(block, dots.depth - k)
        x = contiguous(buffers[0], a.at + i * a.row + k * a.col, a.col, length)
        y = contiguous(buffers[1], b.at + i * b.row + k * b.col, b.col, length)
        total = call(dots.loop.kernels.dot, x, y, length, total)
        k += length
    return total


@compiled
def runs_across(dots: Dots) -> bool:
    """Whether these are one vector times the columns of a row-major matrix."""
    return dots.a.row == 2 and dots.b.row == 0


@compiled
def dots_part(address: int, start: int, end: int) -> int:
    dots, sums = as_dots(address), new_sums()
    while start < end:
        count = imin(STAGED, end - start)
        if runs_across(dots):
            memset(sums, 0, 4 * (count + LANES - 1 & -LANES))
            add_scaled_rows(sums, dots.a.at + 2 * start, dots.a.col, count, dots.b.at, dots.b.col, dots.depth)
        else:
            for i in range(count):
                sums[i] = dot(dots, start + i)
        store_sums(
            dots.loop, address_of(sums), dots.out + start * dots.out_step, (1, 0, count, dots.out_step)
        )
        start += count
    return 0


@compiled
def run_dots(loop: Loop, dots: Dots, count: int) -> None:
    dots.loop, each = loop, dots.depth + (0 if runs_across(dots) else 4 * LANES)
    size = ceil_div(loop.grain, each)
    if runs_across(dots):
        size = imax(size, imin(STAGED, ceil_div(count, 2))) + LANES - 1 & -LANES
    in_parallel(loop, dots, count, size, udiv(count * each, loop.grain))


@compiled
def place(matrix: Matrix, at: int, row: int, col: int) -> None:
    matrix.at, matrix.row, matrix.col = at, row, col


@compiled
def enter_dot(a: int, a_step: int, b: int, b_step: int, out: int, depth: int, address: int) -> int:
    """``dotfunc`` of a dtype's ``PyArray_ArrFuncs``, without its last argument, which NumPy gives as null."""
    loop, dots = as_loop(address), new_dots()
    if depth < SHORTEST:
        return call(loop.original, a, a_step, b, b_step, out, depth, 0)
    tally(loop, depth)
    place(dots.a, a, 0, a_step)
    place(dots.b, b, 0, b_step)
    dots.out, dots.out_step, dots.depth = out, 2, depth
    run_dots(loop, dots, 1)
    return 0


@compiled
def run_vecdot(address: int) -> int:
    job, dots = as_call(address), new_dots()
    if job.dimensions[1] < SHORTEST // 4:
        return forward_whole(job)
    tally(job.loop, job.dimensions[0] * job.dimensions[1])
    place(dots.a, job.args[0], job.steps[0], job.steps[3])
    place(dots.b, job.args[1], job.steps[1], job.steps[4])
    dots.out, dots.out_step, dots.depth = job.args[2], job.steps[2], job.dimensions[1]
    run_dots(job.loop, dots, job.dimensions[0])
    return 0
