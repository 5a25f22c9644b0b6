"""Indexing, whose arguments are ``(input, dim, index[, source[, alpha]])``, and ``nonzero``."""

import math
from operator import index as integer
from typing import Any

import numpy as np

from halfcat.backends.base import Backend
from halfcat.core.shapes import NO_AXIS, checked_axis, first_excess
from halfcat.core.status import OVERLAP
from halfcat.core.table import FLOAT16
from halfcat.dispatch import Arguments, call
from halfcat.errors import CastError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math import state
from halfcat.kernels.math.state import ACCUMULATES, GATHERS, ON_SLICES, TAKES_NUMBER, WRAPS
from halfcat.ops.math import (
    SEGMENTS,
    SORT,
    WALK,
    MathBuiltin,
    MathOperation,
    is_number,
    real,
    row_major,
    slices_to_widen,
    unit,
)


def check_range(index: Any, size: int, place: str, *, wraps: bool = False) -> None:
    """Raise an IndexError that names the first index outside ``size``, the size of ``place``."""
    low = -size if wraps else 0
    if 0 not in index.shape and not (low <= index.min() and index.max() < size):
        flat = index.reshape(-1)
        wrong = int(flat[(flat < low) | (flat >= size)][0])
        allowed = f"it must be from {low} to {size - 1}" if size else "there is no valid index"
        raise IndexError(f"index {wrong} is out of range for {place} of size {size}: {allowed}")


def vector_of(index: Any) -> Any:
    if index.ndim > 1:
        raise ShapeError(f"index has shape {tuple(index.shape)}, but a vector is needed")
    return _lifted(index)


def _lifted(x: Any) -> Any:
    """As in torch, an array of rank 0 counts as one of shape (1,)."""
    return x.reshape(1) if getattr(x, "ndim", 1) == 0 else x


def _check_within(index: Any, array: Any, name: str, free_axis: int) -> None:
    shapes = f"its shape is {tuple(index.shape)} and that of {name} is {tuple(array.shape)}"
    index, array = _lifted(index), _lifted(array)
    if index.ndim != array.ndim:
        raise ShapeError(f"index has rank {index.ndim}, but rank {array.ndim} is needed: {shapes}")
    if (d := first_excess(index.shape, array.shape, index.ndim, free_axis)) != NO_AXIS:
        raise ShapeError(
            f"index has size {index.shape[d]} in dim {d}, but at most {array.shape[d]} fits: {shapes}"
        )


def _add_to_few_places(backend: Backend, x: Any, axis: int, index: Any, terms: Any) -> tuple[Any, Any]:
    """The index and values that a torch ``scatter`` needs to add wide terms, with only their places widened.

    ``index`` has the rank of ``terms``, and may be broadcast. The terms of equal indices are added up at the
    position that the last of them has in sorted order.
    """
    torch, rows = backend.library, index.transpose(axis, -1).contiguous()
    keys, order = rows.sort(stable=True)
    meeting = torch.searchsorted(keys, rows, right=True) - 1
    is_last = order.gather(-1, meeting) == torch.arange(rows.shape[-1], device=rows.device)
    index, meeting = index.expand(terms.shape), meeting.transpose(axis, -1).expand(terms.shape)
    totals = torch.full_like(terms, -0.0).scatter_add(axis, meeting, terms).gather(axis, meeting)
    values = backend.narrow(backend.widen(x.gather(axis, index)) + totals, x.dtype)
    if values.requires_grad or backend.in_mode():  # of the writes to a place, only the last has a gradient
        values = values.where(is_last.transpose(axis, -1), values.detach())
    return index, values


class Indexing(MathOperation):
    builtin = MathBuiltin(unit("indexed", "indexed"), (WALK, SORT, SEGMENTS))

    def __init__(self, name: str, *source: str, **record: Any) -> None:
        super().__init__(name, ("input", "dim", "index", *source), **record)
        self.on_slices, self.gathers = bool(self.flags & ON_SLICES), bool(self.flags & GATHERS)
        self.fills_slices = self.on_slices and bool(self.flags & TAKES_NUMBER)

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return {
            state.COPY_INPUT: unit("formulas", "formula", "copy", 1, False, 0, FLOAT16),
            state.MOVE: unit("gather_scatter", "move"),
            state.SORTED_ROWS: unit("segments", "segment", "accumulate", False, kind),
            state.DENSE_TOTALS: unit("scatter_add", "scatter_add", kind),
        }[variant]

    def waits(self, backend: Backend) -> bool:
        """The fallbacks add to a place in another order, and torch's ``put`` may let any duplicate win."""
        return bool(self.flags & ACCUMULATES) or (self.name == "put" and backend.name == "torch")

    def _source(self, backend: Backend, x: Any, axis: int, index: Any, source: Any) -> Any:
        if self.flags & TAKES_NUMBER:
            source = source.item() if isinstance(source, np.generic) else source
            if is_number(source):
                return source
        source = backend.array(source, "the source")
        if self.fills_slices:
            if source.ndim:
                raise ShapeError(f"value has shape {tuple(source.shape)}, but a number or rank 0 is needed")
        elif not backend.same_dtype(source, x):
            raise CastError(f"the source has dtype {source.dtype}, but the input's {x.dtype} is needed")
        elif self.on_slices:
            needed = (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])
            if tuple((source if x.ndim else _lifted(source)).shape) != needed:
                raise ShapeError(f"source has shape {tuple(source.shape)}, but shape {needed} is needed")
        elif 0 not in index.shape:
            _check_within(index, source, "the source", NO_AXIS)
        return source

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        x = backend.array(args[0], "input")
        index, axis = backend.indices(args[2], x), checked_axis(integer(args[1]), x.ndim or 1, "the input")
        if self.on_slices:
            index = vector_of(index)
            if self.gathers and not x.ndim and index.shape[0] != 1:
                raise ShapeError(f"index has {index.shape[0]} elements, but an input of rank 0 needs one")
        elif 0 not in index.shape:  # as in torch, an empty index may have any shape
            _check_within(index, x, "the input", axis)
        sources = [self._source(backend, x, axis, index, source) for source in args[3:4]]
        return (x, axis, index, *sources, *[real(alpha, "alpha") for alpha in args[4:]])

    def _has_scalars(self, args: Arguments) -> bool:
        """Whether an argument of rank 0 stands for a vector."""
        return any(getattr(x, "ndim", 1) == 0 for x in (args[:3] if self.fills_slices else args))

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        return None if self._has_scalars(args) or 0 in args[2].shape else super().record(backend, out, args)

    def _in_numpy(self, target: Any, axis: int, index: Any, source: Any = None, alpha: Any = 1) -> Any:
        """A gather from ``target``, or an update of it in place."""
        if self.on_slices:
            if self.gathers:
                return np.take(target, index, axis)
            places: Any = (*[slice(None)] * axis, index)
        elif 0 in index.shape:
            return np.empty(index.shape, target.dtype) if self.gathers else target
        else:
            grids = enumerate(np.indices(index.shape, sparse=True))
            places = tuple(index if d == axis else grid for d, grid in grids)
            if self.gathers:
                return target[places]
            source = source if is_number(source) else source[tuple(map(slice, index.shape))]
        if self.flags & ACCUMULATES:
            np.add.at(target, places, source if alpha == 1 else source * alpha)
        else:
            target[places] = source
        return target

    def in_library(self, backend: Backend, args: Arguments, *, in_place: bool = False) -> Any:
        if backend.name == "numpy":
            return self._in_numpy(args[0] if in_place or self.gathers else args[0].copy(), *args[1:])
        method = getattr(args[0], self.name + "_" * in_place)
        if self.name == "put":  # whose input is a vector here
            return method(args[2], args[3], bool(self.flags & ACCUMULATES))
        return method(*args[1:4], alpha=args[4]) if args[4:] else method(*args[1:])

    def _accumulate(self, backend: Backend, args: Arguments, in_place: bool) -> Any:
        x, axis, index, source = args[:4]
        if backend.name == "numpy" or math.prod(x.shape) <= 2 * math.prod(source.shape):
            result = backend.narrow(
                self.in_library(backend, tuple([backend.widen(each) for each in args])), x.dtype
            )
            if in_place:
                backend.update(x, result)
            return x if in_place else result
        if self.on_slices:
            index = index.reshape([-1 if d == axis else 1 for d in range(x.ndim)])
        else:
            for d, size in enumerate(index.shape):
                source = source.narrow(d, 0, size)
        terms = backend.widen(source) * args[4] if args[4:] and args[4] != 1 else backend.widen(source)
        index = index.remainder(x.shape[axis]) if self.flags & WRAPS else index
        index, values = _add_to_few_places(backend, x, axis, index, terms)
        if not in_place:
            return x.scatter(axis, index, values)
        if not backend.needs_gradient([x, values]) and backend.is_eager(values):
            # On the CPU, torch's scatter of halves widens all of the target.
            x, values = x.view(backend.library.int16), values.view(backend.library.int16)
        x.scatter_(axis, index, values)
        return args[0]

    def _accumulate_in_slices(self, backend: Backend, args: Arguments, in_place: bool) -> Any:
        """Cut on the longest axis that is not indexed, so that only a slice is widened at a time."""
        x, axis, index, source = args[:4]
        moved = source if self.on_slices else index
        free = max([d for d in range(x.ndim) if d != axis], key=lambda d: moved.shape[d], default=axis)
        slices = slices_to_widen(backend, [moved, x, source, index])[1]
        if free == axis or not slices or backend.in_mode():
            return self._accumulate(backend, args, in_place)
        result = x if in_place else backend.row_major(backend.astype(x, x.dtype))
        step = max(moved.shape[free] // len(slices), 1)
        for start in range(0, moved.shape[free], step):
            at = (*[slice(None)] * free, slice(start, min(start + step, moved.shape[free])))
            part = result[at], axis, index if self.on_slices else index[at], source[at]
            self._accumulate(backend, (*part, *args[4:]), True)
        return result

    def _rounded(self, backend: Backend, number: Any, x: Any, index: Any) -> Any:
        """A number for a half array. The libraries would round it twice, or refuse one that overflows."""
        value = backend.narrow(backend.as_array(number, backend.library.float64), x.dtype)
        if backend.name == "numpy":
            return float(value)
        return value.to(x.device) if self.on_slices else value.to(x.device).expand(index.shape)

    def compute(self, backend: Backend, args: Arguments, *, in_place: bool = False) -> Any:
        x, axis, index = args[:3]
        if self._has_scalars(args):
            count = 3 if self.fills_slices else len(args)
            result = call(self, backend, None, (*[_lifted(each) for each in args[:count]], *args[count:]))
            result = result.reshape(index.shape if self.gathers and not self.on_slices else x.shape)
            return result[()] if backend.name == "numpy" else result
        if self.gathers or not backend.is_half(x.dtype):
            return self.in_library(backend, args, in_place=in_place)
        with backend.quietly():
            if self.flags & ACCUMULATES and 0 not in index.shape:
                return self._accumulate_in_slices(backend, args, in_place)
            if type(args[3]) in (int, float):
                args = (x, axis, index, self._rounded(backend, args[3], x, index))
            return self.in_library(backend, args, in_place=in_place)

    def compute_into(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        x, axis, index = args[:3]
        if backend.has_values(index):
            place = "an input" if self.name == "put" else f"dim {axis}"
            check_range(index, x.shape[axis] if x.ndim else 1, place, wraps=bool(self.flags & WRAPS))
        updates = out is x and not self.gathers and status != OVERLAP and not self._has_scalars(args)
        if not (updates and backend.has_values(x)):
            return super().compute_into(backend, out, args, status)
        # Only the indexed places are touched, as by the libraries' own updates in place.
        inputs = [each for each in args[2:4] if hasattr(each, "ndim")]
        copies = [
            backend.astype(each, each.dtype) if backend.may_overlap([each], [x]) else each for each in inputs
        ]
        self.compute(backend, (x, axis, *copies, *args[2 + len(copies) :]), in_place=True)
        return out


class Nonzero(MathOperation):
    builtin = MathBuiltin(unit("nonzero", "nonzero"))

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("nonzero", "search")

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        return (row_major(backend, backend.array(args[0], "input")),)

    def compute(self, backend: Backend, args: Arguments) -> Any:
        return self.in_library(backend, args)
