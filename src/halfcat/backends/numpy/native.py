"""Compiled: reads and makes NumPy arrays through NumPy 2's C structs and API."""

from typing import Any

from halfcat.backends.dtypes import NUMBERS, DtypeTable
from halfcat.backends.natives import Natives
from halfcat.backends.numpy.internals import SWAPPED, WRITEABLE, Array
from halfcat.core.build import MAX_BYTES, as_layout, new_axes
from halfcat.core.modes import CUT
from halfcat.core.status import OK, UNSUPPORTED, UNSUPPORTED_DTYPE, UNSUPPORTED_OUT
from halfcat.core.table import NUMBER_SHIFT, WIDTH_MASK, Table, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, pointer_to, words_at
from halfcat.jit.system import decref, extern, prefetch, symbol

as_array, the_dtypes = pointer_to(Array), symbol("halfcat_numpy_dtypes", DtypeTable)
ndarray, memmap = symbol("halfcat_numpy_ndarray"), symbol("halfcat_numpy_memmap")
handler, cast_name = symbol("halfcat_numpy_handler"), symbol("halfcat_numpy_cast_name")
descr_of, new_array = extern("halfcat_PyArray_DescrFromType"), extern("halfcat_PyArray_NewFromDescr")
set_handler = extern("halfcat_PyDataMem_SetHandler")
give_errors = extern("halfcat_PyUFunc_GiveFloatingpointErrors", 32)


@compiled
def blocked() -> int:
    return OK


@compiled
def describe(address: int, view: View, mode: int) -> int:
    array = as_array(address)
    if array.type != ndarray() and array.type != memmap():
        return UNSUPPORTED
    descr = array.descr
    if not 0 <= descr.number < NUMBERS or descr.byte_order == SWAPPED or descr.metadata:
        return UNSUPPORTED_DTYPE
    view.dtype_code = the_dtypes().by_number[descr.number]
    view.address, view.rank, view.sizes, view.strides = array.data, array.rank, array.sizes, array.strides
    view.unit, view.order = 1, 0
    if mode & CUT and not array.flags & WRITEABLE:
        return UNSUPPORTED_OUT
    return OK if view.dtype_code else UNSUPPORTED_DTYPE


@compiled
def peek(address: int, model: int, mode: int) -> tuple[int, int, Any, Any]:
    array, known = as_array(address), as_array(model)
    if (
        array.type == known.type
        and address_of(array.descr) == address_of(known.descr)
        and array.rank == known.rank
    ):
        return array.data, MAX_BYTES, array.sizes, array.strides
    return 0, 0, words_at(0), words_at(0)


@compiled
def prefetch_metadata(near: int, far: int) -> None:
    prefetch(far)
    prefetch(far + 64)
    if as_array(near).type == ndarray():
        prefetch(as_array(near).sizes)


@compiled
def arrange(table: Table, stack: int, order: Any) -> None:
    """NumPy's rule: an axis moves outside another only if every input that has both runs that way."""
    for d in range(table.rank):
        place = d
        for k in range(d - 1, -1, -1):
            outside = inside = False
            at = table.layouts
            while at < table.layouts_end and not inside:
                mine, other = as_layout(at).dims[d], as_layout(at).dims[order[k]]
                if mine.size != 1 and other.size != 1:
                    inside = abs(mine.stride) <= abs(other.stride)
                    outside = True
                at += table.layout_bytes
            if inside:
                break
            if outside:
                place = k
        for k in range(d, place, -1):
            order[k] = order[k - 1]
        order[place] = d


@compiled
def create(dtype_code: int, rank: int, sizes: Any, strides: Any, pooled_bytes: int) -> int:
    steps = new_axes()
    for d in range(rank):
        steps[d] = strides[d] * (dtype_code & WIDTH_MASK)
    previous = set_handler(handler()) if pooled_bytes else 0
    if pooled_bytes and previous == 0:
        return 0
    array = new_array(ndarray(), descr_of(dtype_code >> NUMBER_SHIFT), rank, sizes, steps, 0, 0, 0)
    if previous:
        decref(set_handler(previous))
        decref(previous)
    return array


@compiled
def finish(written: int, flags: int) -> int:
    """Warn of overflow in a cast, or raise, as ``np.errstate`` says."""
    return give_errors(cast_name(), flags) if flags else 0


def natives() -> Natives:
    return Natives("numpy", blocked, describe, arrange, create, finish, prefetch_metadata, peek)
