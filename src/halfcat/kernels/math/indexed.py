"""Compiled: the builtin for indexing, whose arguments are ``(x, dim, index[, source[, alpha]])``.

The iterator runs over the elements that are gathered or scattered. On ``dim``, the indexed operand has step
0, and its stride there is the ``jump`` that multiplies the index. An operation on slices is one on elements
whose index is broadcast.
"""

from typing import Any

from halfcat.core.build import first_difference, first_excess, new_axes
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import FAILED, NO_MEMORY, OK, OVERLAP, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of
from halfcat.jit.system import ceil_div, imax, imin, no_memory, udiv
from halfcat.kernels.math.buckets import BUCKET_BYTES
from halfcat.kernels.math.call import (
    MAX_ELEMENTS,
    NUMBER,
    Call,
    as_builtin,
    bind,
    is_number,
    is_out,
    make_target,
    meets_out,
    need,
    open_iterator,
    read_axis,
    read_halves,
    read_indices,
    read_number,
    row_major,
    step_of,
)
from halfcat.kernels.math.gather_scatter import INDEX, SOURCE
from halfcat.kernels.math.grouping import group, new_groups, pack, release
from halfcat.kernels.math.iterator import (
    EVERY,
    KEPT,
    REDUCED,
    SHORT,
    TARGET,
    TASK_ELEMENTS,
    TensorIterator,
    bring,
    count_cells,
    new_iterator,
    run,
    simplify,
    swap,
    tile,
)
from halfcat.kernels.math.pointwise import run_formula
from halfcat.kernels.math.scatter_add import SWEEP
from halfcat.kernels.math.segments import ONE, sum_segments
from halfcat.kernels.math.state import (
    ACCUMULATES,
    COPY_INPUT,
    DENSE_TOTALS,
    GATHERS,
    MOVE,
    ON_SLICES,
    SORTED_ROWS,
    TAKES_NUMBER,
    WRAPS,
)
from halfcat.kernels.simd.vectors import LANES

#: The slot of the input that a scatter starts from.
BASE = 3
#: What following an index for one element costs, in additions.
PICK_COST = 16
#: Columns in a block whose columns are far apart. Trades calls against room in L1.
STRIDED_COLS = 256
#: Float64 sums that a block of a scatter aims for, along rows and across them, to stay in cache.
BLOCK_SUMS, STRIP_SUMS = 1024, 64 * 1024
#: Strips that a scatter across rows is cut into. Trades threads against long runs of the index.
STRIPS = 4


@compiled
def read_source(job: Call, args: Any, count: int) -> int:
    if is_number(args[3]) and job.flags & TAKES_NUMBER:
        return read_number(job, SOURCE, args[3])
    job.numbers[0] = ONE
    status = OK if count < 5 else read_number(job, 0, args[4]) if is_number(args[4]) else UNSUPPORTED
    return status if status else read_halves(job, job.views[SOURCE], args[3])


@compiled
def fills_slices(job: Call) -> bool:
    return job.flags & (ON_SLICES | TAKES_NUMBER) == ON_SLICES | TAKES_NUMBER


@compiled
def moved_shape(job: Call, axis: int, sizes: Any) -> bool:
    """Set ``sizes`` to the shape that is gathered or scattered. False if the arguments do not fit it."""
    x, index, source, elements = job.views[BASE], job.views[INDEX], job.views[SOURCE], 1.0
    slices = job.flags & ON_SLICES
    if index.rank != (1 if slices else x.rank):
        return False
    for d in range(x.rank):
        sizes[d] = index.sizes[d] if not slices else index.sizes[0] if d == axis else x.sizes[d]
        elements *= sizes[d]
    if elements >= MAX_ELEMENTS or first_excess(sizes, x.sizes, x.rank, axis) != NO_AXIS:
        return False
    if job.flags & GATHERS or source.dtype_code == NUMBER:
        return True
    if fills_slices(job) or source.rank != x.rank:
        return fills_slices(job) and source.rank == 0
    if slices:
        return first_difference(sizes, source.sizes, x.rank, NO_AXIS) == NO_AXIS
    return first_excess(sizes, source.sizes, x.rank, NO_AXIS) == NO_AXIS


@compiled
def lay_out(job: Call, iterator: TensorIterator, axis: int, sizes: Any) -> None:
    x, index = job.views[BASE], job.views[INDEX]
    open_iterator(iterator, x.rank, sizes)
    along, slot = iterator.axes[x.rank - 1 - axis], SOURCE if job.flags & GATHERS else TARGET
    bind(iterator, TARGET, job.views[TARGET])
    bind(iterator, SOURCE, job.views[BASE if job.flags & GATHERS else SOURCE])
    bind(iterator, INDEX, index)
    if job.flags & ON_SLICES:
        iterator.axes[0].steps[INDEX] = 0
        along.steps[INDEX] = step_of(index, 0)
    iterator.origin.operands[slot].jump, along.steps[slot] = along.steps[slot], 0
    iterator.origin.extent, iterator.origin.alpha = x.sizes[axis], job.numbers[0]
    iterator.origin.wrap = x.sizes[axis] if job.flags & WRAPS else 0
    simplify(iterator, TARGET if job.flags & ON_SLICES else INDEX)


@compiled
def tile_freely(iterator: TensorIterator) -> int:
    """Tile an iterator whose elements may move in any order. Returns what one costs."""
    bring(iterator, 0, EVERY, 1)
    bring(iterator, 1, EVERY, SHORT)
    across, down = iterator.axes[0], iterator.axes[1]
    whole_rows = across.steps[INDEX] == 0 and across.steps[SOURCE] & ~2 == 0 and across.size > 1
    elements = cols = TASK_ELEMENTS if whole_rows else TASK_ELEMENTS // PICK_COST
    if across.size < SHORT and not whole_rows and down.size > across.size:
        swap(iterator, 0, 1)  # the long axis becomes the inner loop, tiled to stay in cache
        cols = STRIDED_COLS
    tile(iterator, cols, elements)
    iterator.batch = imax(udiv(elements, across.tile * down.tile), 1)
    return 1 + udiv(4 * PICK_COST, across.size) if whole_rows else PICK_COST


@compiled
def has_wide_slices(iterator: TensorIterator) -> bool:
    """If not, a fill is tiled as a scatter is, or threads would share cache lines.

    They share few if there is a further axis to divide among them.
    """
    jump = abs(iterator.origin.operands[TARGET].jump)
    return iterator.rank > 1 and jump > (SHORT if iterator.rank > 2 else 2 * SHORT)


@compiled
def reduces_inside(iterator: TensorIterator) -> bool:
    """Whether the reduced axis, the second, should be a block's columns and not its rows."""
    kept, reduced = iterator.axes[0], iterator.axes[1]
    by_index = kept.steps[INDEX] != 0 and reduced.steps[INDEX] != 0
    outer = abs(kept.steps[INDEX]) if by_index else abs(kept.steps[TARGET])
    inner = abs(reduced.steps[INDEX]) if by_index else abs(iterator.origin.operands[TARGET].jump)
    return kept.size == 1 or (inner < outer and reduced.size >= imin(kept.size, SHORT))


@compiled
def tile_in_order(iterator: TensorIterator, adds: int) -> None:
    """Tile the first two axes, kept and reduced, so that one block holds all the writes to a place."""
    kept, reduced = iterator.axes[0], iterator.axes[1]
    is_inner, length = reduces_inside(iterator), iterator.origin.extent if adds else reduced.size
    # A strip of columns is narrow enough that there are STRIPS of them, and that its sums fit in L2.
    cached = udiv(STRIP_SUMS if adds else 4 * STRIP_SUMS, imin(iterator.origin.extent, length)) & -LANES
    strip = imin(ceil_div(kept.size, STRIPS * LANES) * LANES, cached)
    if abs(kept.steps[TARGET]) > 2:
        strip = imin(strip, STRIDED_COLS)
    places = BUCKET_BYTES >> 2 if adds and length > SWEEP * reduced.size else BLOCK_SUMS
    kept.tile = imin(kept.size, imax(udiv(places, length), 1 if is_inner else imax(strip, LANES >> 1)))
    reduced.tile = reduced.size
    iterator.batch = imax(udiv(TASK_ELEMENTS // PICK_COST, kept.tile * reduced.size), 1)
    if is_inner:
        swap(iterator, 0, 1)


@compiled
def suits_sorting(iterator: TensorIterator) -> bool:
    """Whether one index serves whole rows."""
    kept = iterator.axes[0]
    for k in range(iterator.rank):
        if k != 1 and iterator.axes[k].steps[INDEX]:
            return False
    return kept.size > 1 and kept.steps[TARGET] == 2 and kept.steps[SOURCE] == 2


@compiled
def start_from_input(job: Call, iterator: TensorIterator, copy: int, check: int) -> int:
    """Before a scatter, copy the input to the target. ``out`` must survive a bad index, so check first."""
    x, base = job.views[BASE], new_iterator()
    status = run(iterator, check, 1) if job.out and check else OK
    if status != OK or job.flags & GATHERS or is_out(job, x):
        return status
    open_iterator(base, x.rank, x.sizes)
    bind(base, TARGET, job.views[TARGET])
    bind(base, SOURCE, x)
    return run_formula(base, copy, 1)


@compiled
def add_indexed(job: Call, iterator: TensorIterator, copy: int, check: int) -> int:
    groups, reduced = new_groups(), iterator.axes[1]
    given = groups.lists[1]
    groups.rank, groups.sizes[0], groups.lists[0].count = 1, iterator.origin.extent, 0
    given.address, given.count = iterator.origin.operands[INDEX].at, reduced.size
    given.entry_step = reduced.steps[INDEX]
    sorts = suits_sorting(iterator) and pack(groups)
    status = need(job, SORTED_ROWS if sorts else DENSE_TOTALS)
    if status != OK:
        return status
    if sorts:
        groups.wrap = iterator.origin.wrap
        iterator.origin.operands[TARGET].row, iterator.origin.operands[SOURCE].jump = 0, reduced.steps[SOURCE]
        status = group(groups, 0)
        status = status if status else start_from_input(job, iterator, copy, 0)
        status = status if status else sum_segments(iterator, groups, job.kernel.main)
        release(groups)
        return status
    tile_in_order(iterator, 1)
    iterator.origin.helpers = address_of(job.kernel) if count_cells(iterator, EVERY) == 1 else 0
    status = start_from_input(job, iterator, copy, check)
    status = status if status else run(iterator, job.kernel.main, 2 * PICK_COST)
    if status & NO_MEMORY == NO_MEMORY and job.out:  # `out` is partly written, so no retry
        no_memory()
        return FAILED
    return status


@compiled
def indexed(job: Call, args: Any, count: int) -> int:
    x, iterator, sizes = job.views[BASE], new_iterator(), new_axes()
    gathers, status = job.flags & GATHERS != 0, read_halves(job, x, args[0])
    status = status if status else read_indices(job, job.views[INDEX], args[2])
    status = status if status or gathers else read_source(job, args, count)
    if status != OK:
        return status
    axis = read_axis(args[1], x.rank)
    if axis == NO_AXIS or not moved_shape(job, axis, sizes):
        return SHAPE_MISMATCH
    status = OK if gathers else need(job, COPY_INPUT)
    copy = 0 if status or gathers else job.kernel.main
    status = status if status else need(job, MOVE)
    if status == OK:
        shape = sizes if gathers else x.sizes
        status = make_target(job, job.dtype_code, x.rank, shape, row_major(new_axes(), x.rank))
    if status != OK:
        return status
    for slot in range(INDEX if gathers else SOURCE, BASE + 1):
        in_place = slot == BASE and not gathers and is_out(job, x)
        if meets_out(job, job.views[slot]) and not in_place:
            return OVERLAP

    move, check, cost = job.kernel.main, job.kernel.second, PICK_COST
    lay_out(job, iterator, axis, sizes)
    if gathers or (fills_slices(job) and has_wide_slices(iterator)):
        cost = tile_freely(iterator)
    else:
        bring(iterator, 0, KEPT, SHORT)
        bring(iterator, 1, REDUCED, 1)
        if job.flags & ACCUMULATES:
            return add_indexed(job, iterator, copy, check)
        tile_in_order(iterator, 0)
    status = start_from_input(job, iterator, copy, check)
    return status if status else run(iterator, move, cost)


def indexed_unit() -> list[Any]:
    return [as_builtin(indexed)]
