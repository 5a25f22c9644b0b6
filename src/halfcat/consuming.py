"""A cat that frees its inputs as it goes, so that the result's pages take the place of theirs."""

import ctypes
import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from halfcat.backends import inputs_of
from halfcat.backends.base import Backend
from halfcat.core.modes import BLANK, CAT
from halfcat.core.shapes import is_skipped
from halfcat.core.status import TINY, UNSUPPORTED
from halfcat.dispatch import Arguments, attempt, call
from halfcat.ops.copy import JOINS, Join
from halfcat.runtime import control

#: The inputs are freed in about this many groups. Trades the peak against the cost of a call for each.
GROUPS = 64
#: A smaller group frees no huge page, and is not worth the call.
GROUP_BYTES = 2 * 1024 * 1024
#: A result is made in one call if it is smaller, or if the joined axis spans less: pages are then shared
#: between the inputs, and the first group would touch them all.
WORTHWHILE_BYTES = 8 * 1024 * 1024
#: The memory of smaller inputs is reclaimed in blocks of this size. Trades calls against finding such blocks.
RECLAIMED_BYTES = 256 * 1024


class _Allocate(Join):
    def precheck(self, backend: Backend, args: Arguments) -> int:
        """Every input counts, since this decides between waiting and holding them twice."""
        try:
            nbytes = sum(x.nbytes for x in args[0])
        except (AttributeError, RuntimeError):  # a list, or a sparse tensor
            return UNSUPPORTED
        return TINY if nbytes < WORTHWHILE_BYTES else backend.precheck(args[0], nbytes)

    def waits(self, backend: Backend) -> bool:
        """NumPy and torch would need twice the memory."""
        return True


def _cast_may_raise(backend: Backend, arrays: list[Any], dtype: Any) -> bool:
    """NumPy can be set to raise on overflow, which must not strike with half of the inputs gone."""
    return backend.name == "numpy" and any(
        backend.promote(own, dtype) != dtype for own in {x.dtype for x in arrays}
    )


def _reclaim(sizes: list[int], claimed: list[Any]) -> None:
    """Give back the pages of inputs of these sizes, which have just been freed.

    malloc keeps freed blocks resident, and ``malloc_trim`` would visit every hole in the heap. So blocks of
    the same sizes are allocated and their pages discarded. Unless they stayed ``claimed``, malloc would offer
    the same ones next time.
    """
    control.empty_cache()
    madvise = ctypes.CDLL(None).madvise
    large = sorted((size for size in sizes if size >= RECLAIMED_BYTES), reverse=True)
    with suppress(MemoryError):
        for size in large + [RECLAIMED_BYTES] * ((sum(sizes) - sum(large)) // RECLAIMED_BYTES):
            claimed.append(block := np.empty(size, np.uint8))
            start = -(-block.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (block.ctypes.data + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def join_and_release(arrays: list[Any], dim: int, dtype: Any) -> Any:
    """The cat of ``arrays``, which it empties; or None, with the list untouched, if that saves nothing."""
    backend = inputs_of(arrays)[1]
    result = attempt(_Allocate(CAT | BLANK), backend, None, (arrays, dim, dtype))
    if result is None or result.nbytes < WORTHWHILE_BYTES or _cast_may_raise(backend, arrays, result.dtype):
        return None
    axis = dim % result.ndim
    stride = result.strides[axis] if backend.name == "numpy" else result.stride(axis) * result.itemsize
    if result.shape[axis] * stride < WORTHWHILE_BYTES:
        return None

    groups = min(GROUPS, result.nbytes // GROUP_BYTES)
    extents = [0 if is_skipped(shape, len(shape)) else shape[axis] for shape in backend.shapes(arrays)]
    end, before = result.shape[axis], (slice(None),) * axis
    claimed: list[Any] = []
    try:
        while end:
            first, start = len(arrays), end
            while start and (end - start) * groups < result.shape[axis]:
                first -= 1
                start -= extents[first]
            call(JOINS[CAT], backend, result[(*before, slice(start, end))], (arrays[first:], axis, None))
            released = [(weakref.ref(x), x.nbytes) for x in arrays[first:]]
            del arrays[first:]
            end = start
            if sizes := [nbytes for alive, nbytes in released if alive() is None]:
                _reclaim(sizes, claimed)
    except BaseException:  # an interrupt: views of the result stand in for the inputs that are gone
        start = sum(extents[: len(arrays)])
        for extent in extents[len(arrays) :]:
            arrays.append(result[(*before, slice(start, start + extent))])
            start += extent
        raise
    return result
