"""Compiled: chooses the kernel for a layout of a simplified table, and the two axes that it loops over."""

from typing import Any

from halfcat.core.build import has_one_layout, kind_of
from halfcat.core.status import TINY_BYTES
from halfcat.core.table import WIDTH_MASK, PieceLayout
from halfcat.jit.compiler import compiled
from halfcat.jit.system import floor_power_of_two, imax, imin, symbol, udiv
from halfcat.kernels.cpu.state import (
    CONVERT,
    DEINTERLEAVE,
    FAMILY_MASK,
    FIRST,
    FOURTH,
    INTERLEAVE,
    LINE,
    PACKED_NEITHER,
    PACKED_SOURCE,
    PACKED_TARGET,
    RUNS,
    SECOND,
    STEP_BIAS,
    THIRD,
    TRANSPOSE,
    Job,
    Kernels,
)
from halfcat.kernels.simd.vectors import CACHE_LINE, LANES, SHUFFLE_BYTES

#: The most short rows or columns that are shuffled as one packed stream.
MAX_PACKED = 8
#: The side of a square transposed in registers. A larger one spills them.
SQUARE_BYTES = 32
#: A block with this many rows, or bytes, is worth a kernel's call. Rows further out scatter accesses.
ENOUGH_ROWS, ENOUGH_BYTES = 16, 256

#: A crossed block with fewer elements is not worth a call. It takes four times as many if it is cast.
ENOUGH_ELEMENTS = 48
#: Bytes that a tile should hold along a piece's fastest axis, when the whole's is another.
THICK_BYTES = 256
#: Tiny calls load the kernel that they lack once they have copied this much without it.
GENERIC_BYTES = 1024 * 1024

# How a layout is copied: along contiguous rows, along strided ones, or across the source's fastest axis.
CONTIGUOUS, STRIDED, CROSSED = range(3)

the_kernels = symbol("halfcat_kernels", Kernels)


@compiled
def is_lane(width: int) -> bool:
    """Whether vectors have lanes of this width."""
    return width <= 8 and width & width - 1 == 0


@compiled
def move_key(
    family: int,
    width: int,
    rows: int,
    cols: int,
    target_row: int,
    target_col: int,
    source_row: int,
    source_col: int,
) -> int:
    """The best kernel for a block that is not cast. ``family`` is that of its transposition, if it is one."""
    if target_col != width or not is_lane(width):
        return RUNS
    if source_row == width and (source_col != width or family != TRANSPOSE) and imin(rows, cols) > 1:
        lanes = udiv(CACHE_LINE, width)
        height = imin(floor_power_of_two(rows), udiv(SQUARE_BYTES, width))
        breadth = imin(floor_power_of_two(cols), udiv(SQUARE_BYTES, width))
        packed = PACKED_NEITHER
        if target_row % CACHE_LINE == 0 and cols >= lanes:  # whole lines, which can be streamed
            height, breadth = imin(height, imin(udiv(SHUFFLE_BYTES, width), ENOUGH_ROWS)), lanes
        if cols <= MAX_PACKED and target_row == cols * width and rows >= lanes:
            height, breadth, packed = lanes, cols, PACKED_TARGET
        elif rows <= MAX_PACKED and source_col == rows * width and cols >= lanes:
            height, breadth, packed = rows, lanes, PACKED_SOURCE
        if (source_col != 0 or family != TRANSPOSE or cols < LANES) and height * breadth >= 8:
            return family + width * FIRST + height * SECOND + breadth * THIRD + packed * FOURTH
    for step in range(-1, 5):
        if source_col == step * width and step != 1 and cols >= LANES:
            return LINE + width * FIRST + (step + STEP_BIAS) * SECOND
    return RUNS


@compiled
def kernel_at(key: int) -> int:
    """The address of a kernel, or minus its key if it is not loaded."""
    kernels = the_kernels()
    for i in range(kernels.count):
        if kernels.keys[i] == key:
            return kernels.addresses[i]
    return -key


@compiled
def use_generic_kernel(nbytes: int) -> bool:
    """Whether a call of this size should do without a kernel that is not loaded."""
    the_kernels().generic_bytes += nbytes
    return nbytes < TINY_BYTES and the_kernels().generic_bytes < GENERIC_BYTES


@compiled
def thicken(job: Job, d: int, size: int) -> None:
    width = job.table.whole.dtype_code & WIDTH_MASK
    # Wide elements use up their cache lines anyway. From memory, they still gain by being read in order.
    thickness = udiv(THICK_BYTES, width) if width <= 16 else ENOUGH_ROWS * job.distant
    job.tile[d] = imax(job.tile[d], imin(size, thickness))


@compiled
def longest_axis(dims: Any, rank: int, taken: int) -> int:
    """The innermost of the longest, other than ``taken``."""
    best = rank
    for d in range(rank):
        if d != taken and dims[d].size >= imax(dims[best].size, 2):
            best = d
    return best


@compiled
def choose_axes(job: Job, layout: PieceLayout, target: Any, source: Any) -> bool:
    """Set the layout's rows and columns, and say whether the source's fastest axis is not the target's.

    Columns follow the target's fastest axis. Rows follow the source's, if that is another, and otherwise
    the innermost axis that is long enough.
    """
    rank, dims, width = job.table.rank, layout.dims, job.table.whole.dtype_code & WIDTH_MASK
    cols = rows = rank
    for d in range(rank):
        if dims[d].size > 1 and (cols == rank or abs(target[d].stride) < abs(target[cols].stride)):
            cols = d
    fastest = cols
    for d in range(rank):
        if dims[d].size > 1 and d != cols:
            size = dims[d].size
            if size >= imin(dims[rows].size, ENOUGH_ROWS) or size * dims[cols].size * width >= ENOUGH_BYTES:
                rows = d
            if 0 < abs(source[d].stride) < abs(source[fastest].stride):
                fastest = d
    crossed, enough = (
        fastest != cols,
        ENOUGH_ELEMENTS << 2 * (layout.dtype_code != job.table.whole.dtype_code),
    )
    if crossed:
        rows = fastest
        for d in (rows, cols):
            thicken(job, d, dims[d].size)
        if dims[rows].size * dims[cols].size < enough:  # long loops over single elements beat tiny blocks
            rows = longest_axis(dims, rank, cols)
            if dims[rows].size * dims[cols].size < enough:
                cols = longest_axis(dims, rank, rows)
            for d in (rows, cols):
                thicken(job, d, dims[d].size)
    layout.rows, layout.cols = rows, cols
    return crossed


@compiled
def choose_kernel(job: Job, layout: PieceLayout) -> int:
    """Fill in the layout's kernels and axes, and say how it is copied. A missing kernel is left negative."""
    table, dims = job.table, layout.dims
    rank, axis, whole = table.rank, table.axis, table.whole.dims
    width, source_width = table.whole.dtype_code & WIDTH_MASK, layout.dtype_code & WIDTH_MASK
    target, source = (dims, whole) if table.cut else (whole, dims)
    crossed = choose_axes(job, layout, target, source)
    rows, cols, layout.gather, layout.scatter = layout.rows, layout.cols, 0, 0
    height, breadth, target_col = dims[rows].size, dims[cols].size, target[cols].stride
    source_row, source_col = source[rows].stride, source[cols].stride
    contiguous = target_col == width and source_col == source_width
    access = CROSSED if crossed else CONTIGUOUS if contiguous else STRIDED

    if layout.dtype_code != table.whole.dtype_code:
        kind, target_kind = kind_of(layout.dtype_code), kind_of(table.whole.dtype_code)
        layout.kernel = kernel_at(CONVERT + kind * FIRST + target_kind * SECOND + job.like_numpy * THIRD)
        if access != CONTIGUOUS or (breadth < LANES and rows != rank):
            # Staged: gathered into contiguous scratch, cast there, and scattered.
            dense = breadth * source_width
            key = move_key(
                TRANSPOSE, source_width, height, breadth, dense, source_width, source_row, source_col
            )
            layout.gather, layout.scatter = kernel_at(key), kernel_at(RUNS)
        return access

    if has_one_layout(table) and 0 < axis == rank - 1 and table.count == whole[axis].size:
        # Like pieces, each one element of the last axis, are the lines of one transposition.
        line, step, across = dims[axis - 1], whole[axis - 1].stride, whole[axis].stride
        if table.cut:
            key = move_key(DEINTERLEAVE, width, table.count, line.size, 0, line.stride, across, step)
        else:
            key = move_key(INTERLEAVE, width, line.size, table.count, step, across, line.stride, width)
        layout.kernel = kernel_at(key)
        if key & FAMILY_MASK >= INTERLEAVE and (
            layout.kernel > 0 or not (job.skip_jit and use_generic_kernel(job.bytes))
        ):
            layout.rows, layout.cols = (axis, axis - 1) if table.cut else (axis - 1, axis)
            job.interleaved = 1
            for d in (axis - 1, axis):
                thicken(job, d, whole[d].size)
            return CROSSED
    key = move_key(TRANSPOSE, width, height, breadth, target[rows].stride, target_col, source_row, source_col)
    layout.kernel = kernel_at(key)
    if layout.kernel < 0 and job.skip_jit and use_generic_kernel(job.bytes):
        layout.kernel = kernel_at(RUNS)
    return access
