"""``Buffer``: a join that grows, with room to spare so that an append copies only what is new."""

import math
import os
import sys
import threading
from contextlib import nullcontext
from operator import index
from typing import Any

import numpy as np

from halfcat.backends import BY_TYPE, backend_of, is_tensor
from halfcat.backends.base import Backend, is_traced
from halfcat.backends.numpy.backend import NUMPY
from halfcat.core.modes import ALIKE, APPEND, CAT, FRESH
from halfcat.core.shapes import NO_AXIS, Shape, checked_axis, first_difference, is_skipped, piece_shape
from halfcat.dispatch import Arguments, Operation, call
from halfcat.errors import CastError, ShapeError
from halfcat.joins import cat, either_name
from halfcat.ops.copy import Join, empty
from halfcat.runtime.state import POOLED_BYTES

#: New memory holds this many times what is needed. Trades spare memory against copies of the old values.
GROWTH = 2
#: The same while at most EARLY_BYTES are needed, when a move's checks cost more than its copy.
EARLY_GROWTH, EARLY_BYTES = 4, 64 * 1024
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


class _Append(Operation):
    """Writes ``(arrays, axis, None, start)`` into the spare room of ``out``, or gives None."""

    builtin = Join.builtin

    def __init__(self, mode: int) -> None:
        self.spec = CAT | APPEND | FRESH | mode

    def precheck(self, backend: Backend, args: Arguments) -> int:
        backend.note_slow_call()
        return backend.precheck(args[0], 0)

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        return None


_APPEND_ALIKE, _APPEND_CAST = _Append(ALIKE), _Append(0)


def _storage_for(x: Any, shape: Shape, dtype: Any, axis: int, used: int) -> Any:
    """New memory where ``x`` lives, of which the caller fills the first ``used`` indices."""
    if isinstance(x, np.ndarray):
        return empty(NUMPY, shape, dtype)
    torch = sys.modules["torch"]
    # An inference tensor could not be written once that mode has ended.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        # torch.save of a view stores the spare room, which must not hold old results.
        if math.prod(shape) * dtype.itemsize < POOLED_BYTES or not x.is_cpu or type(x) is not torch.Tensor:
            return x.new_zeros(shape, dtype=dtype)
        storage = empty(backend_of(x), shape, dtype)
        storage.narrow(axis, used, shape[axis] - used).zero_()
        return storage


def _write(backend: Backend | None, storage: Any, arrays: tuple[Any, ...], axis: int, start: int) -> None:
    """Write checked arrays one after another. ``backend`` is None if the storage is not on the CPU."""
    if backend and call(_APPEND_CAST, backend, storage, (arrays, axis, None, start)) is not None:
        return
    # `.data` counts versions apart, or autograd would take an append for a change to earlier views.
    writer = storage if isinstance(storage, np.ndarray) else storage.data
    for x in arrays:
        end = start + x.shape[axis]
        place, start = (*[slice(None)] * axis, slice(start, end)), end
        if x.dtype == storage.dtype:
            writer[place] = x
        else:
            cat([x], out=writer[place])


def _checked(x: Any) -> Any:
    if type(x) is np.ndarray:
        return x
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
    growth = EARLY_GROWTH if needed * index_bytes <= EARLY_BYTES else GROWTH
    return max(min(growth * needed, largest), LEAST_BYTES // index_bytes)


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
        self._append = _APPEND_ALIKE if dtype is None else _APPEND_CAST
        self._hold(None, 0)

    def clear(self) -> None:
        """Forget the contents, with their shape and dtype. Views handed out keep their memory."""
        with nullcontext() if is_traced() else _locks[id(self) % LOCKS]:
            self._hold(None, 0)

    def _hold(self, contents: Any, axis: int) -> None:
        """Make ``contents`` the storage, with no room to spare."""
        # The storage, the index of the contents in it, and their axis. One value, so reading needs no lock.
        self._view: tuple[Any, Any, int] = contents, ..., axis
        # Where the contents end in the storage, or 0 if it has no room. Nothing before that is written again.
        self._end = 0
        # That of the storage, if the kernels may append to it.
        self._backend: Backend | None = None
        # The outline of an input that has been checked, and the axis and dtype that it joins with.
        self._usual: tuple[Any, int, Any] = None, 0, None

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
        if is_traced():
            self._append_traced(_checked(x))
            return self.data
        with _locks[id(self) % LOCKS]:
            (storage, contents, axis), backend, end = self._view, self._backend, self._end
            # The kernels check an input themselves, and decline one that does not fit.
            if backend and call(self._append, backend, storage, ((x,), axis, None, end)) is not None:
                before, end = contents[:axis], end + x.shape[axis]
            else:
                storage, backend, axis, end = self._written(_checked(x))
                before = (slice(None),) * axis
            contents = (*before, slice(end - self._window, end) if end > self._window else slice(end))
            # No call comes between these, so an interrupt cannot leave the buffer half changed.
            self._view, self._backend, self._end = (storage, contents, axis), backend, end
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

    def _written(self, x: Any) -> tuple[Any, Backend | None, int, int]:
        """Write ``x`` after the contents, moving them if need be. Returns storage, backend, axis and end."""
        outline, (usual, axis, dtype) = (type(x), x.shape, x.dtype, x.device), self._usual
        if outline != usual:
            fitted, axis = self._windowed(*self._fitted(x))
            dtype = self._dtype_with(fitted)
            self._usual, x = (outline if fitted is x else None, axis, dtype), fitted
        (storage, contents, _), backend, end, shape = self._view, self._backend, self._end, tuple(x.shape)
        extent = shape[axis]
        if end and end + extent <= storage.shape[axis] and dtype == storage.dtype:
            _write(backend, storage, (x,), axis, end)
            return storage, backend, axis, end + extent

        held: Any = None if storage is None else storage[contents]
        count = 0 if held is None else held.shape[self._view[2]]
        end = min(count + extent, self._window)
        if extent < end < count + extent:
            held = held[(*[slice(None)] * axis, slice(extent - end, None))]
        index_bytes = math.prod(shape[:axis] + shape[axis + 1 :]) * dtype.itemsize
        capacity = _capacity(end, self._window, index_bytes) if end else 0
        storage = _storage_for(x, (*shape[:axis], capacity, *shape[axis + 1 :]), dtype, axis, end)
        backend = (BY_TYPE.get(type(x)) or backend_of(x)) if getattr(x, "is_cpu", True) else None
        _write(backend, storage, (held, x) if end > extent else (x,), axis, 0)
        return storage, backend, axis, end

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
