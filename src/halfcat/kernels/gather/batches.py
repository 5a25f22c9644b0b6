"""Compiled: the builtin that makes every column of several batches in one call."""

from ctypes import POINTER, Structure, c_int32, sizeof
from typing import Any

from halfcat.core.build import MAX_BYTES, new_axes, new_view
from halfcat.core.status import FAILED, NO_MEMORY, OK, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.core.table import View, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import (
    as_tuple,
    box,
    call,
    call_with,
    ceil_div,
    clear_error,
    decref,
    error_is_set,
    extern,
    free,
    imax,
    imin,
    malloc,
    new_tuple,
    none,
    prefetch,
    symbol,
    udiv,
    unbox,
)
from halfcat.kernels.gather.items import TASK_ROWS, find_kernels, target_bytes
from halfcat.kernels.gather.state import BOUNDS, LONGEST, MASK, ROWS, VALUES, ColumnPlan, Span, Task
from halfcat.kernels.gather.tasks import as_span, as_task, reads_values
from halfcat.kernels.math.gather_scatter import AHEAD, any_outside, index_at, is_below
from halfcat.kernels.math.state import BackendCalls
from halfcat.runtime.pool import pooled_bytes
from halfcat.runtime.state import POOLED_BYTES

#: What a task writes. Trades the wait for its first rows against sharing out evenly.
TASK_BYTES = 64 * 1024
#: Work, counted in bytes written, that repays one more thread; and what finding a row costs, counted so.
THREAD_WORK, ROW_WORK = 96 * 1024, 64
#: How many times as much a byte of a strided item costs.
STRIDED_WORK = 4
#: From this size a result is in recycled memory. malloc gives back the pages of many that are freed together.
RECYCLED_BYTES = 16 * 1024
SPAN_BYTES, TASK_STRUCT_BYTES = sizeof(Span), sizeof(Task)


class Request(Structure):
    _fields_ = (
        ("backend", POINTER(BackendCalls)),
        *words("allocate", "extent", "rows", "count", "batch_size"),
        *words("tasks", "room", "used", "work"),  # the list of Tasks grows
        *words("address"),  # of the result that was made last
    )


new_request, as_column, int32_at = on_stack(Request), pointer_to(ColumnPlan), pointer_to(c_int32)
numpy_calls = symbol("halfcat_numpy_calls", BackendCalls)
gather_task, request_pages = symbol("halfcat_gather_task"), symbol("halfcat_request_pages")
run_tasks, realloc = extern("halfcat_run_tasks"), extern("realloc")


@compiled
def open_request(request: Request, index: View, extent: int) -> int:
    """Take the rows from a contiguous vector of int64, and check their range."""
    request.rows, request.count, request.extent = index.address, index.sizes[0], extent
    request.tasks = request.room = request.used = request.work = 0
    return SHAPE_MISMATCH if any_outside(request.rows, request.count, extent, extent) else OK


@compiled
def read_spans(request: Request, column: ColumnPlan, spans: Any) -> bool:
    """False if the offsets have been changed, and no longer fit the values."""
    offsets, rows, extent, fits = words_at(column.offsets), request.rows, request.extent, True
    total = 0
    for i in range(request.count):
        if i + AHEAD < request.count:
            prefetch(column.offsets + 8 * index_at(rows + 8 * (i + AHEAD), extent))
        row = index_at(rows + 8 * i, extent)
        if not is_below(row, extent):
            return False
        start, stop = offsets[row], offsets[row + 1]
        spans[i].start, spans[i].length, spans[i].before = start, stop - start, total
        total += stop - start
        fits &= (start >= 0) & (start <= stop) & (stop <= column.source.extent) & is_below(total, MAX_BYTES)
    return fits


@compiled
def new_result(request: Request, column: ColumnPlan, number: int, sizes: Any, outer: int) -> int:
    """A row-major array or 0. Its shape is ``outer`` sizes, and then those of an item."""
    source, strides, view, rank = column.source, new_axes(), new_view(), outer + column.source.rank
    for d in range(source.rank):
        sizes[outer + d] = source.sizes[d]
    step, nbytes, estimate = 1, target_bytes(column), 1.0 * target_bytes(column)
    for d in range(rank - 1, -1, -1):
        strides[d], step = step, step * imax(sizes[d], 1)
        if d < outer:
            nbytes, estimate = nbytes * sizes[d], estimate * sizes[d]
    if estimate > MAX_BYTES:
        return 0
    if request.allocate == none():
        recycled = nbytes >= RECYCLED_BYTES and pooled_bytes(imax(nbytes, POOLED_BYTES)) != 0
        result = call(request.backend.create, column.result_code, rank, sizes, strides, nbytes * recycled)
    else:
        wish = new_tuple(rank + 1)
        for d in range(rank + 1 if wish else 0):
            as_tuple(wish).items[d] = box(sizes[d - 1] if d else number)
        result = call_with(request.allocate, wish) if wish else 0
        decref(wish)
    if result and call(request.backend.describe, result, view, 0) != OK:
        decref(result)
        return 0
    request.address = view.address
    return result


@compiled
def add_tasks(request: Request, column: ColumnPlan, rows: int, count: int, length: int, items: int) -> bool:
    """For the result that was made last, which has room for so many items. False without memory."""
    step, role = target_bytes(column), column.role
    cost = items * step * (STRIDED_WORK if column.source.strided else 1)
    request.work += cost + count * ROW_WORK
    stretch = ceil_div(count, imax(udiv(cost, TASK_BYTES), ceil_div(count, TASK_ROWS)))
    # A row of several parts is over TASK_BYTES long, so `stretch` is then 1.
    parts = imax(udiv(step, 2 * TASK_BYTES), 1) if role == ROWS and not column.source.strided else 1
    pieces = ceil_div(count, stretch) * parts
    if request.used + pieces > request.room:
        request.room = 2 * (request.used + pieces)
        grown = realloc(request.tasks, request.room * TASK_STRUCT_BYTES)
        if grown == 0:
            return False
        request.tasks = grown
    for first in range(0, count, stretch):
        for part in range(parts):
            task = as_task(request.tasks)[request.used]
            task.column, task.count, task.length = column, imin(stretch, count - first), length
            task.rows, task.part, task.parts = rows + first * (8 if role == ROWS else SPAN_BYTES), part, parts
            request.used += 1
            earlier = first * length if role <= MASK else as_span(task.rows).before - as_span(rows).before
            task.target = request.address + earlier * step
    return True


@compiled
def new_bounds(request: Request, column: ColumnPlan, number: int, spans: Any, count: int) -> int:
    sizes, at = new_axes(), 0
    sizes[0] = 1
    for i in range(count):
        sizes[0] += spans[i].length > 0
    result, bounds = new_result(request, column, number, sizes, 1), int32_at(request.address)
    if result:
        bounds[0] = 0
        for i in range(count):
            at += spans[i].length > 0
            bounds[at] = spans[i].before + spans[i].length - spans[0].before
    return result


@compiled
def plan_result(request: Request, column: ColumnPlan, number: int, first: int, all_spans: Any) -> int:
    """One column of the batch that starts at row ``first``, yet to be filled by its tasks; or 0."""
    count, role, sizes = imin(request.batch_size, request.count - first), column.role, new_axes()
    spans, length = all_spans[first], 0
    if role == BOUNDS:
        return new_bounds(request, column, number, spans, count)
    if ROWS < role <= MASK or role == LONGEST:
        for i in range(count):
            length = imax(length, spans[i].length)
    if role == LONGEST:
        return box(length)
    if role <= MASK:
        length = ceil_div(length, column.multiple) * column.multiple if role != ROWS else 1
        sizes[0], sizes[1], items = count, length, count * length
    else:
        items = spans[count - 1].before + spans[count - 1].length - spans[0].before
        sizes[0], sizes[1] = items if role == VALUES else 1, items
    result = new_result(request, column, number, sizes, 2 - (role == ROWS) - (role == VALUES))
    rows = request.rows + 8 * first if role == ROWS else address_of(spans)
    if result and items and not add_tasks(request, column, rows, count, length, items):
        decref(result)
        return 0
    return result


@compiled
def plan_results(request: Request, columns: Any, results: Any, room: int, narrow_casts: Any) -> int:
    """Fill in ``results``, a tuple of batches for each column. ``room`` is for each ragged column's Spans."""
    batches, offsets, spans = ceil_div(request.count, request.batch_size), 0, as_span(0)
    extent = 0
    for number in range(results.size):
        column = columns[number]
        status = find_kernels(column, narrow_casts) if reads_values(column.role) else OK
        if status != OK:
            return status
        if column.offsets and (column.offsets != offsets or column.source.extent != extent):
            offsets, extent = column.offsets, column.source.extent
            spans, room = as_span(room), room + request.count * SPAN_BYTES
            if not read_spans(request, column, spans):
                return SHAPE_MISMATCH
        made = results.items[number] = new_tuple(batches)
        for batch in range(batches if made else 0):
            result = plan_result(request, column, number, batch * request.batch_size, spans)
            if result == 0:
                return NO_MEMORY
            as_tuple(made).items[batch] = result
        if made == 0:
            return NO_MEMORY
    return OK


@compiled
def fill_results(request: Request, is_cold: int) -> int:
    tasks, count, flags = request.tasks, request.used, 0
    if is_cold:
        run_tasks(request_pages(), tasks, count, 1)
    run_tasks(gather_task(), tasks, count, imax(udiv(request.work, THREAD_WORK), 1))
    for number in range(count):
        flags |= as_task(tasks)[number].flags
    return FAILED if flags and call(numpy_calls().finish, 0, flags) else OK


@compiled
def gather(backend: int, arguments: int, count: int) -> int:
    """``gather(narrow_casts, allocate, (plan, rows, batch_size, is_cold))``: the batches of each column.

    ``plan`` is a tuple of the ColumnPlans' address, their number, how many are ragged, and the number of rows
    in their sources. ``rows`` is a contiguous NumPy vector of int64, not empty. ``allocate`` is None, or a
    function that makes a row-major array for ``(column number, *shape)``.
    """
    given, request, view = words_at(arguments), new_request(), new_view()
    if as_tuple(given[2]).size == 0:
        return new_tuple(0)
    args = as_tuple(given[2]).items
    plan = as_tuple(args[0]).items
    if call(numpy_calls().describe, args[1], view, 0) != OK:
        return box(UNSUPPORTED)
    request.backend, request.allocate, request.batch_size = unbox(backend), given[1], unbox(args[2])
    if open_request(request, view, unbox(plan[3])) != OK:
        return box(SHAPE_MISMATCH)
    results, spans = new_tuple(unbox(plan[1])), malloc(unbox(plan[2]) * request.count * SPAN_BYTES + 1)
    status = NO_MEMORY
    if results and spans:
        columns, narrow_casts = as_column(unbox(plan[0])), words_at(unbox(given[0]))
        status = plan_results(request, columns, as_tuple(results), spans, narrow_casts)
    if status == OK:
        status = fill_results(request, unbox(args[3]))
    free(spans)
    free(request.tasks)
    if status == OK:
        return results
    decref(results)
    if status == FAILED or (request.allocate != none() and error_is_set()):
        return 0
    clear_error()
    return box(status)


def gather_unit() -> list[Any]:
    return [gather]
