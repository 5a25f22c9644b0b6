"""``Buffer``: a join that grows, with room to spare so that an append copies only what is new."""

import math
import os
import sys
import threading
from contextlib import nullcontext
from operator import index
from typing import Any

import numpy as np

from halfcat.backends import backend_of, is_tensor
from halfcat.backends.base import is_traced
from halfcat.core.shapes import NO_AXIS, Shape, checked_axis, first_difference, is_skipped, piece_shape
from halfcat.core.status import TINY_BYTES
from halfcat.errors import CastError, ShapeError
from halfcat.joins import cat, either_name
from halfcat.ops.copy import empty

#: New memory holds this many times what is needed. Trades spare memory against copies of the old values.
GROWTH = 2
#: The least room that is made. Trades the memory of many short buffers against their first few moves.
LEAST_BYTES = 32 * 1024
#: A window has room for a third more, or for this many bytes if it is smaller. The old and the new memory
#: of a move then take less than three windows.
WINDOW_SPARE_BYTES = 4 * 1024 * 1024
PICKLE_VERSION = 1
#: Buffers share this many locks, by address, so that a forked child can replace them all. A prime.
LOCKS = 61

_locks: list[threading.RLock] = []


def _renew_locks() -> None:
    _locks[:] = [threading.RLock() for _ in range(LOCKS)]


_renew_locks()
if os.name == "posix":
    os.register_at_fork(after_in_child=_renew_locks)


def _storage_for(x: Any, shape: Shape, dtype: Any) -> tuple[Any, Any]:
    """New memory where ``x`` lives, twice: to hand out views of, and to write through."""
    if not is_tensor(x):
        storage = empty(backend_of(x), shape, dtype)
        return storage, storage
    torch = sys.modules["torch"]
    # An inference tensor could not be written once that mode has ended.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        pooled = x.is_cpu and type(x) is torch.Tensor
        storage = empty(backend_of(x), shape, dtype) if pooled else x.new_empty(shape, dtype=dtype)
        # `.data` counts versions apart, or autograd would take an append for a change to earlier views.
        return storage, storage.data


def _checked(x: Any) -> Any:
    if not is_tensor(x):
        if hasattr(x, "shape") and type(x) not in (np.ndarray, np.memmap) and not isinstance(x, np.generic):
            raise TypeError(f"a Buffer holds plain arrays and tensors, not a {type(x).__name__}")
        return np.asarray(x)
    torch = sys.modules["torch"]
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        raise TypeError("a Buffer holds dense tensors, not sparse, nested or quantized ones")
    forward_ad = torch.autograd.forward_ad
    may_be_dual = getattr(forward_ad, "_current_level", 0) >= 0  # private, and only saves the call below
    has_tangent = may_be_dual and forward_ad.unpack_dual(x).tangent is not None
    if has_tangent or (x.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            "a Buffer cannot record gradients, but the input requires them: append x.detach(), append under "
            "torch.no_grad(), or keep the inputs in a list and join them with hc.cat"
        )
    return x


def _capacity(needed: int, window: int, index_bytes: int) -> int:
    """The size on the joined axis of new memory, given the bytes of one index of that axis."""
    index_bytes = max(index_bytes, 1)
    largest = window + max(window // 3, min(window, WINDOW_SPARE_BYTES // index_bytes))
    return max(min(GROWTH * needed, largest), LEAST_BYTES // index_bytes)


class Buffer:
    """Replaces ``x = cat([x, new], dim)`` in a loop. An append costs, on average, only its own bytes.

    ``dtype`` casts each input; without it, dtypes are promoted as by ``cat``. ``window=n`` keeps the last
    ``n`` indices of ``dim``. What ``append`` and ``data`` give is a view, which no later call changes.
    Threads may share a buffer.

    >>> recent = hc.Buffer(window=3)
    >>> recent.append(np.array([1, 2]))
    array([1, 2])
    >>> recent.append(np.array([3, 4]))
    array([2, 3, 4])
    """

    __module__ = "halfcat"  # the path that pickles name

    def __init__(
        self, dim: int = 0, *, dtype: Any = None, window: int | None = None, axis: int | None = None
    ) -> None:
        if window is not None and index(window) < 1:
            raise ValueError(f"window must be 1 or more, not {window}")
        self._dim = index(dim if axis is None else either_name(dim, axis))
        self._dtype, self._window = dtype, sys.maxsize if window is None else min(index(window), sys.maxsize)
        self._hold(None, 0)

    def clear(self) -> None:
        """Forget the contents, with their shape and dtype. Views handed out keep their memory."""
        with nullcontext() if is_traced() else _locks[id(self) % LOCKS]:
            self._hold(None, 0)

    def _hold(self, contents: Any, axis: int) -> None:
        """Make ``contents`` the storage, with no room to spare."""
        # The storage, the index of the contents in it, and their axis. One value, so reading needs no lock.
        self._view: tuple[Any, Any, int] = contents, ..., axis
        self._writer: Any = None
        # Positions on the storage's axis. Nothing before the end is written again.
        self._end = self._capacity = 0
        # The outline of the last input, if another such can skip the checks.
        self._usual: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        """The size on ``dim``."""
        storage, contents, axis = self._view
        return 0 if storage is None else storage[contents].shape[axis]

    @property
    def data(self) -> Any:
        """All that has been appended, or the last ``window`` of it."""
        storage, contents, _ = self._view
        if storage is None:
            raise ShapeError("the buffer has no data: nothing has been appended since it was made or cleared")
        return storage[contents]

    def append(self, x: Any) -> Any:
        """Add ``x`` at the end of ``dim`` and return ``data``. After an error the buffer is as it was."""
        x = _checked(x)
        if is_traced():
            self._append_traced(x)
            return self.data
        with _locks[id(self) % LOCKS]:
            (storage, contents, axis), writer, shape = self._view, self._writer, x.shape
            outline, usual, capacity = (type(x), shape, x.dtype, x.device), self._usual, self._capacity
            if outline == usual and (end := self._end + shape[axis]) <= capacity:
                before = contents[:-1]
                writer[(*before, slice(self._end, end))] = x
            else:
                storage, writer, axis, end = self._written(x)
                before = (slice(None),) * axis
                # The library's assignment is the faster for a small input, and the kernels for a large one.
                usual = outline if 0 < x.nbytes < TINY_BYTES and shape[axis] <= self._window else None
                capacity = storage.shape[axis]
            contents = (*before, slice(end - self._window if end > self._window else 0, end))
            # No call comes between these, so an interrupt cannot leave the buffer half changed.
            self._view, self._writer = (storage, contents, axis), writer
            self._end, self._capacity, self._usual = end, capacity, usual
            return storage[contents]

    def _fitted(self, x: Any) -> tuple[Any, int]:
        """``x``, and the axis on which it joins the contents."""
        (held, _, axis), shape = self._view, tuple(x.shape)
        if held is not None and is_tensor(held) != is_tensor(x):
            raise TypeError(
                f"the input is a {type(x).__name__}, but the buffer holds a {type(held).__name__}: "
                "arrays and tensors cannot be mixed"
            )
        if held is not None and held.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, but the buffer is on {held.device}")
        if held is None or is_skipped(held.shape, held.ndim):
            if not shape:
                raise ShapeError("the input has rank 0, but a Buffer needs rank 1 or more: append x[None]")
            return x, 0 if is_skipped(shape, x.ndim) else checked_axis(self._dim, x.ndim, "the input")
        room = tuple(held.shape)
        if is_skipped(shape, x.ndim):
            return x.reshape(piece_shape(room, axis, 0, drop=False)), axis
        if x.ndim != held.ndim or first_difference(shape, room, x.ndim, axis) != NO_AXIS:
            raise ShapeError(
                f"the input has shape {shape}, but the buffer holds {tuple(self.data.shape)}: "
                f"only the sizes in dim {axis} may differ"
            )
        return x, axis

    def _windowed(self, x: Any, axis: int) -> tuple[Any, int]:
        if self._window < sys.maxsize and x.shape[axis] > self._window:
            x = x[(*[slice(None)] * axis, slice(-self._window, None))]
        return x, axis

    def _dtype_with(self, x: Any) -> Any:
        held = self._view[0]
        if self._dtype is not None:
            dtype = backend_of(x).checked_dtype(self._dtype)
            if not dtype.itemsize:
                raise TypeError(f"dtype {dtype} has no length: give one, as in 'U16', or give no dtype")
            return dtype
        if is_traced() and (held is None or held.dtype == x.dtype):
            return x.dtype
        dtype = backend_of(x).promote(x.dtype if held is None else held.dtype, x.dtype)
        if dtype is None:
            raise CastError(f"the input has dtype {x.dtype}, which cannot join the buffer's {held.dtype}")
        return dtype

    def _append_traced(self, x: Any) -> None:
        """Into new memory of the exact size. Spare room would make torch.compile recompile as it runs out."""
        x, axis = self._windowed(*self._fitted(x))
        dtype, before, held = self._dtype_with(x), (slice(None),) * axis, len(self)
        kept = held if self._window == sys.maxsize else min(held, self._window - x.shape[axis])
        backend_of(x).check_casts([x], dtype)
        shape = piece_shape(tuple(x.shape), axis, kept + x.shape[axis], drop=False)
        joined = x.new_empty(shape, dtype=dtype) if is_tensor(x) else np.empty(shape, dtype)
        if kept:
            joined[(*before, slice(kept))] = self.data[(*before, slice(held - kept, None))]
        joined[(*before, slice(kept, None))] = x
        self._hold(joined, axis)

    def _written(self, x: Any) -> tuple[Any, Any, int, int]:
        """Write ``x`` after the contents, moving them if need be. Returns storage, writer, axis and end."""
        x, axis = self._windowed(*self._fitted(x))
        dtype, before, extent = self._dtype_with(x), (slice(None),) * axis, x.shape[axis]
        storage, writer, end = self._view[0], self._writer, self._end
        if end + extent > self._capacity or not self._capacity or dtype != storage.dtype:
            end, shape = min(len(self), self._window - extent), tuple(x.shape)
            index_bytes = math.prod(piece_shape(shape, axis, 1, drop=False)) * dtype.itemsize
            capacity = _capacity(end + extent, self._window, index_bytes) if end + extent else 0
            storage, writer = _storage_for(x, piece_shape(shape, axis, capacity, drop=False), dtype)
            if is_tensor(x):  # torch.save of a view stores the spare room, which must not hold old results
                writer.narrow(axis, end + extent, capacity - end - extent).zero_()
            if end:
                cat([self.data[(*before, slice(-end, None))]], out=writer[(*before, slice(end))])
        cat([x], out=writer[(*before, slice(end, end + extent))])
        return storage, writer, axis, end + extent

    def __getstate__(self) -> dict[str, Any]:
        """For copies too: two buffers with one storage would overwrite each other's appends."""
        storage, place, _ = self._view
        contents = None if storage is None else storage[place]
        if contents is not None and is_tensor(contents):  # pickle would store the whole storage of a view
            contents = contents.clone()
        arguments = {"dim": self._dim, "dtype": self._dtype, "window": self._window}
        return {"version": PICKLE_VERSION, "arguments": arguments, "contents": contents}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # release 0.2.0
            arguments, contents = dict(zip(("dim", "dtype", "window"), state, strict=False)), state[3]
        elif state["version"] > PICKLE_VERSION:
            raise ValueError(f"this Buffer was pickled by a newer halfcat, in format {state['version']}")
        else:
            arguments, contents = state["arguments"], state["contents"]
        Buffer.__init__(self, **arguments)
        if contents is not None:
            self.append(contents)

    def __repr__(self) -> str:
        if self._view[0] is None:
            return f"<Buffer on dim {self._dim}, empty>"
        return f"<Buffer on dim {self._dim}, {self.data.dtype} {tuple(self.data.shape)}>"
