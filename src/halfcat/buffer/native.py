"""Compiled: a small append into spare room, and the view of the contents, in one call.

Through the host those are three operations, each of which costs more than the copy.
"""

from typing import Any

from halfcat.hosts.entries import BRIEF_BYTES
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import words_at
from halfcat.jit.system import box, extern, incref, memcpy, most, new_word, no_memory, none, unbox
from halfcat.plan.build import new_axes, new_view
from halfcat.plan.table import MAX_RANK, WIDTH_MASK, View
from halfcat.plan.verdicts import ACCEPTED, CUT, FAILED

#: An input in more contiguous runs than this is left to the copy kernels, which are faster at many.
MOST_RUNS = 256

list_item, set_list_item = extern("PyList_GetItem"), extern("PyList_SetItem", 32)


@compiled
def copy_runs(new: View, room: View, axis: int, end: int) -> bool:
    """Copy ``new`` into the row-major ``room`` from index ``end`` of ``axis``, if it fits and is small."""
    if new.element != room.element or new.rank != room.rank or new.rank > MAX_RANK:
        return False
    index, outer, run, runs = new_axes(), new.rank, new.element & WIDTH_MASK, 1
    for d in range(new.rank - 1, -1, -1):
        size, index[d] = new.sizes[d], 0
        if size == 0 or (end + size > room.sizes[d] if d == axis else size != room.sizes[d]):
            return False
        if outer == d + 1 and d >= axis and (size == 1 or new.strides[d] * new.unit == run):
            outer, run = d, run * size
        else:
            runs *= size
    if runs > MOST_RUNS or runs * run >= BRIEF_BYTES:
        return False
    source, target = new.address, room.address + end * room.strides[axis] * room.unit
    for _ in range(runs):
        memcpy(target, source, run)
        for d in range(outer - 1, -1, -1):
            step = 1 if index[d] + 1 < new.sizes[d] else -index[d]
            index[d] += step
            source += step * new.strides[d] * new.unit
            target += step * room.strides[d] * room.unit
            if step == 1:
                break
    return True


def _unit(natives: tuple[Any, ...], view_of: Any) -> list[Any]:
    """``view_of(storage, room, axis, start, length)`` gives a new view, or 0."""
    blocked, describe, *_ = natives

    @compiled
    def append(module: int, arguments: int, count: int) -> int:
        """``append(x, storage, span, axis, window)``: the contents, having moved ``span``; or None."""
        args, new, room = words_at(arguments), new_view(), new_view()
        storage, span, axis, window = args[1], args[2], unbox(args[3]), unbox(args[4])
        verdict = blocked()
        if verdict == FAILED:
            return 0
        start, end, contents = unbox(list_item(span, 0)), unbox(list_item(span, 1)), 0
        if (
            verdict == ACCEPTED
            and describe(args[0], new, 0) == ACCEPTED
            and describe(storage, room, CUT) == ACCEPTED
            and copy_runs(new, room, axis, end)
        ):
            end += new.sizes[axis]
            start = most(start, end - window)
            contents = view_of(storage, room, axis, start, end - start)
            if contents:
                set_list_item(span, 0, box(start))
                set_list_item(span, 1, box(end))
            return contents
        incref(none())
        return none()

    return [append]


def numpy_unit() -> list[Any]:
    from halfcat.hosts.numpy.native import WRITEABLE, as_array, natives, ndarray, new_array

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


def torch_unit(layout: Any) -> list[Any]:
    from halfcat.hosts.torch.layout import HANDLE_OFFSET
    from halfcat.hosts.torch.native import delete, narrow, natives, wrap

    @compiled
    def view_of(storage: int, room: View, axis: int, start: int, length: int) -> int:
        made = new_word()
        # A true view, which shares the storage's version counter with the others.
        if narrow(storage + HANDLE_OFFSET, axis, start, length, made):
            return no_memory()
        view = wrap(made[0])
        delete(made[0])
        return view

    return _unit(natives(layout), view_of)
