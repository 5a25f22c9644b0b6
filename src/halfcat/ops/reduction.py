"""Reductions, whose arguments are ``(input, dim, keepdim)``, or two vectors."""

from functools import reduce
from operator import add
from typing import Any

from halfcat.backends.base import Backend
from halfcat.core.modes import CAT
from halfcat.core.shapes import Shape, checked_axes
from halfcat.dispatch import Arguments
from halfcat.errors import AxisError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import AVERAGES
from halfcat.ops.math import MathBuiltin, MathOperation, slices_to_widen, unit


class Reduction(MathOperation):
    """``reducer`` is a key of ``kernels.math.reduce.REDUCERS``."""

    builtin = MathBuiltin(unit("reduction", "reduction"), (unit("reduction", "reduce_task"),))

    def __init__(
        self,
        name: str,
        reducer: str,
        parameters: tuple[str, ...] = ("input", "dim", "keepdim"),
        **record: Any,
    ) -> None:
        super().__init__(name, parameters, **record)
        self.reducer, self.of_two_vectors = reducer, "dim" not in parameters

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("reduce", "reduce", self.reducer, 2 if self.of_two_vectors else 1, kind)

    def waits(self, backend: Backend) -> bool:
        """The last place of a sum depends on the order of its additions, which is the kernels' own."""
        return self.rounds

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        x = backend.array(args[0], "input")
        if self.of_two_vectors:
            y = backend.array(args[1], "other")
            if x.ndim != 1 or x.shape != y.shape:
                shapes = f"{tuple(x.shape)} and {tuple(y.shape)}"
                raise ShapeError(f"{self.name} needs two vectors of one length, but the shapes are {shapes}")
            return x, y
        axes = None if args[1] is None else checked_axes(args[1], max(x.ndim, 1))
        if x.ndim == 0 or (axes == () and backend.name == "torch"):  # where no dims means all
            axes = None
        for axis in () if self.reducer not in ("min", "max") else axes_or_all(axes, x.shape):
            if x.shape[axis] == 0:
                raise AxisError(f"the input has size 0 in dim {axis}, so it has no {self.reducer}imum there")
        return x, axes, bool(args[2])

    def in_library(self, backend: Backend, args: Arguments) -> Any:
        if self.of_two_vectors:
            return super().in_library(backend, args)
        function, (x, axes, keepdim) = getattr(backend.library, self.name), args
        if backend.name == "numpy":
            return function(x, axis=axes, keepdims=keepdim)
        return function(x, axes_or_all(axes, x.shape), keepdim)

    def _wide(self, backend: Backend, args: Arguments) -> Any:
        """The result in float64, with no more than a slice of the input widened at a time."""
        x, count = args[0], 2 if self.of_two_vectors else 1
        axis, slices = slices_to_widen(backend, [*args[:count]])
        if not slices:
            return self.in_library(backend, tuple([backend.widen(value) for value in args]))
        axes = (0,) if self.of_two_vectors else axes_or_all(args[1], x.shape)
        parts = (
            self.in_library(backend, (*[backend.widen(each[at]) for each in args[:count]], *args[count:]))
            for at in slices
        )
        if axis not in axes:
            place = axis if args[2] else axis - sum(d < axis for d in axes)
            return backend.plain_joins[CAT]([*parts], place)
        if self.flags & AVERAGES:
            parts = (
                part * (x[at].shape[axis] / x.shape[axis]) for part, at in zip(parts, slices, strict=True)
            )
        return reduce(add, parts)

    def compute(self, backend: Backend, args: Arguments) -> Any:
        dtype = backend.half_result(args) if self.rounds else None
        if dtype is None:
            return self.in_library(backend, args)
        with backend.quietly():
            return backend.narrow(self._wide(backend, args), dtype)


def axes_or_all(axes: Shape | None, shape: Shape) -> Shape:
    return tuple(range(len(shape))) if axes is None else axes


def unreduced(grad: Any, shape: Shape, dim: Shape | None) -> Any:
    """A reduction's gradient with the reduced axes in their places, of size 1."""
    axes = axes_or_all(dim, shape)
    return grad.reshape([1 if d in axes else size for d, size in enumerate(shape)])


#: It is here, and not with its public function, because the gradient of a broadcast needs it.
SUM = Reduction(
    "sum",
    "sum",
    rounds=True,
    derivatives={"input": lambda grad, shape, dim: unreduced(grad, shape, dim).expand(shape)},
)
