"""Compiled: the builtin for indexing, whose arguments are ``(x, dim, index[, source[, alpha]])``.

The nest has an element for each one that moves. The indexed operand stands still on ``dim``, and jumps by
the index instead. An operation on slices is one on elements whose index is broadcast.
"""

from typing import Any

from halfcat.cpu.state import LANES
from halfcat.jit.compiler import compiled
from halfcat.jit.system import ceiling, least, most, no_memory, quotient
from halfcat.math.native.call import (
    MAX_ELEMENTS,
    Call,
    as_builtin,
    bind,
    is_in,
    is_number,
    is_out,
    make_target,
    meets_out,
    need,
    open_nest,
    read_axis,
    read_halves,
    read_indices,
    read_number,
    row_major,
    step_of,
)
from halfcat.math.native.grouping import group, new_groups, pack, release
from halfcat.math.native.nest import (
    EVERY,
    FOLDED,
    KEPT,
    SHORT,
    TARGET,
    TASK_ELEMENTS,
    Nest,
    bring,
    new_nest,
    run,
    simplify,
    swap,
    tile,
)
from halfcat.math.native.owners import MOST_PLACES
from halfcat.math.native.picks import INDEX, SOURCE
from halfcat.math.native.pointwise import run_formula
from halfcat.math.native.segments import ONE, sum_segments
from halfcat.math.native.state import (
    ADDING,
    COPY,
    FILLING,
    GATHER,
    GATHERING,
    INDEX_ADD,
    INDEX_FILL,
    ON_SLICES,
    SCATTER_ADD,
    WRAPPING,
)
from halfcat.math.native.totals import SWEEP
from halfcat.plan.build import new_axes
from halfcat.plan.shapes import NO_AXIS
from halfcat.plan.verdicts import ACCEPTED, FAILED, MISFIT, NO_MEMORY, OVERLAP, UNSEEN

#: The slot of the input that a scatter starts from.
BASE = 3
#: What following an index for one element costs, in additions.
PICK_COST = 16
#: Columns in a block whose columns are far apart. Trades calls against the first cache.
STRIDED_COLS = 256
#: Float64 sums that a block of a scatter aims for, along rows and across them, to stay in cache.
BLOCK_SUMS, STRIP_SUMS = 1024, 64 * 1024
#: Strips that a scatter across rows is cut into. Trades threads against long runs of the index.
STRIPS = 4


@compiled
def read_source(job: Call, args: Any, count: int) -> int:
    operation = job.operation
    if is_number(args[3]) and is_in(operation, FILLING):
        return read_number(job, SOURCE, args[3])
    job.numbers[0] = ONE
    verdict = ACCEPTED if count < 5 else read_number(job, 0, args[4]) if is_number(args[4]) else UNSEEN
    return verdict if verdict else read_halves(job, job.views[SOURCE], args[3])


@compiled
def moved_shape(job: Call, axis: int, sizes: Any) -> bool:
    """Find the shape of what moves, and say whether the arguments fit it."""
    x, index, source, operation = job.views[BASE], job.views[INDEX], job.views[SOURCE], job.operation
    slices, elements = is_in(operation, ON_SLICES), 1.0
    has_rows = not is_in(operation, GATHERING) and operation != INDEX_FILL and source.element != 0
    if index.rank != (1 if slices else x.rank) or (has_rows and source.rank != x.rank):
        return False
    for d in range(x.rank):
        sizes[d] = index.sizes[d] if not slices else index.sizes[0] if d == axis else x.sizes[d]
        elements *= sizes[d]
        if d != axis and sizes[d] > x.sizes[d]:
            return False
        if has_rows and (sizes[d] != source.sizes[d] if slices else sizes[d] > source.sizes[d]):
            return False
    return elements < MAX_ELEMENTS and (operation != INDEX_FILL or source.rank == 0)


@compiled
def lay_out(job: Call, nest: Nest, axis: int, sizes: Any) -> None:
    x, index, operation = job.views[BASE], job.views[INDEX], job.operation
    open_nest(nest, x.rank, sizes)
    along, slot = nest.axes[x.rank - 1 - axis], SOURCE if is_in(operation, GATHERING) else TARGET
    bind(nest, TARGET, job.views[TARGET])
    bind(nest, SOURCE, job.views[BASE if is_in(operation, GATHERING) else SOURCE])
    bind(nest, INDEX, index)
    if is_in(operation, ON_SLICES):
        nest.axes[0].steps[INDEX] = 0
        along.steps[INDEX] = step_of(index, 0)
    nest.origin.operands[slot].jump, along.steps[slot] = along.steps[slot], 0
    nest.origin.extent, nest.origin.alpha = x.sizes[axis], job.numbers[0]
    nest.origin.wrap = x.sizes[axis] if is_in(operation, WRAPPING) else 0
    simplify(nest, TARGET if is_in(operation, ON_SLICES) else INDEX)


@compiled
def tile_freely(nest: Nest) -> int:
    """Tile a nest whose elements may move in any order. Returns what one costs."""
    bring(nest, 0, EVERY, 1)
    bring(nest, 1, EVERY, SHORT)
    across, down = nest.axes[0], nest.axes[1]
    whole_rows = across.steps[INDEX] == 0 and across.steps[SOURCE] & ~2 == 0 and across.size > 1
    elements = cols = TASK_ELEMENTS if whole_rows else TASK_ELEMENTS // PICK_COST
    if across.size < SHORT and not whole_rows and down.size > across.size:
        swap(nest, 0, 1)  # the long loop goes inside, in stretches that stay in cache from row to row
        cols = STRIDED_COLS
    tile(nest, cols, elements)
    nest.batch = most(quotient(elements, across.tile * down.tile), 1)
    return 1 + quotient(4 * PICK_COST, across.size) if whole_rows else PICK_COST


@compiled
def has_few_entries(nest: Nest) -> bool:
    """Whether the folded axis, the second, is long, and yet names only a small share of the places."""
    return SHORT <= nest.axes[1].size < least(1 << 32, quotient(nest.origin.extent, SWEEP))


@compiled
def folds_inside(nest: Nest) -> bool:
    """Whether the folded axis, the second, should be a block's columns and not its rows."""
    kept, folded = nest.axes[0], nest.axes[1]
    by_index = kept.steps[INDEX] != 0 and folded.steps[INDEX] != 0
    outer = abs(kept.steps[INDEX]) if by_index else abs(kept.steps[TARGET])
    inner = abs(folded.steps[INDEX]) if by_index else abs(nest.origin.operands[TARGET].jump)
    if kept.size < SHORT and has_few_entries(nest):
        return True
    return kept.size == 1 or (inner < outer and folded.size >= least(kept.size, SHORT))


@compiled
def tile_in_order(nest: Nest, adds: int) -> None:
    """Tile a nest with its kept and folded axes first, so that one block holds all that meets in a place."""
    kept, folded = nest.axes[0], nest.axes[1]
    is_inner, length = folds_inside(nest), nest.origin.extent if adds else folded.size
    # Strips across rows are as wide as leaves a few to share out, and sums that fit the second cache.
    cached = quotient(STRIP_SUMS if adds else 4 * STRIP_SUMS, least(nest.origin.extent, length)) & -LANES
    strip = least(ceiling(kept.size, STRIPS * LANES) * LANES, cached)
    if abs(kept.steps[TARGET]) > 2:
        strip = least(strip, STRIDED_COLS)
    kept.tile = least(
        kept.size, most(quotient(BLOCK_SUMS, length), 1 if is_inner else most(strip, LANES >> 1))
    )
    folded.tile = folded.size
    nest.batch = most(quotient(TASK_ELEMENTS // PICK_COST, kept.tile * folded.size), 1)
    if is_inner:
        swap(nest, 0, 1)


@compiled
def suits_sorting(nest: Nest) -> bool:
    """Whether one index serves whole rows, or names few of very many places."""
    kept, folded = nest.axes[0], nest.axes[1]
    for k in range(nest.rank):
        if k != 1 and nest.axes[k].steps[INDEX]:
            return False
    if kept.size == 1:
        return nest.origin.extent > most(TASK_ELEMENTS, MOST_PLACES * folded.size)
    return kept.steps[TARGET] == 2 and kept.steps[SOURCE] == 2


@compiled
def start_from_input(job: Call, nest: Nest, copy: int, check: int) -> int:
    """Before a scatter: check the index if ``out`` is at stake, and copy the input to the target."""
    x, base = job.views[BASE], new_nest()
    verdict = run(nest, check, 1) if job.out and check else ACCEPTED
    if verdict != ACCEPTED or is_in(job.operation, GATHERING) or is_out(job, x):
        return verdict
    open_nest(base, x.rank, x.sizes)
    bind(base, TARGET, job.views[TARGET])
    bind(base, SOURCE, x)
    return run_formula(base, copy, 1)


@compiled
def add_indexed(job: Call, nest: Nest, copy: int, check: int) -> int:
    groups, folded = new_groups(), nest.axes[1]
    given = groups.lists[1]
    groups.rank, groups.sizes[0], groups.lists[0].count = 1, nest.origin.extent, 0
    given.address, given.count = nest.origin.operands[INDEX].at, folded.size
    given.entry_step = folded.steps[INDEX]
    sorts = suits_sorting(nest) and pack(groups)
    owned = has_few_entries(nest) and folds_inside(nest)
    verdict = need(job, INDEX_ADD, nest.axes[0].size == 1) if sorts else need(job, SCATTER_ADD, owned)
    if verdict != ACCEPTED:
        return verdict
    if sorts:
        groups.wrap = nest.origin.wrap
        nest.origin.operands[TARGET].row, nest.origin.operands[SOURCE].jump = 0, folded.steps[SOURCE]
        verdict = group(groups, 0)
        verdict = verdict if verdict else start_from_input(job, nest, copy, 0)
        verdict = verdict if verdict else sum_segments(nest, groups, job.kernel.main)
        release(groups)
        return verdict
    tile_in_order(nest, 1)
    verdict = start_from_input(job, nest, copy, check)
    verdict = verdict if verdict else run(nest, job.kernel.main, 2 * PICK_COST)
    if verdict & NO_MEMORY == NO_MEMORY and job.out:  # too late to try again
        no_memory()
        return FAILED
    return verdict


@compiled
def indexed(job: Call, args: Any, count: int) -> int:
    x, operation, nest, sizes = job.views[BASE], job.operation, new_nest(), new_axes()
    gathers, verdict = is_in(operation, GATHERING), read_halves(job, x, args[0])
    verdict = verdict if verdict else read_indices(job, job.views[INDEX], args[2])
    verdict = verdict if verdict or gathers else read_source(job, args, count)
    if verdict != ACCEPTED:
        return verdict
    axis = read_axis(args[1], x.rank)
    if axis == NO_AXIS or not moved_shape(job, axis, sizes):
        return MISFIT
    verdict = ACCEPTED if gathers else need(job, COPY, 0)
    copy = 0 if verdict or gathers else job.kernel.main
    verdict = verdict if verdict else need(job, GATHER, 0)
    if verdict == ACCEPTED:
        shape = sizes if gathers else x.sizes
        verdict = make_target(job, job.element, x.rank, shape, row_major(new_axes(), x.rank))
    if verdict != ACCEPTED:
        return verdict
    for slot in range(INDEX if gathers else SOURCE, BASE + 1):
        in_place = slot == BASE and not gathers and is_out(job, x)
        if meets_out(job, job.views[slot]) and not in_place:
            return OVERLAP

    move, check, cost = job.kernel.main, job.kernel.second, PICK_COST
    lay_out(job, nest, axis, sizes)
    # Threads that fill single elements would take cache lines from each other.
    if gathers or (
        operation == INDEX_FILL and nest.rank > 1 and abs(nest.origin.operands[TARGET].jump) > 2 * SHORT
    ):
        cost = tile_freely(nest)
    else:
        bring(nest, 0, KEPT, SHORT)
        bring(nest, 1, FOLDED, 1)
        if is_in(operation, ADDING):
            return add_indexed(job, nest, copy, check)
        tile_in_order(nest, 0)
    verdict = start_from_input(job, nest, copy, check)
    return verdict if verdict else run(nest, move, cost)


def indexed_unit() -> list[Any]:
    return [as_builtin(indexed)]
