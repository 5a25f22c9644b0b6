"""The C library's ``mmap``. Python's own takes no address, and holds a descriptor open for each mapping."""

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

import numpy as np

from halfcat.runtime.state import HUGE_PAGE


@cache
def _function(name: str, arity: int, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *[ctypes.c_ssize_t] * arity, use_errno=True)((name, ctypes.pythonapi))


def call_libc(name: str, *arguments: int, result: Any = ctypes.c_int) -> int:
    """Call a C function of integers. It raises OSError where that returns -1."""
    if (value := _function(name, len(arguments), result)(*arguments)) == -1:
        raise OSError(ctypes.get_errno(), f"{name} failed: {os.strerror(ctypes.get_errno())}")
    return value


def _map(hint: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    return call_libc("mmap", hint, size, protection, flags, descriptor, 0, result=ctypes.c_ssize_t)


class Region:
    """Memory that arrays and tensors refer to. It dies with the last view of it, of whatever kind."""

    def __init__(self, owner: Any, address: int, nbytes: int, *, writable: bool = True) -> None:
        self.owner, self.address, self.nbytes = owner, address, nbytes
        data = address, not writable
        self.__array_interface__ = {"data": data, "shape": (nbytes,), "typestr": "|u1", "version": 3}

    def as_bytes(self) -> np.ndarray:
        return np.asarray(self)


class FileMapping:
    """A shared mapping of a whole file, which lasts as long as this object."""

    def __init__(self, descriptor: int, *, writable: bool = True, for_huge_pages: bool = False) -> None:
        self.size, hint = os.fstat(descriptor).st_size, 0
        if for_huge_pages and self.size >= HUGE_PAGE:  # they need an aligned address: find room for one
            room = _map(0, self.size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            call_libc("munmap", room, self.size + HUGE_PAGE)
            hint = room + -room % HUGE_PAGE
        length, protection = self.size or 1, mmap.PROT_READ | mmap.PROT_WRITE * writable
        self.address = _map(hint, length, protection, mmap.MAP_SHARED, descriptor)
        weakref.finalize(self, call_libc, "munmap", self.address, length).atexit = False
