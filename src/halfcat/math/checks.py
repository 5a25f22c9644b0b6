"""Puts the arguments of a call into their plainest form, or says what is wrong with them.

Compiled code only declines a call that it does not like. ``side`` is ``on_numpy`` or ``on_torch``.
"""

from collections.abc import Sequence
from operator import index as integer
from typing import Any

import numpy as np

from halfcat.core.shapes import Shape, checked_axis
from halfcat.errors import AxisError, CastError, ShapeError
from halfcat.math import operations as ops
from halfcat.math.operations import Arguments, Operation, is_number


def real(value: Any, name: str) -> Any:
    """A real number as Python's own."""
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a real number, not a {type(value).__name__}")
    return value


def axes_of(dim: Any, rank: int) -> Shape:
    """The distinct axes that an int or a sequence of them names, counted from the front."""
    named = dim if isinstance(dim, Sequence) else [dim]
    axes = tuple([checked_axis(one, rank, "the input") for one in named])
    if len(set(axes)) < len(axes):
        raise AxisError(f"dim {tuple(named)} names an axis twice")
    return axes


def _broadcast(arrays: list[tuple[str, Any]]) -> None:
    for i, (name, array) in enumerate(arrays):
        for before, other in arrays[:i]:
            for d in range(-1, -1 - min(array.ndim, other.ndim), -1):
                if array.shape[d] != other.shape[d] and array.shape[d] != 1 and other.shape[d] != 1:
                    shapes = f"its shape is {tuple(array.shape)} and that of {before} is {tuple(other.shape)}"
                    raise ShapeError(
                        f"{name} has size {array.shape[d]} in dim {d}, but size {other.shape[d]} or 1 is "
                        f"needed: {shapes}"
                    )


def _pointwise(side: Any, operation: Operation, args: Arguments) -> Arguments:
    names = ("input", "min", "max") if operation is ops.CLAMP else ("input", "other")
    operands = [
        value if is_number(value) or (value is None and name in ("min", "max")) else side.operand(value, name)
        for name, value in zip(names, args, strict=False)
    ]
    arrays = [
        pair for pair in zip(names, operands, strict=True) if pair[1] is not None and not is_number(pair[1])
    ]
    if not arrays:
        raise TypeError(f"{operation.name} needs an array or a tensor, but was given only numbers")
    _broadcast(arrays)
    return (*operands, real(args[2], "alpha")) if operation is ops.ADD_SCALED else tuple(operands)


def _reduction(side: Any, operation: Operation, args: Arguments) -> Arguments:
    x = side.array(args[0], "input")
    if operation is ops.DOT:
        y = side.array(args[1], "other")
        if x.ndim != 1 or x.shape != y.shape:
            shapes = f"{tuple(x.shape)} and {tuple(y.shape)}"
            raise ShapeError(f"dot needs two vectors of one length, but the shapes are {shapes}")
        return x, y
    axes = None if args[1] is None else axes_of(args[1], max(x.ndim, 1))
    if x.ndim == 0 or (axes == () and side.NO_DIMS_MEANS_ALL):
        axes = None
    if operation in (ops.AMIN, ops.AMAX):
        for axis in range(x.ndim) if axes is None else axes:
            if x.shape[axis] == 0:
                raise AxisError(
                    f"the input has size 0 in dim {axis}, so it has no {operation.name[1:]}imum there"
                )
    return x, axes, bool(args[2])


def _within(index: Any, array: Any, name: str, free_axis: int | None) -> None:
    shapes = f"its shape is {tuple(index.shape)} and that of {name} is {tuple(array.shape)}"
    if index.ndim != array.ndim:
        raise ShapeError(f"index has rank {index.ndim}, but rank {array.ndim} is needed: {shapes}")
    for d in range(index.ndim):
        if d != free_axis and index.shape[d] > array.shape[d]:
            raise ShapeError(
                f"index has size {index.shape[d]} in dim {d}, but at most {array.shape[d]} fits: {shapes}"
            )


def _source(side: Any, operation: Operation, x: Any, axis: int, index: Any, source: Any) -> Any:
    if operation in (ops.SCATTER, ops.INDEX_FILL):
        source = source.item() if isinstance(source, np.generic) else source
        if is_number(source):
            return source
    source = side.array(source, "the source")
    if operation is ops.INDEX_FILL:
        if source.ndim:
            raise ShapeError(f"value has shape {tuple(source.shape)}, but a number or rank 0 is needed")
        return source
    if not side.same_dtype(source, x):
        raise CastError(f"the source has dtype {source.dtype}, but the input's {x.dtype} is needed")
    if operation is ops.INDEX_ADD:
        needed = (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])
        if tuple(source.shape) != needed:
            raise ShapeError(f"source has shape {tuple(source.shape)}, but shape {needed} is needed")
    else:
        _within(index, source, "the source", None)
    return source


def vector_of(index: Any) -> Any:
    if index.ndim > 1:
        raise ShapeError(f"index has shape {tuple(index.shape)}, but a vector is needed")
    return index if index.ndim else index.reshape(1)


def _indexed(side: Any, operation: Operation, args: Arguments) -> Arguments:
    x = side.array(args[0], "input")
    index, axis = side.indices(args[2], x), checked_axis(integer(args[1]), x.ndim, "the input")
    if operation.on_slices:
        index = vector_of(index)
    else:
        _within(index, x, "the input", axis)
    sources = [_source(side, operation, x, axis, index, source) for source in args[3:4]]
    return (x, axis, index, *sources, *[real(alpha, "alpha") for alpha in args[4:]])


def checked(side: Any, operation: Operation, args: Arguments) -> Arguments:
    if operation is ops.NONZERO:
        return (side.row_major(side.array(args[0], "input")),)
    check = {"pointwise": _pointwise, "reduction": _reduction, "indexed": _indexed}[operation.builtin]
    return check(side, operation, args)


def check_range(index: Any, size: int, place: str, *, wraps: bool = False) -> None:
    """Raise an IndexError that names the first index outside ``size``, the size of ``place``."""
    low = -size if wraps else 0
    if 0 not in index.shape and not (low <= index.min() and index.max() < size):
        flat = index.reshape(-1)
        wrong = int(flat[(flat < low) | (flat >= size)][0])
        allowed = f"it must be from {low} to {size - 1}" if size else "there is no valid index"
        raise IndexError(f"index {wrong} is out of range for {place} of size {size}: {allowed}")
