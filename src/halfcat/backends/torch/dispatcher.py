"""Finds the entries of the dispatcher's table that hold the CPU kernels of ``hook_state.OPERATORS``."""

import ctypes
import platform
import sys
from ctypes import Structure, c_int64, c_void_p
from functools import cache

import torch

from halfcat.backends.torch.hook_state import OPERATORS, SYMBOLS
from halfcat.backends.torch.internals import library
from halfcat.core.table import words
from halfcat.errors import KernelsUnavailable

#: How many words of a ``c10::impl::OperatorEntry`` are searched. Its table alone has several times as many.
_ENTRY_WORDS = 100


class KernelFunction(Structure):
    """The start of ``c10::KernelFunction``. A kernel that is written in Python has no ``unboxed``."""

    _fields_ = words("functor", "boxed", "unboxed")


def can_unwind(function: int) -> bool:
    """Whether a function starts at this address, and C++ exceptions can pass through it."""
    bases, find = (c_int64 * 3)(), library()._Unwind_Find_FDE
    find.restype = c_void_p
    return bool(find(c_void_p(function + 1), bases)) and bases[2] == function


def _entry(name: str, overload: str = "") -> int:
    """The address of the OperatorEntry of an operator that exists."""
    singleton, handle = library()._ZN3c1010Dispatcher13realSingletonEv, (c_int64 * 2)()
    singleton.restype = c_void_p
    find = library()._ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_
    find(handle, c_void_p(singleton()), name.encode(), overload.encode())
    return handle[0]


def _cpu_offset() -> int:
    """Where in an entry the CPU kernel is: the two words that change when a scratch operator gets one."""
    scratch = torch.library.Library("halfcat_probe", "FRAGMENT")
    try:
        scratch.define("probe(Tensor x) -> Tensor")
        entry = (c_int64 * _ENTRY_WORDS).from_address(_entry("halfcat_probe::probe"))
        before = list(entry)
        scratch.impl("probe", torch.clone, "CPU")
        changed = [i for i, word in enumerate(before) if entry[i] != word]
    finally:
        scratch._destroy()
    if len(changed) != 2 or changed[1] != changed[0] + 1:
        raise ValueError("a CPU kernel is not where halfcat expects it")
    return changed[0] * ctypes.sizeof(c_int64)


def is_supported() -> bool:
    """Other platforms pass the address of a result in another way."""
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


@cache
def kernels() -> tuple[KernelFunction, ...]:
    """Each operator's entry, in place. Raises KernelsUnavailable if they cannot be proved to be that."""
    if not is_supported():
        raise KernelsUnavailable("enable() replaces torch's kernels on x86-64 Linux only")
    with KernelsUnavailable.instead_of_errors(f"the dispatcher of torch {torch.__version__} failed a probe"):
        for symbol in (*(operator.symbol for operator in OPERATORS), *SYMBOLS.values()):
            getattr(library(), symbol)
        offset = _cpu_offset()
        entries = (_entry(f"aten::{operator.name}", operator.overload) for operator in OPERATORS)
        found = tuple(KernelFunction.from_address(entry + offset) for entry in entries)
        if not all(can_unwind(kernel.unboxed) for kernel in found if kernel.unboxed):
            raise ValueError("a CPU kernel is not a function")
        return found
