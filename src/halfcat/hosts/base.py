"""The route of a join or a cut: to the kernels if they take it, and otherwise to the host."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from operator import index
from typing import Any

from halfcat.cpu import runtime
from halfcat.errors import CastError, ShapeError
from halfcat.hosts.elements import KINDS, Elements
from halfcat.plan.shapes import Shape, joined_shape, piece_shape
from halfcat.plan.table import KIND_MASK, KIND_SHIFT, NUMBER_SHIFT, OPAQUE, UINT8
from halfcat.plan.verdicts import (
    CAT,
    CUT,
    ELEMENT,
    FRESH,
    GRADIENT,
    INPUT_BYTES,
    KERNEL,
    MODE,
    OUT,
    OVERLAP,
    STACK,
    TINY,
    UNAVAILABLE,
)

Arrays = Sequence[Any]


class Host(ABC):
    """A library of arrays. Subclasses say how to read its arrays and how it does the work itself."""

    name: str
    title: str
    #: The host's own cat and stack, indexed by CAT and STACK.
    plain_joins: tuple[Callable[..., Any], Callable[..., Any]]

    def __init__(self) -> None:
        # The builtins of `entries`. Until a call repays loading them, stand-ins answer for them.
        self.copy: Callable[..., Any] = self._copy_when_cold
        self.blanks: Callable[..., Any] = self._blanks_when_cold
        self.loaded = False
        #: Once loaded: the arguments of the host's ``natives``, or None where compiled code cannot run.
        self.parameters: tuple[Any, ...] | None = None
        self._elements = Elements()
        self._codes: dict[Any, int] = {}

    @abstractmethod
    def is_traced(self) -> bool:
        """Whether torch.compile is reading this code. It must not meet a compiled function."""

    @abstractmethod
    def glance(self, arrays: Arrays, work: int) -> int:
        """A verdict without compiled code: ACCEPTED if these arrays and ``work`` more bytes repay loading it."""

    @abstractmethod
    def link(self) -> tuple[Any, ...] | None:
        """Publish what the compiled half needs. Returns its unit's parameters, or None if it cannot run."""

    @abstractmethod
    def element_codes(self) -> dict[Any, int]:
        """The element code for each spelling of each dtype that the kernels move."""

    @abstractmethod
    def promote(self, first: Any, second: Any) -> Any:
        """The dtype of a join of two dtypes, or None."""

    @abstractmethod
    def can_cast(self, source: Any, target: Any) -> bool:
        """Whether a join may write ``source`` into an ``out`` of ``target``."""

    @abstractmethod
    def shapes(self, arrays: Arrays, label: str = "input") -> list[Shape]:
        """Their shapes, or a TypeError if one does not belong to this host."""

    @abstractmethod
    def may_overlap(self, first: Arrays, second: Arrays) -> bool:
        """Whether writing to one of ``second`` might change one of ``first``."""

    @abstractmethod
    def is_resized(self, out: Any) -> bool:
        """Whether the host would give a join's ``out`` the shape that it needs."""

    @abstractmethod
    def join_itself(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        """The join by the host's own functions. ``out`` has been checked and overlaps no input."""

    @abstractmethod
    def cut_itself(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        """The cut by the host's own functions."""

    @abstractmethod
    def assign(self, targets: Arrays, sources: Arrays) -> None:
        """Copy each source into its target, having first made sure that all can be written."""

    def has_new_dtypes(self) -> bool:
        """Whether ``element_codes`` would now give more than it last did."""
        return False

    def repays_recording(self, arrays: Arrays, pieces: int) -> bool:
        """Whether a copy of ``arrays`` saves more than recording its gradients from Python costs."""
        return False

    def join_recorded(self, arrays: Arrays, dim: int, mode: int, dtype: Any) -> Any:
        """A join on the kernels that records gradients, or a verdict."""
        return GRADIENT

    def cut_recorded(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        """A cut on the kernels that records gradients, or a verdict."""
        return GRADIENT

    def load(self) -> None:
        from halfcat.jit import loader

        with loader.lock:
            if self.loaded:
                return
            self.parameters = parameters = self.link() if os.name == "posix" else None
            if parameters is None:
                self.copy = self.blanks = lambda *arguments: UNAVAILABLE
            else:
                runtime.start()
                self._learn_dtypes()
                loader.publish(f"halfcat_{self.name}_elements", self._elements)
                loader.publish_object(f"halfcat_{self.name}_by_dtype", self._codes)
                unit = loader.load(f"halfcat.hosts.{self.name}.native", f"{self.name}_unit", *parameters)
                self.copy, self.blanks = (loader.builtin(name, unit[name]) for name in ("copy", "blanks"))
            self.loaded = True

    def _learn_dtypes(self) -> None:
        elements, codes = self._elements, self.element_codes()
        dtypes: dict[int, Any] = {}
        for dtype, code in codes.items():
            elements.by_number[code >> NUMBER_SHIFT] = code
            dtypes.setdefault(code >> KIND_SHIFT & KIND_MASK, dtype)
        del dtypes[OPAQUE]
        for kinds in range(2, 1 << KINDS, 2):
            if members := [dtype for kind, dtype in dtypes.items() if kinds >> kind & 1]:
                elements.promoted[kinds] = codes.get(reduce(self.promote, members), 0)
        for target in dtypes.keys() - {UINT8}:
            sources = (kind for kind, dtype in dtypes.items() if self.can_cast(dtype, dtypes[target]))
            elements.accepted[target] = sum(1 << kind for kind in sources)
        self._codes.update(codes)

    def _blanks_when_cold(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        verdict = self.glance([whole], len(extents) * INPUT_BYTES)
        if verdict:
            return verdict
        self.load()
        return self.blanks(whole, axis, mode, extents)

    def _copy_when_cold(self, pieces: Arrays, dim: int, mode: int, dtype: Any, whole: Any) -> Any:
        verdict = self.glance(pieces, 0)
        if verdict:
            return verdict
        self.load()
        return self.copy(pieces, dim, mode, dtype, whole)

    def _supply(self, verdict: int) -> bool:
        """Supply the kernel or the dtypes that compiled code lacked, if that is why it declined."""
        if verdict >= KERNEL:
            runtime.load_kernel(verdict)
        elif verdict in (ELEMENT, OUT) and self.has_new_dtypes():
            self._learn_dtypes()
        else:
            return False
        return True

    def run(self, entry: str, *arguments: Any) -> Any:
        """The result or final verdict of ``copy`` or ``blanks``."""
        while type(result := getattr(self, entry)(*arguments)) is int and self._supply(result):
            pass
        return result

    def join(self, arrays: Arrays, dim: Any, mode: int, dtype: Any, out: Any) -> Any:
        result = MODE if self.is_traced() else self.copy(arrays, dim, mode, dtype, out)
        if type(result) is not int:
            return result
        if result == TINY and dtype is None and out is None:
            try:
                result = self.plain_joins[mode](arrays, dim)
            except Exception:  # the route below finds the cause, or skips inputs of shape (0,)
                result = TINY
            else:
                return result
        return self._join_declined(result, arrays, dim, mode, dtype, out)

    def _join_declined(self, verdict: int, arrays: Arrays, dim: Any, mode: int, dtype: Any, out: Any) -> Any:
        result: Any = verdict
        if verdict != MODE and (self._supply(verdict) or type(dim) is not int):
            result = self.run("copy", arrays, index(dim), mode, dtype, out)
        if type(result) is int and result == GRADIENT and out is None:
            result = self.join_recorded(arrays, dim, mode, dtype)
        if type(result) is not int:
            return result
        if out is not None:
            self._check_out(arrays, dim, mode, dtype, out)
            if result == OVERLAP or (result != MODE and self.may_overlap(arrays, [out])):
                arrays, dim, mode = [self.join(arrays, dim, mode, out.dtype, None)], 0, CAT
        try:
            return self.join_itself(arrays, dim, mode, dtype, out)
        except (ValueError, RuntimeError, IndexError, TypeError):
            try:
                joined_shape(self.shapes(arrays), dim, stack=bool(mode & STACK))
            except (ValueError, TypeError) as cause:
                raise cause from None
            raise

    def _check_out(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> None:
        if dtype is not None:
            raise TypeError("give dtype or out, not both: out has a dtype of its own")
        needed = joined_shape(self.shapes(arrays), dim, stack=bool(mode & STACK))
        (shape,) = self.shapes([out], "out")
        if shape != needed and not self.is_resized(out):
            raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
        for i, array in enumerate(arrays):
            if hasattr(array, "dtype") and not self.can_cast(array.dtype, out.dtype):
                raise CastError(
                    f"input {i} has dtype {array.dtype}, which cannot be cast to out's {out.dtype}"
                )

    def cut_on_kernels(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        """New pieces, or a verdict."""
        pieces = self.run("blanks", whole, axis, mode, extents)
        if type(pieces) is int:
            return pieces
        result = self.run("copy", pieces, axis, mode | CUT | FRESH, None, whole)
        return result if type(result) is int else pieces

    def cut(self, whole: Any, axis: int, mode: int, extents: Shape, out: Arrays | None) -> tuple[Any, ...]:
        """Cut ``whole`` into pieces of checked ``extents``; with STACK in ``mode``, without the axis."""
        if out is not None:
            return self._cut_into(whole, axis, mode, extents, tuple(out))
        result = MODE if self.is_traced() else self.cut_on_kernels(whole, axis, mode, extents)
        if type(result) is int and result == GRADIENT:
            result = self.cut_recorded(whole, axis, mode, extents)
        return self.cut_itself(whole, axis, mode, extents) if type(result) is int else result

    def _cut_into(self, whole: Any, axis: int, mode: int, extents: Shape, out: tuple[Any, ...]) -> Any:
        if len(out) != len(extents):
            raise ShapeError(f"out holds {len(out)} arrays, but there are {len(extents)} pieces")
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
        if not fits or self.is_traced() or type(self.run("copy", out, axis, mode | CUT, None, whole)) is int:
            self.assign(out, self.cut(whole, axis, mode, extents, None))
        return out
