"""The route of a join or a cut: to the kernels if they take it, and otherwise to the backend."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable
from operator import index
from typing import Any

from halfcat.backends.binding import Arrays, Binding
from halfcat.core.shapes import Shape, joined_shape, piece_shape
from halfcat.core.status import (
    CAT,
    CUT,
    FRESH,
    INPUT_BYTES,
    MODE_ACTIVE,
    OVERLAP,
    REQUIRES_GRAD,
    STACK,
    TINY_BYTES,
)
from halfcat.errors import CastError, ShapeError
from halfcat.runtime.state import POOLED_BYTES

DYNAMO = "torch._dynamo"
_modules = sys.modules


def is_traced() -> bool:
    """Whether torch.compile is reading this code. It must not meet a compiled function."""
    return DYNAMO in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def check_one_target(dtype: Any, out: Any) -> None:
    if dtype is not None and out is not None:
        raise TypeError("give dtype or out, not both: out has a dtype of its own")


class Backend(Binding):
    """A library of arrays. Subclasses say how to read its arrays and how it does the work itself."""

    title: str
    array_type: Any
    int32: Any
    int64: Any
    #: The backend's own cat and stack, indexed by CAT and STACK.
    plain_joins: tuple[Callable[..., Any], Callable[..., Any]]

    def __init__(self) -> None:
        super().__init__()
        self._shortcut = self.array_type, self.plain_joins
        #: ``join(arrays, dim, mode, dtype, out)``: a cat, or with STACK as the mode, a stack.
        self.join: Callable[..., Any] = self._join_when_cold

    def load(self) -> None:
        super().load()
        self.join = self._join

    @abstractmethod
    def shapes(self, arrays: Arrays, label: str = "input") -> list[Shape]:
        """Their shapes, or a TypeError if one does not belong to this backend."""

    @abstractmethod
    def may_overlap(self, first: Arrays, second: Arrays) -> bool:
        """Whether writing to one of ``second`` might change one of ``first``, or that cannot be told."""

    @abstractmethod
    def checked_dtype(self, dtype: Any) -> Any:
        """The backend's dtype for a caller's ``dtype=``, or a TypeError."""

    @abstractmethod
    def is_resized(self, out: Any) -> bool:
        """Whether the backend would give a join's ``out`` the shape that it needs."""

    @abstractmethod
    def join_itself(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        """The join by the backend's own functions. ``out`` has been checked and overlaps no input."""

    @abstractmethod
    def cut_itself(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        """The cut by the backend's own functions."""

    @abstractmethod
    def fill_pieces(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        """The same into ``out``, which has been checked and does not overlap ``whole``."""

    @abstractmethod
    def assign(self, targets: Arrays, sources: Arrays) -> None:
        """Copy each source into its target, having first made sure that all can be written."""

    @abstractmethod
    def as_array(self, value: Any, dtype: Any = None) -> Any:
        """``value`` as this backend's array, cast if need be. New arrays are on the CPU."""

    @abstractmethod
    def held(self, fill: Any, dtype: Any) -> Any:
        """What to store for ``fill``, or None if ``dtype`` would lose it. A float may be rounded."""

    @abstractmethod
    def pad_itself(self, array: Any, shape: Shape, box: tuple[slice, ...], fill: Any) -> Any:
        """An array of ``shape`` that holds ``array`` in ``box``, and the number ``fill`` elsewhere."""

    def in_mode(self) -> bool:
        """Whether a mode, transform or trace has to see the library's own operations."""
        return is_traced()

    def record_padding(self, result: Any, arrays: Arrays, boxes: list[tuple[slice, ...]]) -> Any:
        """``result``, with gradients that flow from each box to its input."""
        return result

    def is_worth_recording(self, arrays: Arrays, pieces: int) -> bool:
        """Whether a copy of ``arrays`` saves more than recording its gradients from Python costs."""
        return False

    def join_recorded(self, arrays: Arrays, dim: int, mode: int, dtype: Any) -> Any:
        """A join on the kernels that records gradients, or a status."""
        return REQUIRES_GRAD

    def cut_recorded(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        """A cut on the kernels that records gradients, or a status."""
        return REQUIRES_GRAD

    def _join_when_cold(self, arrays: Arrays, dim: Any, mode: int, dtype: Any, out: Any) -> Any:
        """Sends a tiny call straight to the backend. Each Python call here would cost it a tenth more."""
        if dtype is None and out is None and not (DYNAMO in _modules and is_traced()):
            plain, joins = self._shortcut
            for array in arrays:
                if type(array) is not plain:
                    break
            else:
                try:
                    if (arrays[0].nbytes + INPUT_BYTES) * len(arrays) < self.tiny_bytes:
                        result = joins[mode](arrays, dim)
                        if result.nbytes >= TINY_BYTES:  # the first input misled the estimate
                            self.tiny_bytes = 0
                        return result
                except Exception:  # the full route finds the cause, or skips inputs of shape (0,)
                    pass
        return self._join(arrays, dim, mode, dtype, out)

    def _join(self, arrays: Arrays, dim: Any, mode: int, dtype: Any, out: Any) -> Any:
        result = (
            MODE_ACTIVE if DYNAMO in _modules and is_traced() else self.copy(arrays, dim, mode, dtype, out)
        )
        if type(result) is not int:
            return result
        if type(dim) is not int:
            return self._join(arrays, index(dim), mode, dtype, out)
        if result != MODE_ACTIVE and self.supply(result):
            result = self.run("copy", arrays, dim, mode, dtype, out)
        if type(result) is int and result == REQUIRES_GRAD and out is None:
            result = self.join_recorded(arrays, dim, mode, dtype)
        if type(result) is not int:
            return result
        if out is not None:
            self.check_out(arrays, dim, mode, dtype, out)
            if result == OVERLAP or self.may_overlap(arrays, [out]):
                arrays, dim, mode = [self.join(arrays, dim, mode, out.dtype, None)], 0, CAT
        try:
            return self.join_itself(arrays, dim, mode, dtype, out)
        except (ValueError, RuntimeError, IndexError, TypeError, OverflowError):
            try:
                joined_shape(self.shapes(arrays), dim, stack=bool(mode & STACK))
                if dtype is not None and self.name == "numpy":
                    self.check_casts(arrays, dtype)
            except (ValueError, TypeError) as cause:
                raise cause from None
            raise

    def check_out(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> None:
        check_one_target(dtype, out)
        needed = joined_shape(self.shapes(arrays), dim, stack=bool(mode & STACK))
        (shape,) = self.shapes([out], "out")
        if shape != needed and not self.is_resized(out):
            raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
        self.check_casts(arrays, out.dtype)

    def check_casts(self, arrays: Arrays, dtype: Any) -> None:
        for i, array in enumerate(arrays):
            if hasattr(array, "dtype") and not self.can_cast(array.dtype, dtype):
                raise CastError(f"input {i} has dtype {array.dtype}, which cannot be cast to {dtype}")

    def attempt(self, entry: str, *arguments: Any) -> Any:
        """The result of a builtin, or None: a short way for calls whose full checks cost Python a loop."""
        result = MODE_ACTIVE if DYNAMO in _modules and is_traced() else getattr(self, entry)(*arguments)
        if type(result) is int and result != MODE_ACTIVE and self.supply(result):
            result = self.run(entry, *arguments)
        return None if type(result) is int else result

    def empty(self, shape: Shape, dtype: Any) -> Any:
        """An uninitialised row-major array on the CPU, in recycled memory if it is large."""
        library = _modules[self.name]
        if math.prod(shape) * dtype.itemsize >= POOLED_BYTES:
            model = library.broadcast_to(library.empty((), dtype=dtype, device="cpu"), shape)
            pieces = self.run("allocate_outputs", model, 0, CAT, shape[:1])
            if type(pieces) is not int:
                return pieces[0]
        return library.empty(shape, dtype=dtype, device="cpu")

    def cut_on_kernels(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        """New pieces, or a status."""
        pieces = self.allocate_outputs(whole, axis, mode, extents)
        if type(pieces) is int and self.supply(pieces):
            pieces = self.run("allocate_outputs", whole, axis, mode, extents)
        if type(pieces) is int:
            return pieces
        result = self.copy(pieces, axis, mode | CUT | FRESH, None, whole)
        if type(result) is int and self.supply(result):
            result = self.run("copy", pieces, axis, mode | CUT | FRESH, None, whole)
        return result if type(result) is int else pieces

    def cut(self, whole: Any, axis: int, mode: int, extents: Shape, out: Arrays | None) -> tuple[Any, ...]:
        """Cut ``whole`` into pieces of checked ``extents``; with STACK in ``mode``, without the axis."""
        if out is not None:
            return self._cut_into(whole, axis, mode, extents, tuple(out))
        result: Any = (
            MODE_ACTIVE
            if DYNAMO in _modules and is_traced()
            else self.cut_on_kernels(whole, axis, mode, extents)
        )
        if type(result) is not int:
            return result
        if result == REQUIRES_GRAD:
            result = self.cut_recorded(whole, axis, mode, extents)
        return self.cut_itself(whole, axis, mode, extents) if type(result) is int else result

    def _cut_into(self, whole: Any, axis: int, mode: int, extents: Shape, out: tuple[Any, ...]) -> Any:
        if len(out) != len(extents):
            raise ShapeError(f"out holds {len(out)} arrays, but there are {len(extents)} pieces")
        if out and self.attempt("copy", out, axis, mode | CUT, extents, whole) is not None:
            return out
        outline = tuple(whole.shape)
        needed = {size: piece_shape(outline, axis, size, drop=bool(mode & STACK)) for size in set(extents)}
        fits = True
        for i, (target, shape, size) in enumerate(zip(out, self.shapes(out, "out"), extents, strict=True)):
            if shape != needed[size]:
                fits = False
                if 0 not in shape or not self.is_resized(target):
                    raise ShapeError(f"out {i} has shape {shape}, but shape {needed[size]} is needed")
            if target.dtype != whole.dtype:
                raise CastError(f"out {i} has dtype {target.dtype}, but the input's {whole.dtype} is needed")
        # The attempt above declines pieces without elements, whose place among the others it cannot see.
        if not (fits and 0 in extents) or self.attempt("copy", out, axis, mode | CUT, None, whole) is None:
            if self.may_overlap([whole], out):
                self.assign(out, self.cut(whole, axis, mode, extents, None))
            else:
                self.fill_pieces(out, whole, axis, mode, extents)
        return out
