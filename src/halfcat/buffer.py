"""``Buffer``: a join that grows, with room to spare so that an append copies only what is new."""

import math
import sys
from operator import index
from typing import Any

import numpy as np

from halfcat.cpu.state import POOLED_BYTES
from halfcat.errors import CastError, ShapeError
from halfcat.hosts import host_of, is_tensor
from halfcat.joins import UNSET, cat, either_name
from halfcat.plan.shapes import NO_AXIS, Shape, checked_axis, first_difference, is_skipped, piece_shape
from halfcat.plan.verdicts import CAT, TINY_BYTES

#: New memory holds this many times what is needed. Trades spare memory against copies of the old values.
GROWTH = 2


def uninitialised(library: Any, shape: Shape, dtype: Any) -> Any:
    """``library.empty`` on the CPU, in recycled memory if it is large."""
    if math.prod(shape) * dtype.itemsize >= POOLED_BYTES:
        model = library.broadcast_to(library.empty((), dtype=dtype, device="cpu"), shape)
        pieces = host_of(model).run("blanks", model, 0, CAT, shape[:1])
        if type(pieces) is not int:
            return pieces[0]
    return library.empty(shape, dtype=dtype, device="cpu")


def _storage_for(x: Any, shape: Shape, dtype: Any) -> tuple[Any, Any]:
    """New memory where ``x`` lives, twice: to hand out views of, and to write through."""
    if not is_tensor(x):
        storage = uninitialised(np, shape, dtype)
        return storage, storage
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # an inference tensor could not be written once that mode has ended
        pooled = x.is_cpu and type(x) is torch.Tensor
        storage = uninitialised(torch, shape, dtype) if pooled else x.new_empty(shape, dtype=dtype)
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
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "a Buffer cannot record gradients, but the input requires them: append x.detach(), append under "
            "torch.no_grad(), or keep the inputs in a list and join them with hc.cat"
        )
    return x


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
        self._dtype, self._window = dtype, sys.maxsize if window is None else index(window)
        self.clear()

    def clear(self) -> None:
        """Forget the contents, with their shape and dtype. Views handed out keep their memory."""
        self._storage: Any = None
        self._writer: Any = None
        # The contents are the storage from `start` to `end` on `axis`. Nothing before `end` is written again.
        self._axis = self._start = self._end = self._capacity = 0
        self._before: tuple[slice, ...] = ()
        # The type, shape, dtype and device of the last input, if another such can skip the checks.
        self._usual: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        """The size on ``dim``."""
        return self._end - self._start

    @property
    def data(self) -> Any:
        """All that has been appended, or the last ``window`` of it."""
        if self._storage is None:
            raise ShapeError("the buffer has no data: nothing has been appended since it was made or cleared")
        return self._storage[(*self._before, slice(self._start, self._end))]

    def append(self, x: Any) -> Any:
        """Add ``x`` at the end of ``dim`` and return ``data``. After an error the buffer is as it was."""
        usual = self._usual
        if usual and type(x) is usual[0] and (x.shape, x.dtype, x.device) == usual[1]:
            end = self._end + usual[2]
            if end <= self._capacity and not getattr(x, "requires_grad", False):
                self._writer[(*self._before, slice(self._end, end))] = x
                self._start, self._end = max(self._start, end - self._window), end
                return self._storage[(*self._before, slice(self._start, end))]
        self._append_checked(_checked(x))
        return self.data

    def _fitted(self, x: Any) -> tuple[Any, int]:
        """``x``, and the axis on which it joins the contents."""
        held, shape = self._storage, tuple(x.shape)
        if held is not None and is_tensor(held) != is_tensor(x):
            kinds = type(x).__name__, type(held).__name__
            raise TypeError(
                "the input is a {}, but the buffer holds a {}: hosts cannot be mixed".format(*kinds)
            )
        if held is not None and held.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, but the buffer is on {held.device}")
        if held is None or is_skipped(held.shape, held.ndim):
            if not shape:
                raise ShapeError("the input has rank 0, but a Buffer needs rank 1 or more: append x[None]")
            return x, 0 if is_skipped(shape, x.ndim) else checked_axis(self._dim, x.ndim, "the input")
        axis, outline = self._axis, tuple(held.shape)
        if is_skipped(shape, x.ndim):
            return x.reshape(piece_shape(outline, axis, 0, drop=False)), axis
        if x.ndim != held.ndim or first_difference(shape, outline, x.ndim, axis) != NO_AXIS:
            raise ShapeError(
                f"the input has shape {shape}, but the buffer holds {tuple(self.data.shape)}: "
                f"only the sizes in dim {axis} may differ"
            )
        return x, axis

    def _dtype_with(self, x: Any) -> Any:
        held = self._storage
        if self._dtype is not None:
            if is_tensor(x) and type(self._dtype) is not type(x.dtype):
                raise TypeError(f"dtype must be a torch.dtype for torch inputs, not {self._dtype!r}")
            return self._dtype if is_tensor(x) else np.dtype(self._dtype)
        dtype = host_of(x).promote(x.dtype if held is None else held.dtype, x.dtype)
        if dtype is None:
            raise CastError(f"the input has dtype {x.dtype}, which cannot join the buffer's {held.dtype}")
        return dtype

    def _append_checked(self, x: Any) -> None:
        x, axis = self._fitted(x)
        dtype, before, extent = self._dtype_with(x), (slice(None),) * axis, x.shape[axis]
        if extent > self._window:
            x, extent = x[(*before, slice(-self._window, None))], self._window
        storage, writer, end = self._storage, self._writer, self._end
        kept = min(len(self), self._window - extent)
        if end + extent > self._capacity or not self._capacity or dtype != storage.dtype:
            shape = piece_shape(tuple(x.shape), axis, GROWTH * (kept + extent), drop=False)
            storage, writer = _storage_for(x, shape, dtype)
            if kept:
                cat([self._writer[(*before, slice(end - kept, end))]], out=writer[(*before, slice(kept))])
            end = kept
        cat([x], out=writer[(*before, slice(end, end + extent))])
        self._storage, self._writer, self._capacity = storage, writer, storage.shape[axis]
        self._axis, self._before, self._start, self._end = axis, before, end - kept, end + extent
        # The host's assignment is the faster for a small input, and the kernels for a large one.
        is_small = 0 < x.nbytes < TINY_BYTES
        self._usual = (type(x), (x.shape, x.dtype, x.device), extent) if is_small else None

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
