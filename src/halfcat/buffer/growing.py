"""``Buffer``: a join that grows, with room to spare so that an append copies only what is new."""

import sys
from contextlib import nullcontext
from operator import index
from typing import Any

import numpy as np

from halfcat.backends import backend_of, is_tensor
from halfcat.backends.base import is_traced
from halfcat.core.shapes import NO_AXIS, Shape, checked_axis, first_difference, is_skipped, piece_shape
from halfcat.core.status import TINY_BYTES
from halfcat.errors import CastError, ShapeError
from halfcat.joins import UNSET, cat, either_name
from halfcat.ops.copy import empty

#: New memory holds this many times what is needed. Trades spare memory against copies of the old values.
GROWTH = 2
#: The least room that is made. Trades the memory of many short buffers against their first few moves.
LEAST_BYTES = 32 * 1024


def _storage_for(x: Any, shape: Shape, dtype: Any) -> tuple[Any, Any]:
    """New memory where ``x`` lives, twice: to hand out views of, and to write through."""
    if not is_tensor(x):
        storage = empty(backend_of(x), shape, dtype)
        return storage, storage
    torch = sys.modules["torch"]
    # An inference tensor could not be written once that mode has ended.
    with torch.inference_mode(False) if is_traced() or torch.is_inference_mode_enabled() else nullcontext():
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
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
    if has_tangent or (x.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            "a Buffer cannot record gradients, but the input requires them: append x.detach(), append under "
            "torch.no_grad(), or keep the inputs in a list and join them with hc.cat"
        )
    return x


def _outline(x: Any) -> tuple[Any, ...]:
    return type(x), x.shape, x.dtype, x.device


class Buffer:
    """Replaces ``x = cat([x, new], dim)`` in a loop. An append costs, on average, only its own bytes.

    ``dtype`` casts each input; without it, dtypes are promoted as by ``cat``. ``window=n`` keeps the last
    ``n`` indices of ``dim``. What ``append`` and ``data`` give is a view, which no later call changes.

    >>> recent = hc.Buffer(window=3)
    >>> recent.append(np.array([1, 2]))
    array([1, 2])
    >>> recent.append(np.array([3, 4]))
    array([2, 3, 4])
    """

    def __init__(
        self, dim: int = 0, *, dtype: Any = None, window: int | None = None, axis: int = UNSET
    ) -> None:
        if window is not None and index(window) < 1:
            raise ValueError(f"window must be 1 or more, not {window}")
        self._dim = index(dim if axis is UNSET else either_name(dim, axis))
        self._dtype, self._window = dtype, sys.maxsize if window is None else min(index(window), sys.maxsize)
        self.clear()

    def clear(self) -> None:
        """Forget the contents, with their shape and dtype. Views handed out keep their memory."""
        self._storage: Any = None
        self._writer: Any = None
        # The start and end of the contents on the storage's axis. Nothing before the end is written again.
        self._span = [0, 0]
        self._axis = self._capacity = 0
        self._before: tuple[slice, ...] = ()
        # The outline of the last input, if another such can skip the checks.
        self._usual: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        """The size on ``dim``."""
        return self._span[1] - self._span[0]

    @property
    def data(self) -> Any:
        """All that has been appended, or the last ``window`` of it."""
        if self._storage is None:
            raise ShapeError("the buffer has no data: nothing has been appended since it was made or cleared")
        return self._storage[(*self._before, slice(*self._span))]

    def append(self, x: Any) -> Any:
        """Add ``x`` at the end of ``dim`` and return ``data``. After an error the buffer is as it was."""
        x, (start, end) = _checked(x), self._span
        if _outline(x) == self._usual and (stop := end + x.shape[self._axis]) <= self._capacity:
            self._writer[(*self._before, slice(end, stop))] = x
            self._span = [max(start, stop - self._window), stop]
        else:
            self._append_checked(x)
        return self.data

    def _fitted(self, x: Any) -> tuple[Any, int]:
        """``x``, and the axis on which it joins the contents."""
        held, shape = self._storage, tuple(x.shape)
        if held is not None and is_tensor(held) != is_tensor(x):
            kinds = type(x).__name__, type(held).__name__
            raise TypeError(
                "the input is a {}, but the buffer holds a {}: arrays and tensors cannot be mixed".format(
                    *kinds
                )
            )
        if held is not None and held.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, but the buffer is on {held.device}")
        if held is None or is_skipped(held.shape, held.ndim):
            if not shape:
                raise ShapeError("the input has rank 0, but a Buffer needs rank 1 or more: append x[None]")
            return x, 0 if is_skipped(shape, x.ndim) else checked_axis(self._dim, x.ndim, "the input")
        axis, room = self._axis, tuple(held.shape)
        if is_skipped(shape, x.ndim):
            return x.reshape(piece_shape(room, axis, 0, drop=False)), axis
        if x.ndim != held.ndim or first_difference(shape, room, x.ndim, axis) != NO_AXIS:
            raise ShapeError(
                f"the input has shape {shape}, but the buffer holds {tuple(self.data.shape)}: "
                f"only the sizes in dim {axis} may differ"
            )
        return x, axis

    def _dtype_with(self, x: Any) -> Any:
        held = self._storage
        if self._dtype is not None:
            dtype = backend_of(x).checked_dtype(self._dtype)
            if not dtype.itemsize:
                raise TypeError(f"dtype {dtype} has no length: give one, as in 'U16', or give no dtype")
            return dtype
        dtype = backend_of(x).promote(x.dtype if held is None else held.dtype, x.dtype)
        if dtype is None:
            raise CastError(f"the input has dtype {x.dtype}, which cannot join the buffer's {held.dtype}")
        return dtype

    def _append_checked(self, x: Any) -> None:
        x, axis = self._fitted(x)
        dtype, before, extent = self._dtype_with(x), (slice(None),) * axis, x.shape[axis]
        if extent > self._window:
            x, extent = x[(*before, slice(-self._window, None))], self._window
        storage, writer, end = self._storage, self._writer, self._span[1]
        kept = min(len(self), self._window - extent)
        if end + extent > self._capacity or not self._capacity or dtype != storage.dtype:
            least = LEAST_BYTES * extent // x.nbytes if x.nbytes else 0
            shape = piece_shape(tuple(x.shape), axis, max(GROWTH * (kept + extent), least), drop=False)
            storage, writer = _storage_for(x, shape, dtype)
            if is_tensor(x):  # torch.save of a view stores the spare room, which must not hold old results
                writer.narrow(axis, kept + extent, shape[axis] - kept - extent).zero_()
            if kept:
                cat([self._writer[(*before, slice(end - kept, end))]], out=writer[(*before, slice(kept))])
            end = kept
        cat([x], out=writer[(*before, slice(end, end + extent))])
        self._storage, self._writer, self._capacity = storage, writer, storage.shape[axis]
        self._axis, self._before, self._span = axis, before, [end - kept, end + extent]
        # The backend's assignment is the faster for a small input, and the kernels for a large one.
        self._usual = _outline(x) if 0 < x.nbytes < TINY_BYTES else None

    def __getstate__(self) -> tuple[Any, ...]:
        """For copies too: two buffers with one storage would overwrite each other's appends."""
        return self._dim, self._dtype, self._window, None if self._storage is None else cat([self.data])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dim, self._dtype, self._window, contents = state
        self.clear()
        if contents is not None:
            self.append(contents)

    def __repr__(self) -> str:
        if self._storage is None:
            return f"<Buffer on dim {self._dim}, empty>"
        return f"<Buffer on dim {self._dim}, {self._storage.dtype} {tuple(self.data.shape)}>"
