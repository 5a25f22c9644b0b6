"""Compiled: the builtin for reductions, whose arguments are ``(x, dims, keepdim)``, or ``(x, y)`` for dot.

A task owns some of the results and keeps their totals on its stack. Where the results are too few to
share out, the folded axes are cut into parts, as many as the shape says whatever the threads.
"""

from ctypes import POINTER, Structure, c_int64
from typing import Any

from halfcat.cpu.state import LANES
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import as_object, as_tuple, call, ceiling, least, memset, most, none, quotient, symbol
from halfcat.math.native.call import (
    MAX_ELEMENTS,
    Call,
    as_builtin,
    bind,
    bool_type,
    make_target,
    meets_out,
    need,
    open_nest,
    read_axis,
    read_halves,
    row_major,
    step_of,
    true,
)
from halfcat.math.native.nest import (
    FOLDED,
    KEPT,
    SHORT,
    STAGED_ELEMENTS,
    TARGET,
    TASK_ELEMENTS,
    Block,
    Nest,
    borrow,
    bring,
    choose_movers,
    copy_strided,
    count_cells,
    locate,
    new_block,
    new_nest,
    new_stage,
    repay,
    simplify,
    spread,
    stage,
    swap,
    tile,
)
from halfcat.math.native.state import DOT, MEAN, SUM
from halfcat.plan.build import new_axes
from halfcat.plan.shapes import NO_AXIS
from halfcat.plan.table import words
from halfcat.plan.verdicts import ACCEPTED, MISFIT, NO_MEMORY, OVERLAP

#: Results that a task totals at once. Trades long runs of the input against totals that stay in cache.
TOTALS = 2048
#: Tasks that are enough to share out evenly.
ENOUGH_TASKS = 64


class Plan(Structure):
    _fields_ = (
        ("nest", POINTER(Nest)),
        *words("along"),  # nonzero if a block's columns are folded and its rows kept, 0 for the reverse
        *words("finish", "divisor"),
        *words("folded"),  # blocks for each kept cell
        *words("parts", "partials", "gap"),  # with several parts, each task leaves `gap` bytes of totals
    )


new_plan, as_plan, new_totals = on_stack(Plan), pointer_to(Plan), on_stack(c_int64, TOTALS)
tuple_type, the_task = symbol("PyTuple_Type"), symbol("halfcat_math_fold_task")


@compiled
def write_results(plan: Plan, cell: Block, totals: int) -> None:
    target, room = cell.operands[TARGET], address_of(new_totals())
    count, step = (cell.rows, target.row) if plan.along else (cell.cols, target.col)
    call(plan.finish, target.at if step == 2 else room, count, plan.divisor, totals, plan.parts, plan.gap)
    if step != 2:
        copy_strided(target.at, room, count, step, 2)


@compiled
def fold_task(address: int, task: int) -> int:
    plan, cell, block, room = as_plan(address), new_block(), new_block(), address_of(new_stage())
    nest, totals, part = plan.nest, address_of(new_totals()), 0
    first, end = task * nest.batch, least((task + 1) * nest.batch, nest.cells)
    if plan.parts > 1:
        part, first = quotient(task, nest.cells), task % nest.cells
        end, totals = first + 1, plan.partials + (first * plan.parts + part) * plan.gap
    for kept in range(first, end):
        locate(nest, nest.origin, cell, kept, KEPT)
        memset(totals, 0, plan.gap)
        for i in range(
            quotient(plan.folded * part, plan.parts), quotient(plan.folded * (part + 1), plan.parts)
        ):
            locate(nest, cell, block, i, FOLDED)
            if nest.staged:
                stage(nest, block, room)
            call(nest.kernel, block, totals)
        if plan.parts == 1:
            write_results(plan, cell, totals)
    return 0


@compiled
def is_nearer(step: int, other: int) -> bool:
    """Whether one step keeps closer in memory than another. One that stays in place counts as far."""
    return other == 0 or 0 < abs(step) < abs(other)


@compiled
def fold(job: Call, nest: Nest, inputs: int, divisor: int) -> int:
    plan = new_plan()
    simplify(nest, 1)
    bring(nest, 0, KEPT, SHORT)
    bring(nest, 1, FOLDED, SHORT)
    kept, folded = nest.axes[0], nest.axes[1]
    narrow = kept.size < SHORT and folded.size >= LANES  # which would leave most lanes empty
    along = (
        kept.size == 1 or narrow or (folded.size >= SHORT and not is_nearer(kept.steps[1], folded.steps[1]))
    )
    sharing = kept.size if narrow and is_nearer(kept.steps[1], folded.steps[1]) else 1
    if along:
        swap(nest, 0, 1)
        kept = nest.axes[1]
    for slot in range(1, inputs + 1):
        nest.staged |= (nest.axes[0].steps[slot] != 2 and nest.axes[0].size > 1) << slot
    elements = STAGED_ELEMENTS if nest.staged else TASK_ELEMENTS
    tile(nest, quotient(elements, sharing) & -LANES if along else least(TOTALS, elements >> 4), elements)
    kept.tile = least(kept.tile, TOTALS)
    missing = choose_movers(nest)
    if missing:
        return missing

    nest.kernel, nest.cells = job.kernel.main if along else job.kernel.second, count_cells(nest, KEPT)
    nest.batch = most(quotient(TASK_ELEMENTS * nest.cells, nest.elements), 1)
    plan.nest, plan.along, plan.finish, plan.divisor = address_of(nest), along, job.kernel.third, divisor
    plan.folded, plan.gap = count_cells(nest, FOLDED), 8 * (kept.tile + LANES - 1 & -LANES)
    tasks = least(ENOUGH_TASKS, quotient(nest.elements, TASK_ELEMENTS))
    plan.parts = most(least(plan.folded, quotient(tasks, nest.cells)), 1)
    work = nest.elements * (4 if nest.staged else inputs) >> 1
    if plan.parts == 1:
        return spread(the_task(), address_of(plan), ceiling(nest.cells, nest.batch), work)
    nbytes, cell = nest.cells * plan.parts * plan.gap, new_block()
    plan.partials = borrow(nbytes)
    if plan.partials == 0:
        return NO_MEMORY
    verdict = spread(the_task(), address_of(plan), nest.cells * plan.parts, work)
    for i in range(nest.cells if verdict == ACCEPTED else 0):
        locate(nest, nest.origin, cell, i, KEPT)
        write_results(plan, cell, plan.partials + i * plan.parts * plan.gap)
    repay(plan.partials, nbytes)
    return verdict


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
    x, y, operation, chosen, keep = job.views[1], job.views[2], job.operation, -1, False
    verdict = read_halves(job, x, args[0])
    if verdict == ACCEPTED and operation == DOT:
        verdict = read_halves(job, y, args[1])
        if verdict == ACCEPTED and (x.rank != 1 or y.rank != 1 or x.sizes[0] != y.sizes[0]):
            verdict = MISFIT
    elif verdict == ACCEPTED:
        chosen, keep = read_dims(args[1], x.rank), args[2] == true()
        verdict = ACCEPTED if chosen and as_object(args[2]).type == bool_type() else MISFIT
    if verdict == ACCEPTED:
        verdict = need(job, SUM if operation == MEAN else operation, 0)
    if verdict != ACCEPTED:
        return verdict

    nest, sizes, rank, terms, elements = new_nest(), new_axes(), 0, 1, 1.0
    for d in range(x.rank):
        folded = chosen >> d & 1
        sizes[rank], elements = 1 if folded else x.sizes[d], elements * x.sizes[d]
        rank, terms = rank + (keep or not folded), terms * (x.sizes[d] if folded else 1)
    if elements > MAX_ELEMENTS:
        return NO_MEMORY
    verdict = make_target(job, job.element, rank, sizes, row_major(new_axes(), rank))
    if verdict != ACCEPTED:
        return verdict
    open_nest(nest, x.rank, x.sizes)
    inputs, target, rank = 2 if operation == DOT else 1, job.views[TARGET], 0
    for slot in range(1, inputs + 1):
        if meets_out(job, job.views[slot]):
            return OVERLAP
        bind(nest, slot, job.views[slot])
    nest.origin.operands[TARGET].at = target.address
    for d in range(x.rank):
        if keep or not chosen >> d & 1:
            nest.axes[x.rank - 1 - d].steps[TARGET] = step_of(target, rank)
            rank += 1
    return fold(job, nest, inputs, terms if operation == MEAN else 1)


def fold_task_unit() -> list[Any]:
    return [fold_task]


def reduction_unit() -> list[Any]:
    return [as_builtin(reduction)]
