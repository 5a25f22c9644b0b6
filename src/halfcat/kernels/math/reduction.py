"""Compiled: the builtin for reductions.

The arguments are ``(x, dims, keepdim, dtype[, correction])``, or ``(x, y, dtype)`` for two inputs. A task
owns some of the results and keeps their totals on its stack. Where the results are too few to share among
threads, the reduced axes are cut into parts, whose number depends on the shape alone.
"""

from ctypes import POINTER, Structure, c_int64
from typing import Any

from halfcat.core.build import kind_of, new_axes
from halfcat.core.shapes import NO_AXIS
from halfcat.core.status import NO_MEMORY, OK, OVERLAP, SHAPE_MISMATCH, UNSUPPORTED, UNSUPPORTED_DTYPE
from halfcat.core.table import FLOAT32, FLOAT64, WIDTH_MASK, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import (
    as_object,
    as_tuple,
    call,
    ceil_div,
    dict_item,
    imax,
    imin,
    memset,
    none,
    symbol,
    udiv,
    unbox,
)
from halfcat.kernels.math.call import (
    Call,
    as_builtin,
    bind,
    bool_type,
    is_number,
    is_too_large,
    make_target,
    meets_out,
    need,
    open_iterator,
    read_array,
    read_axis,
    read_halves,
    read_number,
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
    copy_elements,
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
from halfcat.kernels.math.reduce import Totals
from halfcat.kernels.math.state import MATVEC, MAX_VECTORS, MOMENTS, TWO_VECTORS
from halfcat.kernels.simd.lanes import DOUBLE
from halfcat.kernels.simd.vectors import LANES

#: Results that a task totals at once, and its totals in all layers. Trades long runs of the input against
#: totals that stay in cache.
RESULTS, TOTALS = 2048, 8192
#: Tasks that are enough to share out evenly.
ENOUGH_TASKS = 64
#: Terms of a matvec that are added in float32, in several lanes. The vectors' share of them stays in cache.
MATVEC_TERMS = 2048


class Plan(Structure):
    _fields_ = (
        ("iterator", POINTER(TensorIterator)),
        ("totals", Totals),
        *words("along"),  # nonzero if a block's columns are reduced and its rows kept, 0 for the reverse
        *words("finish"),  # the kernel that turns totals into results
        *words("vectors"),  # of a matvec, whose results lie the target's `jump` apart; otherwise 1
        *words("reduced"),  # blocks that are added up for each block of results
        *words("partials"),  # with several parts, where each task leaves its totals
    )


new_plan, as_plan = on_stack(Plan), pointer_to(Plan)
new_totals, new_results = on_stack(c_int64, TOTALS), on_stack(c_int64, RESULTS)
tuple_type, the_task = symbol("PyTuple_Type"), symbol("halfcat_reduce_task")


@compiled
def write_results(plan: Plan, cell: LoopBlock, totals: int) -> None:
    target, room, width = cell.operands[TARGET], address_of(new_results()), plan.totals.width
    count, step = (cell.rows, target.row) if plan.along else (cell.cols, target.col)
    for vector in range(plan.vectors):
        at, layer = target.at + vector * target.jump, totals + vector * plan.totals.layer_bytes
        call(plan.finish, at if step == width else room, count, layer, plan.totals)
        if step != width:
            copy_elements(at, room, count, step, width, width)


@compiled
def reduce_task(address: int, task: int) -> int:
    plan, cell, block, room = as_plan(address), new_block(), new_block(), address_of(new_stage())
    iterator, totals, part = plan.iterator, address_of(new_totals()), 0
    parts, nbytes = plan.totals.parts, plan.totals.layers * plan.totals.layer_bytes
    first, end = task * iterator.batch, imin((task + 1) * iterator.batch, iterator.cells)
    if parts > 1:
        part, first = udiv(task, iterator.cells), task % iterator.cells
        end, totals = first + 1, plan.partials + (first * parts + part) * nbytes
    for kept in range(first, end):
        locate(iterator, iterator.origin, cell, kept, KEPT)
        memset(totals, 0, nbytes)
        for i in range(udiv(plan.reduced * part, parts), udiv(plan.reduced * (part + 1), parts)):
            locate(iterator, cell, block, i, REDUCED)
            if iterator.staged:
                stage(iterator, block, room)
            call(iterator.kernel, block, totals, plan.totals)
        if parts == 1:
            write_results(plan, cell, totals)
    return 0


@compiled
def is_nearer(step: int, other: int) -> bool:
    """Whether one step is shorter than another. A step of 0 counts as the longest."""
    return other == 0 or 0 < abs(step) < abs(other)


@compiled
def tile_reduction(job: Call, iterator: TensorIterator, layers: int) -> bool:
    """Give blocks a kept and a reduced axis. Returns whether their columns are the reduced one."""
    simplify(iterator, 1)
    bring(iterator, 0, KEPT, SHORT)
    bring(iterator, 1, REDUCED, SHORT)
    kept, reduced = iterator.axes[0], iterator.axes[1]
    narrow = kept.size < SHORT and reduced.size >= LANES  # which would leave most lanes empty
    along = (
        kept.size == 1 or narrow or (reduced.size >= SHORT and not is_nearer(kept.steps[1], reduced.steps[1]))
    )
    # Results whose terms are interleaved in memory go in one block, which reads each cache line once.
    interleaved = kept.size if narrow and is_nearer(kept.steps[1], reduced.steps[1]) else 1
    if along:
        swap(iterator, 0, 1)
        kept = iterator.axes[1]
    for slot in range(1, 3 if job.flags & TWO_VECTORS else 2):
        iterator.staged |= (iterator.axes[0].steps[slot] != 2 and iterator.axes[0].size > 1) << slot
    elements = STAGED_ELEMENTS if iterator.staged else TASK_ELEMENTS
    results = imin(RESULTS, udiv(TOTALS, layers) & -LANES)
    terms = imin(udiv(elements, interleaved) & -LANES, MATVEC_TERMS if job.flags & MATVEC else elements)
    tile(iterator, terms if along else imin(results, elements >> 4), elements)
    kept.tile = imin(kept.tile, results)
    return along


@compiled
def run_reduction(job: Call, iterator: TensorIterator, plan: Plan) -> int:
    """``plan`` has its ``vectors`` and the ``terms`` and ``correction`` of its totals."""
    totals, target = plan.totals, job.views[TARGET]
    iterator.origin.operands[TARGET].at = target.address
    totals.width = iterator.width = target.dtype_code & WIDTH_MASK
    totals.layers = 2 if job.flags & MOMENTS else plan.vectors
    plan.along = tile_reduction(job, iterator, totals.layers)
    missing = choose_movers(iterator)
    if missing:
        return missing

    iterator.kernel = job.kernel.main if plan.along else job.kernel.second
    iterator.cells = count_cells(iterator, KEPT)
    iterator.batch = imax(udiv(TASK_ELEMENTS * iterator.cells, iterator.elements), 1)
    plan.iterator, plan.finish = address_of(iterator), job.kernel.third
    plan.reduced = count_cells(iterator, REDUCED)
    totals.layer_bytes = 8 * (iterator.axes[plan.along].tile + LANES - 1 & -LANES)
    tasks = imin(ENOUGH_TASKS, udiv(iterator.elements, TASK_ELEMENTS))
    totals.parts = imax(imin(plan.reduced, udiv(tasks, iterator.cells)), 1)
    work = iterator.elements * (totals.layers + (3 if iterator.staged else job.flags != 0)) >> 1
    if totals.parts == 1:
        return run_parallel(the_task(), address_of(plan), ceil_div(iterator.cells, iterator.batch), work)
    cell_bytes, cell = totals.parts * totals.layers * totals.layer_bytes, new_block()
    plan.partials = allocate_scratch(iterator.cells * cell_bytes)
    if plan.partials == 0:
        return NO_MEMORY
    status = run_parallel(the_task(), address_of(plan), iterator.cells * totals.parts, work)
    for i in range(iterator.cells if status == OK else 0):
        locate(iterator, iterator.origin, cell, i, KEPT)
        write_results(plan, cell, plan.partials + i * cell_bytes)
    free_scratch(plan.partials, iterator.cells * cell_bytes)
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


@primitive
def exceeds(builder: Any, count: Any, bits: Any) -> Any:
    """Whether an integer is above the float64 with these bits."""
    above = builder.fcmp_ordered(">", builder.sitofp(count, DOUBLE), builder.bitcast(bits, DOUBLE))
    return builder.zext(above, WORD)


@compiled
def make_result(job: Call, dtype: int, rank: int, sizes: Any) -> int:
    """``dtype`` is None, or names the input's dtype, float32 or float64."""
    known = dict_item(job.backend.dtype_codes, dtype) if dtype != none() else 0
    code = unbox(known) if known else job.dtype_code if dtype == none() else 0
    if code != job.dtype_code and kind_of(code) != FLOAT32 and kind_of(code) != FLOAT64:
        return UNSUPPORTED_DTYPE
    status = need(job, 0)
    status = status if status else make_target(job, code, rank, sizes, row_major(new_axes(), rank))
    for slot in range(1, 3 if job.flags & (TWO_VECTORS | MATVEC) else 2):
        if status == OK and meets_out(job, job.views[slot]):
            return OVERLAP
    return status


@compiled
def lay_out_reduction(job: Call, args: Any, iterator: TensorIterator, plan: Plan) -> int:
    x, y, chosen, keep, dtype = job.views[1], job.views[2], -1, False, args[2]
    if job.flags & TWO_VECTORS:
        status = read_halves(job, y, args[1])
        if status == OK and (x.rank != 1 or y.rank != 1 or x.sizes[0] != y.sizes[0]):
            status = SHAPE_MISMATCH
    else:
        chosen, keep, dtype = read_dims(args[1], x.rank), args[2] == true(), args[3]
        status = OK if chosen and as_object(args[2]).type == bool_type() else SHAPE_MISMATCH
    if status != OK:
        return status

    sizes, rank, terms = new_axes(), 0, 1
    for d in range(x.rank):
        reduced = chosen >> d & 1
        sizes[rank] = 1 if reduced else x.sizes[d]
        rank, terms = rank + (keep or not reduced), terms * (x.sizes[d] if reduced else 1)
    if job.flags & MOMENTS:
        status = read_number(job, 3, args[4]) if is_number(args[4]) else UNSUPPORTED
        if status != OK or not exceeds(terms, job.numbers[3]):  # the libraries warn of too few terms
            return status if status else UNSUPPORTED
    plan.totals.terms, plan.totals.correction = terms, job.numbers[3]
    status = make_result(job, dtype, rank, sizes)
    if status != OK:
        return status
    if job.flags & TWO_VECTORS:
        bind(iterator, 2, y)
    rank = 0
    for d in range(x.rank):
        if keep or not chosen >> d & 1:
            iterator.axes[x.rank - 1 - d].steps[TARGET] = step_of(job.views[TARGET], rank)
            rank += 1
    return OK


@compiled
def lay_out_matvec(job: Call, args: Any, iterator: TensorIterator, plan: Plan) -> int:
    """``x @ y.T``, where the rows of ``y`` are contiguous float32 vectors."""
    x, y, target, sizes = job.views[1], job.views[2], job.views[TARGET], new_axes()
    status = read_array(job, y, args[1])
    if status != OK or kind_of(y.dtype_code) != FLOAT32:
        return status if status else UNSUPPORTED_DTYPE
    if x.rank != 2 or y.rank != 2 or x.sizes[1] != y.sizes[1]:
        return SHAPE_MISMATCH
    if y.sizes[0] > MAX_VECTORS or (y.sizes[1] > 1 and step_of(y, 1) != 4):
        return UNSUPPORTED
    sizes[0], sizes[1], plan.vectors = x.sizes[0], y.sizes[0], y.sizes[0]
    status = make_result(job, args[2], 2, sizes)
    if status == OK:
        vectors, results = iterator.origin.operands[2], iterator.origin.operands[TARGET]
        vectors.at, vectors.jump, iterator.axes[0].steps[2] = y.address, step_of(y, 0), 4
        results.jump, iterator.axes[1].steps[TARGET] = step_of(target, 1), step_of(target, 0)
    return status


@compiled
def reduction(job: Call, args: Any, count: int) -> int:
    x, iterator, plan = job.views[1], new_iterator(), new_plan()
    status = read_halves(job, x, args[0])
    if status != OK or is_too_large(x):
        return status if status else NO_MEMORY
    open_iterator(iterator, x.rank, x.sizes)
    bind(iterator, 1, x)
    plan.vectors = 1
    if job.flags & MATVEC:
        status = lay_out_matvec(job, args, iterator, plan)
    else:
        status = lay_out_reduction(job, args, iterator, plan)
    return status if status else run_reduction(job, iterator, plan)


def reduce_task_unit() -> list[Any]:
    return [reduce_task]


def reduction_unit() -> list[Any]:
    return [as_builtin(reduction)]
