"""Joins and cuts, and the allocation of a result from recycled memory."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import index
from typing import Any

from halfcat import settings
from halfcat.backends.base import Arrays, Backend
from halfcat.core.modes import CAT, DETACHED, EAGER, STACK
from halfcat.core.shapes import Shape, joined_shape, piece_shape
from halfcat.core.status import INPUT_BYTES, OVERLAP, TINY, TINY_BYTES
from halfcat.dispatch import Arguments, Builtin, Operation, attempt, call
from halfcat.errors import CastError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.runtime.state import POOLED_BYTES

#: A Python autograd function costs about what copying this many bytes saves, and this many more an input.
RECORDED_BYTES, RECORDED_INPUT_BYTES = 8 * 1024 * 1024, 64 * 1024
#: Larger arrays are the library's to refuse.
MAX_BYTES = 1 << 60


@dataclass(frozen=True, eq=False)
class CopyBuiltin(Builtin):
    """A builtin of ``backends.entries``, which is compiled for each backend."""

    name: str
    unit: str = "copy_unit"

    def units(self, backend: Backend) -> Iterable[Unit]:
        return [Unit("halfcat.backends.entries", self.unit, (backend.name, backend.probe()))]

    def link(self, backend: Backend) -> Callable[..., Any]:
        from halfcat.jit import loader

        functions = loader.link(*self.units(backend))
        for sibling in (_JOIN, _CUT, _ALLOCATE):  # which cost nothing more now, even to a tiny call
            if sibling.name in functions:
                backend.builtins[sibling] = loader.builtin(sibling.name, functions[sibling.name])
        return loader.builtin(self.name, functions[self.name])


_JOIN, _CUT, _ALLOCATE = CopyBuiltin("join"), CopyBuiltin("cut"), CopyBuiltin("empty")


class Copy(Operation):
    """An operation on the copy table. Its ``spec`` is its mode."""

    builtin: CopyBuiltin

    def __init__(self, mode: int) -> None:
        self.spec = mode

    def run_on_device(self, backend: Backend, out: Any, args: Arguments, wait: bool) -> Any:
        return backend.run_on_device(self.builtin.name, self.spec, out, args, wait)

    def detached(self, backend: Backend, args: Arguments) -> Any:
        """The kernels' result for inputs that require gradients, with none recorded; or None."""
        return attempt(type(self)(self.spec | DETACHED), backend, None, args)


def is_worth_recording(tensors: Arrays, pieces: int) -> bool:
    """Whether the kernels save more on these tensors than recording gradients from Python costs."""
    try:
        nbytes = sum([tensor.nbytes for tensor in tensors])
    except (AttributeError, RuntimeError):  # not a tensor, or one without a size in bytes
        return False
    return not settings.current.delegate or nbytes >= RECORDED_BYTES + pieces * RECORDED_INPUT_BYTES


def check_one_target(dtype: Any, out: Any) -> None:
    if dtype is not None and out is not None:
        raise TypeError("give dtype or out, not both: out has a dtype of its own")


class Join(Copy):
    """The arguments are ``(arrays, dim, dtype)``."""

    builtin = _JOIN

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return backend.precheck(args[0], TINY_BYTES if self.spec & EAGER else 0)

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        return args if type(args[1]) is int else (args[0], index(args[1]), args[2])

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        from halfcat.backends.torch import autograd

        inputs, dim, dtype = tuple(args[0]), args[1], args[2]
        if out is not None or not is_worth_recording(inputs, len(inputs)):
            return None
        result = self.detached(backend, (inputs, dim, dtype))
        return None if result is None else autograd.joined(result, inputs, dim, stacked=self.spec == STACK)

    def check_out(self, backend: Backend, out: Any, args: Arguments) -> None:
        arrays, dim, dtype = args
        check_one_target(dtype, out)
        needed = joined_shape(backend.shapes(arrays), dim, stack=bool(self.spec & STACK))
        (shape,) = backend.shapes([out], "out")
        if shape != needed and not backend.resizes_out:
            raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
        backend.check_casts(arrays, out.dtype)

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        (arrays, dim, dtype), mode = args, self.spec
        if status == TINY and dtype is None and out is None:  # each Python call here would cost a tenth more
            try:
                result = backend.plain_joins[mode](arrays, dim)
                if result.nbytes >= TINY_BYTES:  # the first input misled the estimate
                    backend.tiny_bytes = 0
                return result
            except Exception:  # the code below finds the cause, or skips inputs of shape (0,)
                pass
        if out is not None:
            self.check_out(backend, out, args)
            if status == OVERLAP or backend.may_overlap(arrays, [out]):
                arrays, dim, mode = [call(self, backend, None, (arrays, dim, out.dtype))], 0, CAT
        try:
            return backend.join(arrays, dim, mode, dtype, out)
        except (ValueError, RuntimeError, IndexError, TypeError, OverflowError):
            try:
                joined_shape(backend.shapes(arrays), dim, stack=mode == STACK)
                if dtype is not None and backend.name == "numpy":
                    backend.check_casts(arrays, dtype)
            except (ValueError, TypeError) as cause:
                raise cause from None
            raise


class Cut(Copy):
    """The arguments are ``(whole, axis, extents)``, all checked. ``out`` is None or a tuple."""

    builtin = _CUT

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return backend.precheck(args[:1], len(args[2]) * INPUT_BYTES)

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        from halfcat.backends.torch import autograd

        (whole, axis, _), join = args, JOINS[self.spec]
        pieces = self.detached(backend, args) if out is None and is_worth_recording([whole], 0) else None
        return pieces and autograd.cut(
            pieces, whole, lambda grads: call(join, backend, None, (grads, axis, None))
        )

    def _check_out(self, backend: Backend, out: Arrays, whole: Any, axis: int, extents: Shape) -> None:
        if len(out) != len(extents):
            raise ShapeError(f"out holds {len(out)} arrays, but there are {len(extents)} pieces")
        outline, drop = tuple(whole.shape), self.spec == STACK
        needed = {size: piece_shape(outline, axis, size, drop=drop) for size in set(extents)}
        for i, (target, shape, size) in enumerate(zip(out, backend.shapes(out, "out"), extents, strict=True)):
            if shape != needed[size] and not (0 in shape and backend.resizes_out):
                raise ShapeError(f"out {i} has shape {shape}, but shape {needed[size]} is needed")
            if target.dtype != whole.dtype:
                raise CastError(f"out {i} has dtype {target.dtype}, but the input's {whole.dtype} is needed")

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        whole, axis, extents = args
        if out is None:
            return backend.cut(whole, axis, self.spec, extents)
        self._check_out(backend, out, whole, axis, extents)
        if backend.may_overlap([whole], out):
            backend.assign(out, call(self, backend, None, args))
        else:
            backend.cut_into(out, whole, axis, self.spec, extents)
        return out


#: Indexed by CAT and STACK.
JOINS, CUTS = (Join(CAT), Join(STACK)), (Cut(CAT), Cut(STACK))


class _Empty(Operation):
    """The arguments are ``(shape, dtype)``."""

    builtin, spec = _ALLOCATE, CAT

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return backend.precheck([backend.library.empty(0, device="cpu")], POOLED_BYTES)

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        return backend.library.empty(args[0], dtype=args[1], device="cpu")


_EMPTY = _Empty()


def empty(backend: Backend, shape: Shape, dtype: Any) -> Any:
    """An uninitialised row-major array on the CPU, in recycled memory if it is large."""
    if POOLED_BYTES <= math.prod(shape) * dtype.itemsize < MAX_BYTES and not getattr(dtype, "metadata", None):
        return call(_EMPTY, backend, None, (tuple(shape), dtype))
    return _EMPTY.fallback(backend, None, (shape, dtype), TINY)
