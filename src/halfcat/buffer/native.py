"""Compiled: an append into spare room, and the view of the contents, in one call.

Through the backend those are three operations, each of which costs more than a small copy.
"""

from ctypes import c_int64, sizeof
from typing import Any

from halfcat.backends.entries import CPU_ENGINE, execute, new_job, new_table
from halfcat.core.build import collector, new_axes, new_view
from halfcat.core.status import CAT, CUT, FAILED, OK, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.core.table import Table, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, primitive, words_at
from halfcat.jit.system import (
    PyTuple,
    as_tuple,
    box,
    extern,
    free,
    imax,
    incref,
    new_word,
    no_memory,
    none,
    unbox,
)

list_item, set_list_item = extern("PyList_GetItem"), extern("PyList_SetItem", 32)
prepare, new_single = CPU_ENGINE.prepare, on_stack(c_int64, sizeof(PyTuple) // 8 + 1)


@compiled
def copy_into(table: Table, room: View, end: int) -> int:
    """Carry out a table of one piece, from index ``end`` of ``room``. A status, if it does not fit."""
    whole, job, fits = (
        table.whole.dims,
        new_job(),
        table.dtype_code == room.dtype_code and table.rank == room.rank,
    )
    for d in range(table.rank if fits else 0):
        size = whole[d].size
        fits &= end + size <= room.sizes[d] if d == table.axis else size == room.sizes[d]
        whole[d].stride = room.strides[d] * room.unit * (size != 1)
    if not fits:
        return SHAPE_MISMATCH
    table.address = room.address + end * room.strides[table.axis] * room.unit
    table.whole.dtype_code = room.dtype_code
    job.table, job.skip_jit = table, 1
    return UNSUPPORTED if prepare(job) else FAILED if execute(job) else OK


def _unit(natives: tuple[Any, ...], view_of: Any) -> list[Any]:
    """``view_of(storage, room, axis, start, length)`` gives a new view, or 0."""
    blocked, describe, *_ = natives
    collect = collector(describe, primitive(lambda *_: None))

    @compiled
    def append(module: int, arguments: int, count: int) -> int:
        """``append(x, storage, span, axis, window)``: the contents, having moved ``span``; or None."""
        args, room, table, inputs = words_at(arguments), new_view(), new_table(), as_tuple(new_single())
        storage, span, axis, window = args[1], args[2], unbox(args[3]), unbox(args[4])
        end, inputs.size, inputs.items[0], table.pieces = unbox(list_item(span, 1)), 1, args[0], 0
        status = blocked()
        status = status if status else collect(table, inputs, axis, CAT)
        status = status if status else describe(storage, room, CUT)
        extent = 0 if status else table.whole.dims[axis].size
        status = status if status else copy_into(table, room, end)
        free(table.pieces)
        if status != OK:
            incref(0 if status == FAILED else none())
            return 0 if status == FAILED else none()
        start = imax(unbox(list_item(span, 0)), end + extent - window)
        contents = view_of(storage, room, axis, start, end + extent - start)
        if contents:
            set_list_item(span, 0, box(start))
            set_list_item(span, 1, box(end + extent))
        return contents

    return [append]


def numpy_unit() -> list[Any]:
    from halfcat.backends.numpy.native import WRITEABLE, as_array, natives, ndarray, new_array

    @compiled
    def view_of(storage: int, room: View, axis: int, start: int, length: int) -> int:
        descr, sizes, offset = as_array(storage).descr, new_axes(), start * room.strides[axis]
        for d in range(room.rank):
            sizes[d] = length if d == axis else room.sizes[d]
        incref(descr)  # the new array takes this reference
        view = new_array(
            ndarray(), descr, room.rank, sizes, room.strides, room.address + offset, WRITEABLE, 0
        )
        if view:
            incref(storage)
            as_array(view).base = storage
        return view

    return _unit(natives(), view_of)


def torch_unit(offsets: Any) -> list[Any]:
    from halfcat.backends.torch.internals import HANDLE_OFFSET
    from halfcat.backends.torch.native import delete, narrow, natives, wrap

    @compiled
    def view_of(storage: int, room: View, axis: int, start: int, length: int) -> int:
        made = new_word()
        # A true view, which shares the storage's version counter with the others.
        if narrow(storage + HANDLE_OFFSET, axis, start, length, made):
            return no_memory()
        view = wrap(made[0])
        delete(made[0])
        return view

    return _unit(natives(offsets), view_of)
