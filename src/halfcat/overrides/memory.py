"""Has torch's default CPU allocator take large blocks from the pool, whichever operator asks for them.

malloc maps such blocks afresh or trims them away, so each step of a model faults the same pages in again.
"""

import ctypes
import os
from ctypes import CFUNCTYPE, Structure, c_int64, c_void_p
from functools import cache

from halfcat.backends.torch import dispatcher
from halfcat.backends.torch.backend import TORCH
from halfcat.backends.torch.hook_state import AllocatorState
from halfcat.backends.torch.internals import library
from halfcat.core.table import words
from halfcat.jit.unit import Unit


class _VirtualTable(Structure):
    """That of ``c10::Allocator``. An object points to ``destructors``."""

    _fields_ = (
        *words("offset_to_top", "type_info"),
        ("destructors", c_int64 * 2),
        *words("allocate", "is_simple_data_ptr", "raw_deleter", "copy_data"),
    )


def unit() -> Unit:
    return Unit("halfcat.backends.torch.allocator", "allocator_unit", (TORCH.probe(),))


@cache
def link() -> tuple[_VirtualTable, tuple[int, int]]:
    """The allocator's new table, and the ``allocate`` for it to have when off and when on.

    It keeps the table for good, since blocks of the pool may outlive ``enable``.
    """
    from halfcat.jit import loader

    def address(symbol: str) -> int:
        return ctypes.cast(library()[symbol], c_void_p).value or 0

    allocator = CFUNCTYPE(c_int64)(address("_ZN3c1022GetDefaultCPUAllocatorEv"))()
    pointer, start = c_int64.from_address(allocator), _VirtualTable.destructors.offset
    table = loader.keep_forever(
        _VirtualTable.from_buffer_copy(_VirtualTable.from_address(pointer.value - start))
    )
    if table.is_simple_data_ptr != address("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE"):
        raise ValueError("the methods of torch's allocator are not where halfcat expects them")
    state = AllocatorState(table.allocate, CFUNCTYPE(c_int64, c_int64)(table.raw_deleter)(allocator))
    loader.publish("halfcat_torch_allocator", state)
    functions = loader.link(unit())
    if not dispatcher.can_unwind(functions["allocate"]):
        raise RuntimeError("torch's exceptions could not pass through it")
    state.delete, state.secret = functions["delete"], int.from_bytes(os.urandom(7))
    table.raw_deleter = functions["raw_deleter"]
    pointer.value = ctypes.addressof(table) + start
    return table, (table.allocate, functions["allocate"])


def turn(on: bool) -> None:
    table, methods = link()
    table.allocate = methods[on]
