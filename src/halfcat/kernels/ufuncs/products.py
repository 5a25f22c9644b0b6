"""Compiled: dot products, and matrix products as widened blocks for NumPy's float32 loop, which calls BLAS.

Products of halves are exact in float32, so a result differs from NumPy's only by the order of its sums.
"""

from ctypes import POINTER, Structure, c_int64, c_uint32
from typing import Any

from llvmlite import ir

from halfcat.core.table import FLOAT32, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import call, ceil_div, free, imin, malloc
from halfcat.kernels.cpu.copy.casts import cast
from halfcat.kernels.cpu.state import OVERFLOW, UNDERFLOW
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import HALF, INFINITY, SIGN, read_ahead, spans
from halfcat.kernels.simd.vectors import LANES, Variable, any_lane, floats, integers, lanewise, splat
from halfcat.kernels.ufuncs.calls import (
    SHORTEST,
    STAGED,
    Call,
    as_call,
    as_loop,
    forward_whole,
    in_parallel,
    move,
    raised_errors,
    set_errors,
    tally,
)
from halfcat.kernels.ufuncs.reductions import INT, add_lanes, as_single, as_word, new_halves
from halfcat.kernels.ufuncs.state import FE_OVERFLOW, FE_UNDERFLOW, Loop

#: The longest side of a widened block. Trades BLAS's efficiency against memory: 16 MB at most.
SIDE = 1024
#: Fewer multiplications than this in one product go to NumPy's loop.
FEWEST = 64


class Matrix(Structure):
    """Steps are in bytes."""

    _fields_ = words("at", "row", "col")


class Product(Structure):
    """``out = a @ b``, where ``a`` is ``rows`` by ``depth`` and ``b`` is ``depth`` by ``cols``."""

    _fields_ = (("a", Matrix), ("b", Matrix), ("out", Matrix), *words("rows", "depth", "cols"))


class Dots(Structure):
    """The dot product of each row of ``a`` with the same row of ``b``."""

    _fields_ = (("loop", POINTER(Loop)), ("a", Matrix), ("b", Matrix), *words("out", "out_step", "depth"))


new_product, new_dots, new_sums = on_stack(Product), on_stack(Dots), on_stack(c_uint32, STAGED)
new_words, as_dots = on_stack(c_int64, 9), pointer_to(Dots)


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
def add_singles(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    for span in spans(builder, count):
        sums = builder.fadd(
            *(builder.bitcast(span.load(row, INT), floats(LANES)) for row in (target, source))
        )
        span.store(target, builder.bitcast(sums, integers(4, LANES)))


@compiled
def convert(kernel: int, widens: bool, singles: int, halves: int, step: int, count: int) -> int:
    """Run ``widen`` or ``narrow`` between contiguous float32 values and a row of halves."""
    if step == 2:
        return call(kernel, singles, halves, count) if widens else call(kernel, halves, singles, count)
    buffer, found, start = address_of(new_halves()), 0, 0
    while start < count:
        length = imin(STAGED, count - start)
        if widens:
            move(buffer, 2, halves + start * step, step, length, 2)
            found |= call(kernel, singles + 4 * start, buffer, length)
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
def dots_part(address: int, start: int, end: int) -> int:
    dots = as_dots(address)
    loop = dots.loop
    a, b, depth, sums = dots.a, dots.b, dots.depth, new_sums()
    first, second = address_of(new_halves()), address_of(new_halves())
    block = depth if a.col == 2 and b.col == 2 else STAGED
    while start < end:
        count = imin(STAGED, end - start)
        for i in range(count):
            total = k = 0
            while k < depth:
                x, y = a.at + (start + i) * a.row + k * a.col, b.at + (start + i) * b.row + k * b.col
                length = imin(block, depth - k)
                if a.col != 2:
                    move(first, 2, x, a.col, length, 2)
                if b.col != 2:
                    move(second, 2, y, b.col, length, 2)
                total = call(
                    loop.kernels.dot, x if a.col == 2 else first, y if b.col == 2 else second, length, total
                )
                k += length
            sums[i] = total
        store_sums(loop, address_of(sums), dots.out + start * dots.out_step, (1, 0, count, dots.out_step))
        start += count
    return 0


@compiled
def run_dots(loop: Loop, dots: Dots, count: int) -> None:
    dots.loop = loop
    in_parallel(loop, dots, count, ceil_div(loop.grain, dots.depth + 4 * LANES))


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
    if job.dimensions[1] < FEWEST // 8:
        return forward_whole(job)
    tally(job.loop, job.dimensions[0] * job.dimensions[1])
    place(dots.a, job.args[0], job.steps[0], job.steps[3])
    place(dots.b, job.args[1], job.steps[1], job.steps[4])
    dots.out, dots.out_step, dots.depth = job.args[2], job.steps[2], job.dimensions[1]
    run_dots(job.loop, dots, job.dimensions[0])
    return 0


@compiled
def by_dots(loop: Loop, product: Product) -> None:
    a, b, out, dots = product.a, product.b, product.out, new_dots()
    down = product.rows > product.cols
    for i in range(product.cols if down else product.rows):
        place(dots.a, a.at + (0 if down else i * a.row), a.row if down else 0, a.col)
        place(dots.b, b.at + (i * b.col if down else 0), 0 if down else b.col, b.row)
        dots.out, dots.out_step = out.at + i * (out.col if down else out.row), out.row if down else out.col
        dots.depth = product.depth
        run_dots(loop, dots, product.rows if down else product.cols)


@compiled
def widen_block(loop: Loop, singles: int, at: int, matrix: Matrix, rows: int, cols: int, steps: int) -> int:
    """The block keeps its memory order. Its two steps are stored at ``steps``."""
    upright = cols > 1 and (rows == 1 or abs(matrix.col) <= abs(matrix.row))
    words_at(steps)[0], words_at(steps)[1] = 4 * cols if upright else 4, 4 if upright else 4 * rows
    shape = (rows, matrix.row, cols, matrix.col) if upright else (cols, matrix.col, rows, matrix.row)
    return convert_block(loop.kernels.widen, True, singles, at, shape)


@compiled
def by_blocks(loop: Loop, product: Product, scratch: int) -> bool:
    """False if an operand holds an infinity, for which BLAS loses some flags and invents others."""
    a, b, out = product.a, product.b, product.out
    height, depth, width = imin(product.rows, SIDE), imin(product.depth, SIDE), imin(product.cols, SIDE)
    left, right = scratch, scratch + 4 * height * depth
    sums = right + 4 * depth * width
    part, held_a, held_b = sums + 4 * height * width, 0, 0
    args, sizes, steps = new_words(), new_words(), new_words()
    steps[0] = steps[1] = steps[2] = 0
    for col in range(0, product.cols, SIDE):
        for row in range(0, product.rows, SIDE):
            rows, cols = imin(SIDE, product.rows - row), imin(SIDE, product.cols - col)
            for k in range(0, product.depth, SIDE):
                length, infinite = imin(SIDE, product.depth - k), 0
                if held_a != 1 + row * product.depth + k:
                    at = a.at + row * a.row + k * a.col
                    infinite |= widen_block(loop, left, at, a, rows, length, address_of(steps) + 24)
                if held_b != 1 + col * product.depth + k:
                    at = b.at + k * b.row + col * b.col
                    infinite |= widen_block(loop, right, at, b, length, cols, address_of(steps) + 40)
                if infinite:
                    return False
                held_a, held_b = 1 + row * product.depth + k, 1 + col * product.depth + k
                args[0], args[1], args[2], steps[7], steps[8] = left, right, part if k else sums, 4 * cols, 4
                sizes[0], sizes[1], sizes[2], sizes[3] = 1, rows, length, cols
                errors = raised_errors()
                call(loop.float32, args, sizes, steps, loop.float32_data)
                set_errors(errors)
                if k:
                    add_singles(sums, part, rows * cols)
            store_sums(loop, sums, out.at + row * out.row + col * out.col, (rows, out.row, cols, out.col))
    return True


@compiled
def multiply(job: Call, product: Product) -> int:
    """Each product of the outer loop. ``product`` has everything but the addresses."""
    loop, rows, depth, cols = job.loop, product.rows, product.depth, product.cols
    if rows * depth * cols < FEWEST:
        return forward_whole(job)
    tally(loop, job.dimensions[0] * rows * depth * cols)
    height, length, width = imin(rows, SIDE), imin(depth, SIDE), imin(cols, SIDE)
    streams = imin(rows, cols) == 1 and product.a.col == 2 and product.b.row == 2 and depth >= LANES
    scratch = (
        0 if streams else malloc(4 * (length * (height + width) + height * width * (1 + (depth > SIDE))))
    )
    for i in range(job.dimensions[0]):
        product.a.at, product.b.at = job.args[0] + i * job.steps[0], job.args[1] + i * job.steps[1]
        product.out.at = job.args[2] + i * job.steps[2]
        if scratch == 0 or not by_blocks(loop, product, scratch):
            by_dots(loop, product)
    free(scratch)
    return 0


def _driver(name: str, sizes: tuple[int, int, int], strides: tuple[int, ...]) -> Any:
    """Given where a gufunc has its rows, depth and columns in ``dimensions``, and its six steps in ``steps``.

    0 stands for an axis that it lacks.
    """
    (rows, depth, cols), (a_row, a_col, b_row, b_col, out_row, out_col) = sizes, strides

    def run(address: int) -> int:
        job, product = as_call(address), new_product()
        sizes, steps = job.dimensions, job.steps
        product.rows, product.cols = sizes[rows] if rows else 1, sizes[cols] if cols else 1
        product.depth = sizes[depth]
        place(product.a, 0, steps[a_row], steps[a_col])
        place(product.b, 0, steps[b_row], steps[b_col])
        place(product.out, 0, steps[out_row], steps[out_col])
        return multiply(job, product)

    run.__name__ = run.__qualname__ = f"run_{name}"
    return compiled(run)


MATRIX_DRIVERS = (
    _driver("matmul", (1, 2, 3), (3, 4, 5, 6, 7, 8)),
    _driver("matvec", (1, 2, 0), (3, 4, 5, 0, 6, 0)),
    _driver("vecmat", (0, 1, 2), (0, 3, 4, 5, 0, 6)),
)
