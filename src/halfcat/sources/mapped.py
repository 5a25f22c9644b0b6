"""Memory-mapped files, and pickles of mapped arrays that name the file instead of holding its contents."""

import ctypes
import os
from bisect import bisect_right
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfcat.backends import is_tensor
from halfcat.pickling import CallOnLoad
from halfcat.runtime.mappings import FileMapping, Region

_MAPS = Path("/proc/self/maps")
_TORCH_SHARED_MEMORY = "/dev/shm/torch_"


def map_file(path: str | os.PathLike[str], writable: bool = False) -> np.ndarray:
    """The bytes of a file as a uint8 array. It stays mapped, but not open, while any view lives."""
    with open(path, "r+b" if writable else "rb", buffering=0) as file:
        try:
            mapping = FileMapping(file.fileno(), writable=writable)
        except OSError as error:
            error.filename = os.fspath(path)
            raise
    return Region(mapping, mapping.address, mapping.size, writable=writable).as_bytes()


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


class _MappedRange(NamedTuple):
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
        self._regions: list[_MappedRange] = []
        self._files: dict[tuple[str, bool], CallOnLoad] = {}
        for line in os.fsdecode(_MAPS.read_bytes()).split("\n") if _MAPS.exists() else ():
            if "/" not in line or line.endswith(" (deleted)"):
                continue
            span, mode, offset, _, _, path = line.split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split("-"))
            if (mode[1], mode[3]) != ("w", "p") and not path.startswith(_TORCH_SHARED_MEMORY):
                self._regions.append(_MappedRange(start, stop, start - int(offset, 16), path, mode[1] == "w"))

    def region_of(self, array: Any) -> _MappedRange | None:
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
            self._files[key] = CallOnLoad(_reopen, *key, status.st_ino, status.st_size)
        address, strides = address_and_strides(array)
        return CallOnLoad(
            _view, self._files[key], address - region.origin, tuple(array.shape), strides, array.dtype
        )


def by_reference(values: Sequence[Any]) -> list[Any]:
    """``values``, with a stand-in for each mapped array or tensor that reopens its file when unpickled."""
    files = MappedFiles()
    return [files.reference(x) if isinstance(x, np.ndarray) or is_tensor(x) else x for x in values]
