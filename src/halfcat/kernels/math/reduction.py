"""Compiled: the builtin for reductions, whose arguments are ``(x, dims, keepdim)``, or ``(x, y)`` for dot.

A task owns some of the results and keeps their totals on its stack. Where the results are too few to
share out, the reduced axes are cut into parts, as many as the shape says whatever the threads.
"""

from ctypes import POINTER, Structure, c_int64
from typing import Any

from halfcat.core.build import new_axes
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import NO_MEMORY, OK, OVERLAP, SHAPE_MISMATCH
from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import as_object, as_tuple, call, ceil_div, imax, imin, memset, none, symbol, udiv
from halfcat.kernels.math.call import (
    MAX_ELEMENTS,
    Call,
    as_builtin,
    bind,
    bool_type,
    make_target,
    meets_out,
    need,
    open_iterator,
    read_axis,
    read_halves,
    row_major,
    step_of,
    true,
)
from halfcat.kernels.math.iterator import (
    KEPT,
    REDUCED,
    SHORT,
    STAGED_ELEMENTS,
    TARGET,
    TASK_ELEMENTS,
    LoopBlock,
    TensorIterator,
    allocate_scratch,
    bring,
    choose_movers,
    copy_strided,
    count_cells,
    free_scratch,
    locate,
    new_block,
    new_iterator,
    new_stage,
    run_parallel,
    simplify,
    stage,
    swap,
    tile,
)
from halfcat.kernels.math.state import AVERAGES
from halfcat.kernels.simd.vectors import LANES

#: Results that a task totals at once. Trades long runs of the input against totals that stay in cache.
TOTALS = 2048
#: Tasks that are enough to share out evenly.
ENOUGH_TASKS = 64


class Plan(Structure):
    _fields_ = (
        ("iterator", POINTER(TensorIterator)),
        *words("along"),  # nonzero if a block's columns are reduced and its rows kept, 0 for the reverse
        *words("finish", "divisor"),
        *words("reduced"),  # blocks for each kept cell
        *words("parts", "partials", "gap"),  # with several parts, each task leaves `gap` bytes of totals
    )


new_plan, as_plan, new_totals = on_stack(Plan), pointer_to(Plan), on_stack(c_int64, TOTALS)
tuple_type, the_task = symbol("PyTuple_Type"), symbol("halfcat_reduce_task")


@compiled
def write_results(plan: Plan, cell: LoopBlock, totals: int) -> None:
    target, room = cell.operands[TARGET], address_of(new_totals())
    count, step = (cell.rows, target.row) if plan.along else (cell.cols, target.col)
    call(plan.finish, target.at if step == 2 else room, count, plan.divisor, totals, plan.parts, plan.gap)
    if step != 2:
        copy_strided(target.at, room, count, step, 2)


@compiled
def reduce_task(address: int, task: int) -> int:
    plan, cell, block, room = as_plan(address), new_block(), new_block(), address_of(new_stage())
    iterator, totals, part = plan.iterator, address_of(new_totals()), 0
    first, end = task * iterator.batch, imin((task + 1) * iterator.batch, iterator.cells)
    if plan.parts > 1:
        part, first = udiv(task, iterator.cells), task % iterator.cells
        end, totals = first + 1, plan.partials + (first * plan.parts + part) * plan.gap
    for kept in range(first, end):
        locate(iterator, iterator.origin, cell, kept, KEPT)
        memset(totals, 0, plan.gap)
        for i in range(udiv(plan.reduced * part, plan.parts), udiv(plan.reduced * (part + 1), plan.parts)):
            locate(iterator, cell, block, i, REDUCED)
            if iterator.staged:
                stage(iterator, block, room)
            call(iterator.kernel, block, totals)
        if plan.parts == 1:
            write_results(plan, cell, totals)
    return 0


@compiled
def is_nearer(step: int, other: int) -> bool:
    """Whether one step keeps closer in memory than another. One that stays in place counts as far."""
    return other == 0 or 0 < abs(step) < abs(other)


@compiled
def run_reduction(job: Call, iterator: TensorIterator, inputs: int, divisor: int) -> int:
    plan = new_plan()
    simplify(iterator, 1)
    bring(iterator, 0, KEPT, SHORT)
    bring(iterator, 1, REDUCED, SHORT)
    kept, reduced = iterator.axes[0], iterator.axes[1]
    narrow = kept.size < SHORT and reduced.size >= LANES  # which would leave most lanes empty
    along = (
        kept.size == 1 or narrow or (reduced.size >= SHORT and not is_nearer(kept.steps[1], reduced.steps[1]))
    )
    sharing = kept.size if narrow and is_nearer(kept.steps[1], reduced.steps[1]) else 1
    if along:
        swap(iterator, 0, 1)
        kept = iterator.axes[1]
    for slot in range(1, inputs + 1):
        iterator.staged |= (iterator.axes[0].steps[slot] != 2 and iterator.axes[0].size > 1) << slot
    elements = STAGED_ELEMENTS if iterator.staged else TASK_ELEMENTS
    tile(iterator, udiv(elements, sharing) & -LANES if along else imin(TOTALS, elements >> 4), elements)
    kept.tile = imin(kept.tile, TOTALS)
    missing = choose_movers(iterator)
    if missing:
        return missing

    iterator.kernel, iterator.cells = (
        job.kernel.main if along else job.kernel.second,
        count_cells(iterator, KEPT),
    )
    iterator.batch = imax(udiv(TASK_ELEMENTS * iterator.cells, iterator.elements), 1)
    plan.iterator, plan.along, plan.finish, plan.divisor = (
        address_of(iterator),
        along,
        job.kernel.third,
        divisor,
    )
    plan.reduced, plan.gap = count_cells(iterator, REDUCED), 8 * (kept.tile + LANES - 1 & -LANES)
    tasks = imin(ENOUGH_TASKS, udiv(iterator.elements, TASK_ELEMENTS))
    plan.parts = imax(imin(plan.reduced, udiv(tasks, iterator.cells)), 1)
    work = iterator.elements * (4 if iterator.staged else inputs) >> 1
    if plan.parts == 1:
        return run_parallel(the_task(), address_of(plan), ceil_div(iterator.cells, iterator.batch), work)
    nbytes, cell = iterator.cells * plan.parts * plan.gap, new_block()
    plan.partials = allocate_scratch(nbytes)
    if plan.partials == 0:
        return NO_MEMORY
    status = run_parallel(the_task(), address_of(plan), iterator.cells * plan.parts, work)
    for i in range(iterator.cells if status == OK else 0):
        locate(iterator, iterator.origin, cell, i, KEPT)
        write_results(plan, cell, plan.partials + i * plan.parts * plan.gap)
    free_scratch(plan.partials, nbytes)
    return status


@compiled
def read_dims(dims: int, rank: int) -> int:
    """A bit for each axis that None, an int or a tuple of them names. 0 if one is wrong or repeated."""
    if dims == none():
        return -1
    several, chosen = as_object(dims).type == tuple_type(), 0
    for i in range(as_tuple(dims).size if several else 1):
        axis = read_axis(as_tuple(dims).items[i] if several else dims, rank)
        if axis == NO_AXIS or chosen >> axis & 1:
            return 0
        chosen |= 1 << axis
    return chosen


@compiled
def reduction(job: Call, args: Any, count: int) -> int:
    x, y, inputs, chosen, keep = job.views[1], job.views[2], 2 if count == 2 else 1, -1, False
    status = read_halves(job, x, args[0])
    if status == OK and inputs == 2:
        status = read_halves(job, y, args[1])
        if status == OK and (x.rank != 1 or y.rank != 1 or x.sizes[0] != y.sizes[0]):
            status = SHAPE_MISMATCH
    elif status == OK:
        chosen, keep = read_dims(args[1], x.rank), args[2] == true()
        status = OK if chosen and as_object(args[2]).type == bool_type() else SHAPE_MISMATCH
    if status == OK:
        status = need(job, 0)
    if status != OK:
        return status

    iterator, sizes, rank, terms, elements = new_iterator(), new_axes(), 0, 1, 1.0
    for d in range(x.rank):
        reduced = chosen >> d & 1
        sizes[rank], elements = 1 if reduced else x.sizes[d], elements * x.sizes[d]
        rank, terms = rank + (keep or not reduced), terms * (x.sizes[d] if reduced else 1)
    if elements > MAX_ELEMENTS:
        return NO_MEMORY
    status = make_target(job, job.dtype_code, rank, sizes, row_major(new_axes(), rank))
    if status != OK:
        return status
    open_iterator(iterator, x.rank, x.sizes)
    target, rank = job.views[TARGET], 0
    for slot in range(1, inputs + 1):
        if meets_out(job, job.views[slot]):
            return OVERLAP
        bind(iterator, slot, job.views[slot])
    iterator.origin.operands[TARGET].at = target.address
    for d in range(x.rank):
        if keep or not chosen >> d & 1:
            iterator.axes[x.rank - 1 - d].steps[TARGET] = step_of(target, rank)
            rank += 1
    return run_reduction(job, iterator, inputs, terms if job.flags & AVERAGES else 1)


def reduce_task_unit() -> list[Any]:
    return [reduce_task]


def reduction_unit() -> list[Any]:
    return [as_builtin(reduction)]
