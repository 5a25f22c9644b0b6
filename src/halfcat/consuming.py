"""A cat that frees its inputs as it goes, so that the result's pages take the place of theirs."""

import ctypes
from typing import Any

from halfcat.backends import inputs_of
from halfcat.backends.base import Backend
from halfcat.core.modes import BLANK, CAT
from halfcat.core.shapes import is_skipped
from halfcat.dispatch import attempt, call
from halfcat.ops.copy import JOINS, Join
from halfcat.settings import options

#: The inputs are freed in about this many groups. Trades the peak against the cost of a call for each.
GROUPS = 64
#: A smaller group frees no huge page, and does not repay the call.
GROUP_BYTES = 2 * 1024 * 1024
#: Smaller results are made in one call, as are those whose every input would reach into so short a stretch.
WORTHWHILE_BYTES = 8 * 1024 * 1024


class _Allocate(Join):
    def waits(self, backend: Backend) -> bool:
        """NumPy and torch would need twice the memory."""
        return True


def _cast_may_raise(backend: Backend, arrays: list[Any], dtype: Any) -> bool:
    """NumPy can be set to raise on overflow, which must not strike with half of the inputs gone."""
    return backend.name == "numpy" and any(
        backend.promote(own, dtype) != dtype for own in {x.dtype for x in arrays}
    )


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
    # glibc keeps freed blocks of up to 32 MB resident unless it is asked not to.
    give_back = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)
    try:
        with options(cache_bytes=0):
            while end:
                first, start = len(arrays), end
                while start and (end - start) * groups < result.shape[axis]:
                    first -= 1
                    start -= extents[first]
                call(JOINS[CAT], backend, result[(*before, slice(start, end))], (arrays[first:], axis, None))
                del arrays[first:]
                end = start
                give_back(0)
    except BaseException:  # an interrupt: views of the result stand in for the inputs that are gone
        start = sum(extents[: len(arrays)])
        for extent in extents[len(arrays) :]:
            arrays.append(result[(*before, slice(start, start + extent))])
            start += extent
        raise
    return result
