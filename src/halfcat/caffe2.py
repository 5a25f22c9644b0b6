"""Caffe2's Concat, Split and SplitByLengths, with their shape inference and costs.

Each operator and its inference share one ``_plan_*`` function, so they raise the same errors.
"""

from collections.abc import Sequence
from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from halfcat.backends import backend_of, backend_of_dtype, inputs_of
from halfcat.core.modes import ALIKE, CAT, STACK
from halfcat.core.shapes import Shape, checked_axis, checked_sizes, joined_shape, piece_shape
from halfcat.dispatch import attempt, call
from halfcat.errors import CastError, ShapeError
from halfcat.ops.copy import CUTS, JOINS, Join

__all__ = [
    "Cost",
    "TensorSpec",
    "concat",
    "concat_cost",
    "infer_concat",
    "infer_split",
    "infer_split_by_lengths",
    "split",
    "split_by_lengths",
    "split_cost",
]

_CHANNEL_AXIS = {"NCHW": 1, "NHWC": 3}
_INFO_BYTES, _MAX_INFO = 4, 2**31 - 1
_PICKLE_VERSION = 1


class TensorSpec(NamedTuple):
    """A tensor without its data. The dtype is NumPy's, in any spelling, or torch's."""

    shape: tuple[int, ...]
    dtype: Any

    def __getstate__(self) -> dict[str, int]:
        return {"version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, int]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(f"this TensorSpec was pickled by a newer halfcat, in format {state['version']}")


class Cost(NamedTuple):
    flops: int
    bytes_read: int
    bytes_written: int
    params_bytes: int


class _Cut(NamedTuple):
    axis: int
    sizes: Shape
    drop: bool = False


def _shape(tensor: Any, label: str = "the input") -> Shape:
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
        raise TypeError(f"{label} is a {type(tensor).__name__}, but an array, tensor or TensorSpec is needed")
    if not isinstance(tensor, TensorSpec):
        return tuple(tensor.shape)
    shape = tuple(map(index, tensor.shape))
    if min(shape, default=0) < 0:
        raise ShapeError(f"{label} has shape {shape}, but sizes cannot be negative")
    return shape


def _dtype(tensor: Any) -> Any:
    return np.dtype(tensor.dtype) if backend_of_dtype(tensor.dtype).name == "numpy" else tensor.dtype


def _nbytes(tensor: Any) -> int:
    return prod(_shape(tensor)) * _dtype(tensor).itemsize


def _dim(axis: int | None, order: str | None, add_axis: bool = False) -> int:
    if axis is not None and order is not None:
        raise ValueError(f"give axis or order, not both: axis is {axis} and order is {order!r}")
    if add_axis and axis is None:
        raise ValueError("add_axis needs axis: an order names no place for a new one")
    if order is not None and order not in _CHANNEL_AXIS:
        raise ValueError(f"order must be 'NCHW' or 'NHWC', not {order!r}")
    return _CHANNEL_AXIS[order or "NCHW"] if axis is None else index(axis)


def _integers(values: Any, name: str) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    try:
        return list(map(index, listed))
    except TypeError:
        raise TypeError(f"{name} must be a list or a 1-d array of integers, with their values") from None


def _count(num_outputs: int) -> int:
    if index(num_outputs) < 1:
        raise ShapeError(f"num_outputs is {num_outputs}, but it must be positive")
    return index(num_outputs)


def _plan_concat(inputs: Sequence[Any], dim: int, add_axis: bool) -> tuple[Shape, list[int]]:
    """The output's shape and each input's extent."""
    shapes = [_shape(tensor, f"input {i}") for i, tensor in enumerate(inputs)]
    shape = joined_shape(shapes, dim, stack=add_axis, skip=False)
    for i, tensor in enumerate(inputs):
        if tensor.dtype is not inputs[0].dtype and _dtype(tensor) != _dtype(inputs[0]):
            raise CastError(f"input {i} has dtype {tensor.dtype}, but input 0's {inputs[0].dtype} is needed")
    extents = [1 if add_axis else each[dim] for each in shapes]
    if max(extents) > _MAX_INFO:
        i = extents.index(max(extents))
        raise ShapeError(
            f"input {i} has size {extents[i]} in dim {dim}, which an int32 split_info cannot hold"
        )
    return shape, extents


def _extents(inputs: Sequence[Any], dim: int) -> list[int]:
    """Or [0], if an input has no such dim."""
    try:
        return [tensor.shape[dim] for tensor in inputs]
    except (AttributeError, IndexError):
        return [0]


def _plan_split(x: Any, num_outputs: int | None, split: Any, dim: int, add_axis: bool) -> _Cut:
    shape = _shape(x)
    axis = checked_axis(dim, len(shape), "the input")
    extent = shape[axis]
    if split is not None:
        sizes = checked_sizes(_integers(split, "split"), extent)
        if num_outputs is not None and len(sizes) != num_outputs:
            raise ShapeError(f"split has {len(sizes)} sizes, but num_outputs is {num_outputs}")
    elif num_outputs is None and not add_axis:
        raise ValueError("give num_outputs or split")
    else:
        count = _count(extent if num_outputs is None else num_outputs)
        if extent % count:
            raise ShapeError(
                f"the input has size {extent} in dim {axis}, which {count} outputs do not divide"
            )
        sizes = (extent // count,) * count
    if add_axis and sizes != (1,) * extent:
        raise ShapeError(
            f"add_axis needs {extent} outputs of size 1, but there are {len(sizes)} of up to {max(sizes)}"
        )
    return _Cut(axis, sizes, add_axis)


def _plan_by_lengths(x: Any, lengths: Any, num_outputs: int, dim: int, scaling: bool) -> _Cut:
    shape = _shape(x)
    axis = checked_axis(dim, len(shape), "the input")
    listed, count = _integers(lengths, "lengths"), _count(num_outputs)
    group, rest = divmod(len(listed), count)
    if rest:
        raise ShapeError(
            f"there are {len(listed)} lengths, but a multiple of num_outputs, {count}, is needed"
        )
    total, scale = sum(listed), 1
    if scaling and total > 0 and min(listed) >= 0:
        scale, rest = divmod(shape[axis], total)
        if rest:
            raise ShapeError(
                f"the lengths add up to {total}, which does not divide the input's size {shape[axis]}"
            )
    scaled = checked_sizes(listed if scale == 1 else [length * scale for length in listed], shape[axis])
    return _Cut(
        axis,
        scaled if group == 1 else tuple([sum(scaled[i * group : (i + 1) * group]) for i in range(count)]),
    )


def _cut(x: Any, cut: _Cut) -> tuple[Any, ...]:
    return call(CUTS[STACK if cut.drop else CAT], backend_of(x), None, (x, cut.axis, cut.sizes))


def _specs(x: Any, cut: _Cut) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(piece_shape(_shape(x), cut.axis, size, drop=cut.drop), x.dtype) for size in cut.sizes
    )


def concat(
    inputs: Sequence[Any], *, axis: int | None = None, order: str | None = None, add_axis: bool = False
) -> tuple[Any, Any]:
    """Join inputs of one dtype. Returns the output and ``split_info``, each input's extent as int32.

    >>> hc.caffe2.concat([np.ones((1, 2), int), np.zeros((1, 1), int)])
    (array([[1, 1, 0]]), array([2, 1], dtype=int32))
    """
    dim = _dim(axis, order, add_axis)
    inputs, backend = inputs_of(inputs)
    mode, extents = (STACK, [1] * len(inputs)) if add_axis else (CAT, _extents(inputs, dim))
    # cat passes over an input of shape (0,), but Concat does not.
    is_like_cat = min(extents, default=0) > 0 and max(extents) <= _MAX_INFO
    output = attempt(Join(mode | ALIKE), backend, None, (inputs, dim, None)) if is_like_cat else None
    if output is None:
        _, extents = _plan_concat(inputs, dim, add_axis)
        output = call(JOINS[mode], backend, None, (inputs, dim, None))
    return output, backend.as_array(extents, backend.int32)


def split(
    x: Any,
    num_outputs: int | None = None,
    *,
    split: Any = None,
    axis: int | None = None,
    order: str | None = None,
    add_axis: bool = False,
) -> tuple[Any, ...]:
    """Cut ``x`` into copies of the sizes in ``split``, or into ``num_outputs`` equal ones.

    >>> hc.caffe2.split(np.array([[1, 1, 0]]), split=[2, 1])
    (array([[1, 1]]), array([[0]]))
    """
    return _cut(x, _plan_split(x, num_outputs, split, _dim(axis, order, add_axis), add_axis))


def split_by_lengths(
    x: Any,
    lengths: Any,
    num_outputs: int,
    *,
    axis: int | None = None,
    order: str | None = None,
    use_scaling_lengths: bool = False,
) -> tuple[Any, ...]:
    """Cut ``x`` into copies whose sizes are the sums of ``num_outputs`` equal groups of ``lengths``.

    >>> hc.caffe2.split_by_lengths(np.arange(6), [1, 1, 3, 1], 2, axis=0)
    (array([0, 1]), array([2, 3, 4, 5]))
    """
    return _cut(x, _plan_by_lengths(x, lengths, num_outputs, _dim(axis, order), use_scaling_lengths))


def infer_concat(
    inputs: Sequence[Any], *, axis: int | None = None, order: str | None = None, add_axis: bool = False
) -> tuple[TensorSpec, TensorSpec]:
    """The specs of what ``concat`` would return."""
    shape, extents = _plan_concat(inputs, _dim(axis, order, add_axis), add_axis)
    dtype = inputs[0].dtype
    native = dtype if getattr(_dtype(inputs[0]), "isnative", True) else _dtype(inputs[0]).newbyteorder()
    return TensorSpec(shape, native), TensorSpec((len(extents),), backend_of_dtype(dtype).int32)


def infer_split(
    x: Any,
    num_outputs: int | None = None,
    *,
    split: Any = None,
    axis: int | None = None,
    order: str | None = None,
    add_axis: bool = False,
) -> tuple[TensorSpec, ...]:
    """The specs of what ``split`` would return."""
    return _specs(x, _plan_split(x, num_outputs, split, _dim(axis, order, add_axis), add_axis))


def infer_split_by_lengths(
    x: Any,
    lengths: Any,
    num_outputs: int,
    *,
    axis: int | None = None,
    order: str | None = None,
    use_scaling_lengths: bool = False,
) -> tuple[TensorSpec, ...]:
    """The specs of what ``split_by_lengths`` would return."""
    return _specs(x, _plan_by_lengths(x, lengths, num_outputs, _dim(axis, order), use_scaling_lengths))


def concat_cost(
    inputs: Sequence[Any], *, axis: int | None = None, order: str | None = None, add_axis: bool = False
) -> Cost:
    """``concat`` reads its inputs, and writes the output and ``split_info``."""
    output, _ = infer_concat(inputs, axis=axis, order=order, add_axis=add_axis)
    return Cost(0, _nbytes(output), _nbytes(output) + _INFO_BYTES * len(inputs), 0)


def split_cost(
    x: Any,
    num_outputs: int | None = None,
    *,
    split: Any = None,
    axis: int | None = None,
    order: str | None = None,
    add_axis: bool = False,
) -> Cost:
    """``split`` reads the input, and the sizes if they are an array; it writes the input's bytes."""
    _plan_split(x, num_outputs, split, _dim(axis, order, add_axis), add_axis)
    return Cost(0, _nbytes(x) + (_nbytes(split) if hasattr(split, "dtype") else 0), _nbytes(x), 0)
