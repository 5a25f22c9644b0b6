"""Reductions, whose arguments are ``(input, dim, keepdim, dtype[, correction])``, and ``dot``."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from halfcat.backends import backend_of
from halfcat.backends.base import Backend
from halfcat.core.modes import CAT
from halfcat.core.shapes import Shape, checked_axes
from halfcat.dispatch import Arguments, call
from halfcat.errors import AxisError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import MOMENTS, TWO_VECTORS
from halfcat.ops.math import MathBuiltin, MathOperation, checked_dtype, real, slices_to_widen, unit

REDUCTION = MathBuiltin(unit("reduction", "reduction"), (unit("reduction", "reduce_task"),))


def axes_or_all(axes: Shape | None, shape: Shape) -> Shape:
    return tuple(range(len(shape))) if axes is None else axes


def count_terms(axes: Shape | None, shape: Shape) -> int:
    return math.prod([shape[d] for d in axes_or_all(axes, shape)])


def unreduced(grad: Any, shape: Shape, dim: Shape | None) -> Any:
    """A reduction's gradient with the reduced axes in their places, of size 1."""
    axes = axes_or_all(dim, shape)
    return grad.reshape([1 if d in axes else size for d, size in enumerate(shape)])


def reduced_axes(backend: Backend, dim: Any, rank: int) -> Shape | None:
    """The axes that a caller's ``dim`` names, or None for all. In torch, naming none means all."""
    if isinstance(dim, bool):  # in torch, `var(x, False)` gives `unbiased`
        raise TypeError(f"dim must be an axis, several or None, not {dim}")
    axes = None if dim is None else checked_axes(dim, max(rank, 1))
    return None if rank == 0 or (axes == () and backend.name == "torch") else axes


@dataclass
class Pieces:
    """An input of halves that is cut on one of its reduced axes, and the other arguments."""

    backend: Backend
    arrays: Sequence[Any]
    args: Arguments

    def each(self, operation: "Reduction") -> Iterator[Any]:
        """Its result for each piece, in float64 and with no ``correction``."""
        rest = (*self.args[:2], self.backend.wide_dtype(self.arrays[0]), *[0] * len(operation.parameters[4:]))
        return (call(operation, self.backend, None, (x, *rest)) for x in self.arrays)

    @property
    def terms(self) -> list[int]:
        """How many each piece has for one result."""
        return [count_terms(self.args[0], x.shape) for x in self.arrays]

    @property
    def count(self) -> int:
        return sum(self.terms)


class Reduction(MathOperation):
    """``name`` is a key of ``kernels.math.reduce.REDUCERS``. ``merge`` gives the wide result of ``Pieces``.

    With ``sums_in_groups``, the last place of a result depends on the kernels' order of additions.
    """

    builtin = REDUCTION

    def __init__(
        self, name: str, merge: Callable[[Pieces], Any], *, sums_in_groups: bool = False, **record: Any
    ) -> None:
        more = ("correction",) if record.get("flags", 0) & MOMENTS else ()
        super().__init__(name, ("input", "dim", "keepdim", "dtype", *more), **record)
        self.merge, self.sums_in_groups = merge, sums_in_groups

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("reduce", "reduce", self.name, 1, kind)

    def waits(self, backend: Backend) -> bool:
        return self.sums_in_groups

    def checked(self, backend: Backend, shape: Shape, args: Arguments) -> Arguments:
        """The arguments after the input, which has this shape."""
        axes = reduced_axes(backend, args[0], len(shape))
        for axis in () if self.rounds else axes_or_all(axes, shape):
            if shape[axis] == 0:
                raise AxisError(f"the input has size 0 in dim {axis}, so it has no {self.name[1:]}imum there")
        dtype = None if args[2] is None else checked_dtype(backend, args[2])
        return axes, bool(args[1]), dtype, *[real(value, "correction") for value in args[3:]]

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        x = backend.array(args[0], "input")
        rest = self.checked(backend, x.shape, args[1:])
        return _cast_unless_half(backend, x, rest[2]), *rest

    def in_library(self, backend: Backend, args: Arguments) -> Any:
        x, axes, keepdim, _, *correction = args
        function, options = self.function(backend), dict(zip(["correction"], correction, strict=False))
        if backend.name == "numpy":
            return function(x, axis=axes, keepdims=keepdim, **options)
        return function(x, dim=axes_or_all(axes, x.shape), keepdim=keepdim, **options)

    def over_batch(self, args: list[Any], batched: list[bool]) -> Arguments | None:
        axes = tuple(d + 1 for d in axes_or_all(args[1], args[0].shape[1:]))
        return (args[0], axes, *args[2:]) if axes else None

    def merged(self, backend: Backend, arrays: Sequence[Any], args: Arguments) -> Any:
        """The result for the pieces of an input that is cut on a reduced axis. ``args`` follow the input."""
        with backend.quietly():
            wide = self.merge(Pieces(backend, arrays, args))
            return backend.narrow(wide, arrays[0].dtype if args[2] is None else args[2])

    def compute(self, backend: Backend, args: Arguments) -> Any:
        """No more than a slice of the input is widened at a time."""
        x, axes, keepdim, dtype = args[0], axes_or_all(args[1], args[0].shape), *args[2:4]
        if not (self.rounds and backend.is_half(x.dtype)):
            result = self.in_library(backend, args)
            return result if dtype is None else backend.astype(result, dtype)
        axis, slices = slices_to_widen(backend, [x])
        if slices and axis in axes:
            return self.merged(backend, [x[at] for at in slices], args[1:])
        if slices:
            parts = [self.compute(backend, (x[at], *args[1:])) for at in slices]
            return backend.plain_joins[CAT](parts, axis if keepdim else axis - sum(d < axis for d in axes))
        with backend.quietly():
            wide = self.in_library(backend, (backend.widen(x), *args[1:]))
            return backend.narrow(wide, x.dtype if dtype is None else dtype)


def _cast_unless_half(backend: Backend, x: Any, dtype: Any) -> Any:
    """As in torch, ``dtype`` applies to the input. A half input is widened as it is read."""
    return x if dtype is None or x.dtype == dtype or backend.is_half(x.dtype) else backend.astype(x, dtype)


class Dot(MathOperation):
    builtin = REDUCTION

    def __init__(self, **record: Any) -> None:
        super().__init__("dot", ("input", "other", "dtype"), flags=TWO_VECTORS, **record)

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("reduce", "reduce", self.name, 2, kind)

    def waits(self, backend: Backend) -> bool:
        return True

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        x, y = backend.array(args[0], "input"), backend.array(args[1], "other")
        if x.ndim != 1 or x.shape != y.shape:
            shapes = f"{tuple(x.shape)} and {tuple(y.shape)}"
            raise ShapeError(f"dot needs two vectors of one length, but the shapes are {shapes}")
        dtype = None if args[2] is None else checked_dtype(backend, args[2])
        return _cast_unless_half(backend, x, dtype), _cast_unless_half(backend, y, dtype), dtype

    def compute(self, backend: Backend, args: Arguments) -> Any:
        x, y, dtype = args
        if not (backend.is_half(x.dtype) or backend.is_half(y.dtype)):
            return self.in_library(backend, (x, y))
        slices = slices_to_widen(backend, [x, y])[1]
        pairs = [(x[at], y[at]) for at in slices] or [(x, y)]
        with backend.quietly():
            parts = [self.in_library(backend, (backend.widen(a), backend.widen(b))) for a, b in pairs]
            dtype = product_dtype(backend, x, y) if dtype is None else dtype
            return backend.narrow(sum(parts[1:], parts[0]), dtype)


def product_dtype(backend: Backend, a: Any, b: Any) -> Any:
    """The promoted dtype. NumPy has none for float16 with bfloat16, which in torch give float32."""
    dtype = a.dtype if a.dtype == b.dtype else backend.promote(a.dtype, b.dtype)
    return backend.checked_dtype(backend.library.float32) if dtype is None else dtype


#: It is here, and not with its public function, because the gradient of a broadcast needs it.
SUM: Reduction = Reduction(
    "sum",
    lambda pieces: sum(pieces.each(SUM)),
    rounds=True,
    sums_in_groups=True,
    derivatives={"input": lambda grad, shape, dim: unreduced(grad, shape, dim).expand(shape)},
)


def summed_to(full: Any, shape: Shape) -> Any:
    """A gradient summed over the axes on which an operand of ``shape`` was broadcast."""
    if full.shape == shape:
        return full
    added = full.ndim - len(shape)
    axes = tuple(d for d in range(full.ndim) if d < added or shape[d - added] == 1)
    return call(SUM, backend_of(full), None, (full, axes, True, None)).reshape(shape)
