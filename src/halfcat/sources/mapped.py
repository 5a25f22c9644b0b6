"""Memory-mapped files, and pickles of mapped arrays that name the file instead of holding its contents."""

import ctypes
import mmap
import os
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfcat.backends import is_tensor

_MAPS = Path("/proc/self/maps")
_TORCH_SHARED_MEMORY = "/dev/shm/torch_"


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *(ctypes.c_int,) * 3, ctypes.c_int64)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc


class _Mapping:
    """Unlike ``mmap.mmap`` it keeps no descriptor, so more shards can be mapped than files can be open."""

    def __init__(self, path: str | os.PathLike[str], writable: bool) -> None:
        with open(path, "r+b" if writable else "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
            address = _libc().mmap(None, size or 1, protection, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), os.fspath(path))
        weakref.finalize(self, _libc().munmap, address, size or 1).atexit = False
        data = (address, not writable)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


def map_file(path: str | os.PathLike[str], writable: bool = False) -> np.ndarray:
    """The bytes of a file as a uint8 array. The file stays mapped while any view of the array lives."""
    return np.asarray(_Mapping(path, writable))


class _Call:
    """Unpickles as ``function(*arguments)``."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> Any:
        return self.call


def _reopen(path: str, writable: bool, inode: int, size: int) -> np.ndarray:
    now = os.stat(path)
    if now.st_ino != inode or now.st_size != size:  # np.save writes over a file, which keeps its inode
        raise ValueError(f"{path} has been replaced or resized since it was mapped")
    return map_file(path, writable)


def _view(content: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, content, offset, strides)
    # By way of ctypes, since torch warns about read-only arrays.
    memory: Any = (ctypes.c_char * (len(content) - offset)).from_address(content.ctypes.data + offset)
    memory.owner = content
    flat = import_module("torch").frombuffer(memory, dtype=dtype, count=len(memory) // dtype.itemsize)
    return flat.as_strided(shape, [stride // dtype.itemsize for stride in strides])


def address_and_strides(array: Any) -> tuple[int, tuple[int, ...]]:
    """Where an array or tensor starts, and its strides in bytes."""
    if is_tensor(array):
        return array.data_ptr(), tuple([stride * array.itemsize for stride in array.stride()])
    return array.__array_interface__["data"][0], array.strides


class _Region(NamedTuple):
    start: int
    stop: int
    origin: int  # the address that the file's first byte has, or would have
    path: str
    writable: bool


class MappedFiles:
    """The files that this process has mapped now, by whatever library.

    Deleted files are left out, and so are copy-on-write mappings, which may differ from their files.
    """

    def __init__(self) -> None:
        self._regions: list[_Region] = []
        self._files: dict[tuple[str, bool], _Call] = {}
        for line in os.fsdecode(_MAPS.read_bytes()).split("\n") if _MAPS.exists() else ():
            if "/" not in line or line.endswith(" (deleted)"):
                continue
            span, mode, offset, _, _, path = line.split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split("-"))
            if (mode[1], mode[3]) != ("w", "p") and not path.startswith(_TORCH_SHARED_MEMORY):
                self._regions.append(_Region(start, stop, start - int(offset, 16), path, mode[1] == "w"))

    def region_of(self, array: Any) -> _Region | None:
        """The mapping that holds the first element of ``array``."""
        address = address_and_strides(array)[0]
        i = bisect_right(self._regions, address, key=lambda region: region.start) - 1
        return self._regions[i] if i >= 0 and address < self._regions[i].stop and array.nbytes else None

    def reference(self, array: Any) -> Any:
        """What to pickle for ``array``, so that it comes back as a view of the same file if it is one."""
        region = self.region_of(array)
        if region is None or not os.path.isfile(region.path):
            return array
        key = region.path, region.writable
        if key not in self._files:
            status = os.stat(region.path)
            self._files[key] = _Call(_reopen, *key, status.st_ino, status.st_size)
        address, strides = address_and_strides(array)
        return _Call(
            _view, self._files[key], address - region.origin, tuple(array.shape), strides, array.dtype
        )


def by_reference(values: Sequence[Any]) -> list[Any]:
    """``values``, with a stand-in for each mapped array or tensor that reopens its file when unpickled."""
    files = MappedFiles()
    return [files.reference(x) if isinstance(x, np.ndarray) or is_tensor(x) else x for x in values]
