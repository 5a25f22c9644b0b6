"""Compiled: the builtin for one column of rows, which reads its arrays itself and so needs no plan."""

from typing import Any

from halfcat.core.build import new_axes, new_view
from halfcat.core.modes import CUT
from halfcat.core.status import EMPTY, FAILED, NO_MEMORY, OK, OVERLAP, UNSUPPORTED, UNSUPPORTED_OUT
from halfcat.core.table import MAX_RANK, WIDTH_MASK, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import (
    as_object,
    as_tuple,
    box,
    call,
    clear_error,
    decref,
    free,
    imax,
    imin,
    incref,
    int_type,
    new_tuple,
    none,
    unbox,
)
from halfcat.kernels.gather.batches import (
    Request,
    add_tasks,
    fill_results,
    new_request,
    new_result,
    numpy_calls,
    open_request,
)
from halfcat.kernels.gather.items import find_kernels, target_bytes
from halfcat.kernels.gather.state import ROWS, ColumnPlan, Source

new_column, new_source, as_source = on_stack(ColumnPlan), on_stack(Source), pointer_to(Source)


@compiled
def is_row_major(view: View, first: int) -> bool:
    """From axis ``first`` on."""
    step, fits = view.dtype_code & WIDTH_MASK, True
    for d in range(view.rank - 1, first - 1, -1):
        fits &= view.sizes[d] == 1 or view.strides[d] * view.unit == step
        step *= view.sizes[d]
    return fits


@compiled
def read_source(request: Request, source: Source, array: int) -> int:
    view = new_view()
    status = call(request.backend.describe, array, view, 0)
    if status != OK or not 0 < view.rank < MAX_RANK:
        return status if status else UNSUPPORTED
    source.extent, source.origin, source.step = view.sizes[0], view.address, view.strides[0] * view.unit
    source.rank, source.elements, source.shards, source.strided = (
        view.rank - 1,
        1,
        0,
        not is_row_major(view, 1),
    )
    for d in range(source.rank):
        source.sizes[d], source.strides[d] = view.sizes[d + 1], view.strides[d + 1] * view.unit
        source.elements *= source.sizes[d]
    return OK if source.elements else EMPTY


@compiled
def meets(source: Source, start: int, end: int) -> bool:
    """Whether the addresses of any of the source's shards reach between these."""
    before, after, first, number = 0, source.dtype_code & WIDTH_MASK, 0, 0
    for d in range(source.rank):
        reach = (source.sizes[d] - 1) * source.strides[d]
        before, after = before + imin(reach, 0), after + imax(reach, 0)
    while first < source.extent:
        origin, step, stop = source.origin, source.step, source.extent
        if address_of(source.shards):
            shard = source.shards[number]
            origin, step, stop = shard.origin, shard.step, shard.stop
        head, tail = origin + first * step, origin + (stop - 1) * step
        if imin(head, tail) + before < end and start < imax(head, tail) + after:
            return True
        first, number = stop, number + 1
    return False


@compiled
def adopt(request: Request, column: ColumnPlan, out: int) -> int:
    """Make ``out`` the result."""
    view, source = new_view(), column.source
    fits = call(request.backend.describe, out, view, CUT) == OK and view.rank == source.rank + 1
    for d in range(view.rank if fits else 0):
        fits &= view.sizes[d] == (source.sizes[d - 1] if d else request.count)
    if not (fits and view.dtype_code == column.result_code and is_row_major(view, 0)):
        return UNSUPPORTED_OUT
    start = request.address = view.address
    end = start + request.count * target_bytes(column)
    holds_index = start < request.rows + 8 * request.count and request.rows < end
    return OVERLAP if holds_index or meets(source, start, end) else OK


@compiled
def prepare(request: Request, column: ColumnPlan, args: Any, narrow_casts: Any) -> int:
    status, index, codes = call(request.backend.blocked), new_view(), as_tuple(args[2]).items
    if as_object(args[0]).type == int_type():
        column.source = as_source(unbox(args[0]))
    elif status == OK:
        status = read_source(request, column.source, args[0])
        column.source.dtype_code = unbox(codes[0])
    if status != OK:
        return status
    reader = request.backend if call(request.backend.describe, args[1], index, 0) == OK else numpy_calls()
    is_vector = call(reader.describe, args[1], index, 0) == OK and index.rank == 1 and index.sizes[0] > 0
    if not (is_vector and index.dtype_code == reader.int64 and is_row_major(index, 0)):
        return UNSUPPORTED
    column.role, column.convert, column.like_numpy = ROWS, 0, request.backend.has_scalars  # as NumPy has
    column.dtype_code, column.slot, column.result_code = unbox(codes[1]), unbox(codes[2]), unbox(codes[3])
    status = open_request(request, index, column.source.extent)
    return status if status else find_kernels(column, narrow_casts)


@compiled
def take(backend: int, arguments: int, count: int) -> int:
    """``take(narrow_casts, out, (source, index, codes))``: the rows.

    ``source`` is an array or a Source's address. ``codes`` are its dtype code, and then a ColumnPlan's
    ``dtype_code``, ``slot`` and ``result_code``.
    """
    given, request, column, sizes = words_at(arguments), new_request(), new_column(), new_axes()
    if as_tuple(given[2]).size == 0:
        return new_tuple(0)
    out, result = given[1] if given[1] != none() else 0, 0
    request.backend, request.allocate, request.tasks, column.source = unbox(backend), none(), 0, new_source()
    status = prepare(request, column, as_tuple(given[2]).items, words_at(unbox(given[0])))
    if status == OK and out:
        status, result = adopt(request, column, out), out
        incref(out)
    elif status == OK:
        sizes[0] = request.count
        result = new_result(request, column, 0, sizes, 1)
    if status == OK:
        rows = request.count
        is_ready = result != 0 and add_tasks(request, column, request.rows, rows, 1, rows)
        status = fill_results(request, 0) if is_ready else NO_MEMORY
    free(request.tasks)
    if status == OK and out and call(request.backend.finish, out, 0):
        status = FAILED
    if status == OK:
        return result
    decref(result)
    if status == NO_MEMORY:
        clear_error()
    return 0 if status == FAILED else box(status)


def take_unit() -> list[Any]:
    return [take]
