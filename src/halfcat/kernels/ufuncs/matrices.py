"""Compiled: float16 matrix products, in widened blocks for NumPy's float32 loop, which calls BLAS.

A matrix times one vector is limited by memory, so ``products`` reads it once, as halves.
"""

from ctypes import Structure, c_int64
from typing import Any

from llvmlite import ir

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, primitive
from halfcat.jit.system import call, free, imax, imin, malloc, udiv
from halfcat.kernels.simd.lanes import spans
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    LANES,
    floats,
    integers,
)
from halfcat.kernels.ufuncs.calls import (
    Call,
    as_call,
    forward_whole,
    raised_errors,
    set_errors,
    tally,
)
from halfcat.kernels.ufuncs.products import Matrix, convert_block, new_dots, place, run_dots, store_sums
from halfcat.kernels.ufuncs.reductions import INT
from halfcat.kernels.ufuncs.state import Loop

#: The side of a widened block. Trades BLAS's efficiency against memory: 16 MB at most.
SIDE = 1024
#: The blocks of a thin product are made taller until they hold this many elements, so that BLAS uses threads.
THIN_BLOCK = 1 << 18
#: Fewer multiplications than this in one product go to NumPy's loop.
FEWEST = 64


class Shape(Structure):
    """Of ``a @ b``, where ``a`` is ``rows`` by ``depth`` and ``b`` is ``depth`` by ``cols``."""

    _fields_ = words("rows", "depth", "cols")


class Steps(Structure):
    _fields_ = words("row", "col")


class Product(Structure):
    _fields_ = (
        ("a", Matrix),
        ("b", Matrix),
        ("out", Matrix),
        *words("rows", "depth", "cols"),
        ("block", Shape),
    )


class Float32Call(Structure):
    """The ``args``, ``dimensions`` and ``steps`` of NumPy's matmul loop, which start at these comments."""

    _fields_ = (
        *words("a", "b", "out"),  # args
        ("batch", c_int64 * 1),  # dimensions
        ("shape", Shape),
        ("batch_steps", c_int64 * 3),  # steps
        *((name, Steps) for name in ("a_steps", "b_steps", "out_steps")),
    )


new_product, new_float32_call = on_stack(Product), on_stack(Float32Call)


@primitive
def add_singles(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    for span in spans(builder, count):
        sums = builder.fadd(
            *(builder.bitcast(span.load(row, INT), floats(LANES)) for row in (target, source))
        )
        span.store(target, builder.bitcast(sums, integers(4, LANES)))


@compiled
def by_dots(loop: Loop, product: Product) -> None:
    """The longer side of the result is shared among threads."""
    a, b, out, dots = product.a, product.b, product.out, new_dots()
    dots.depth = product.depth
    for i in range(imin(product.rows, product.cols)):
        if product.rows > product.cols:
            place(dots.a, a.at, a.row, a.col)
            place(dots.b, b.at + i * b.col, 0, b.row)
            dots.out, dots.out_step = out.at + i * out.col, out.row
        else:
            place(dots.a, b.at, b.col, b.row)
            place(dots.b, a.at + i * a.row, 0, a.col)
            dots.out, dots.out_step = out.at + i * out.row, out.col
        run_dots(loop, dots, imax(product.rows, product.cols))


@compiled
def is_matrix_times_vector(product: Product) -> bool:
    """Whether the result is a vector, and the kernels can read the matrix in whole vectors as it lies."""
    a, b, rows, cols = product.a, product.b, product.rows, product.cols
    along = a.col == 2 and b.row == 2 and product.depth >= LANES
    across = (a.row == 2 and rows >= LANES) or (b.col == 2 and cols >= LANES)
    return imin(rows, cols) == 1 and (along or across)


@compiled
def widen_block(
    loop: Loop, singles: int, steps: Steps, matrix: Matrix, box: tuple[int, int, int, int]
) -> int:
    """The block keeps its memory order, and ``steps`` is set to it. Nonzero if it holds an infinity."""
    row, col, rows, cols = box
    upright = cols > 1 and (rows == 1 or abs(matrix.col) <= abs(matrix.row))
    steps.row, steps.col = (4 * cols, 4) if upright else (4, 4 * rows)
    shape = (rows, matrix.row, cols, matrix.col) if upright else (cols, matrix.col, rows, matrix.row)
    return convert_block(
        loop.kernels.widen, True, singles, matrix.at + row * matrix.row + col * matrix.col, shape
    )


@compiled
def aligned(address: int) -> int:
    return address + CACHE_LINE - 1 & -CACHE_LINE


@compiled
def by_blocks(loop: Loop, product: Product, scratch: int) -> bool:
    """False if an operand holds an infinity, for which BLAS loses some flags and invents others."""
    out, block, wide = product.out, product.block, new_float32_call()
    wide.batch_steps[0] = wide.batch_steps[1] = wide.batch_steps[2] = 0
    wide.a = aligned(scratch)
    wide.b = aligned(wide.a + 4 * block.rows * block.depth)
    sums = aligned(wide.b + 4 * block.depth * block.cols)
    further_sums, deep = aligned(sums + 4 * block.rows * block.cols), product.depth > block.depth
    for col in range(0, product.cols, block.cols):
        for row in range(0, product.rows, block.rows):
            rows, cols = imin(block.rows, product.rows - row), imin(block.cols, product.cols - col)
            for k in range(0, product.depth, block.depth):
                depth, infinite = imin(block.depth, product.depth - k), 0
                if deep or col == 0 or product.rows > block.rows:  # or else the block is still there
                    infinite |= widen_block(loop, wide.a, wide.a_steps, product.a, (row, k, rows, depth))
                if deep or row == 0:
                    infinite |= widen_block(loop, wide.b, wide.b_steps, product.b, (k, col, depth, cols))
                if infinite:
                    return False
                wide.out, wide.out_steps.row, wide.out_steps.col = further_sums if k else sums, 4 * cols, 4
                wide.batch[0], wide.shape.rows, wide.shape.depth, wide.shape.cols = 1, rows, depth, cols
                errors = raised_errors()
                call(loop.float32, wide, wide.batch, wide.batch_steps, loop.float32_data)
                set_errors(errors)
                if k:
                    add_singles(sums, further_sums, rows * cols)
            store_sums(loop, sums, out.at + row * out.row + col * out.col, (rows, out.row, cols, out.col))
    return True


@compiled
def multiply(job: Call, product: Product) -> int:
    """Each product of the outer loop. ``product`` has everything but the addresses."""
    loop, block, work = job.loop, product.block, product.rows * product.depth * product.cols
    if work < FEWEST:
        return forward_whole(job)
    tally(loop, job.dimensions[0] * work)
    block.depth, block.cols = imin(product.depth, SIDE), imin(product.cols, SIDE)
    block.rows = imin(product.rows, imax(SIDE, udiv(THIN_BLOCK, block.depth + block.cols)))
    singles = block.depth * (block.rows + block.cols) + block.rows * block.cols * (1 + (product.depth > SIDE))
    scratch = 0 if is_matrix_times_vector(product) else malloc(4 * singles + 4 * CACHE_LINE)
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

    return compiled(run, f"run_{name}")


DRIVERS = (
    _driver("matmul", (1, 2, 3), (3, 4, 5, 6, 7, 8)),
    _driver("matvec", (1, 2, 0), (3, 4, 5, 0, 6, 0)),
    _driver("vecmat", (0, 1, 2), (0, 3, 4, 5, 0, 6)),
)
