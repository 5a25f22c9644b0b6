"""``pad_stack``."""

from collections.abc import Iterable
from functools import reduce
from operator import index
from typing import Any, Literal

import numpy as np

from halfcat.backends import inputs_of, is_tensor
from halfcat.backends.base import Backend, check_one_target, is_traced
from halfcat.backends.binding import Arrays
from halfcat.core.shapes import Shape, padded_shape
from halfcat.core.status import (
    ALIKE,
    DETACHED,
    LEFT,
    MODE_ACTIVE,
    PAD,
    REQUIRES_GRAD,
    STACK,
    UNSUPPORTED_CAST,
)

MAX_MULTIPLE = 2**40
MOST_SCALARS = 64

_scalars: dict[tuple[Any, type, str], Any] = {}


def _held(backend: Backend, fill: Any, dtype: Any) -> Any:
    held = backend.held(fill, dtype)
    if held is None:
        raise ValueError(f"the fill is {fill!r}, which dtype {dtype} cannot hold")
    return held


def _scalar(backend: Backend, fill: Any, dtype: Any) -> Any:
    """The fill as a 0-d array. No torch mode may be active."""
    key = dtype, type(fill), repr(fill)  # the text tells -0.0 from 0.0
    if (scalar := _scalars.get(key)) is None:
        if len(_scalars) >= MOST_SCALARS:
            _scalars.clear()
        scalar = _scalars[key] = backend.as_array(_held(backend, fill, dtype), dtype)
    return scalar


def padding_mode(side: str, multiple: int) -> int:
    """What to ask of the kernels, if these arguments are right."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not 1 <= index(multiple) <= MAX_MULTIPLE:
        raise ValueError(f"multiple must be from 1 to 2**40, not {multiple}")
    return STACK | LEFT * (side == "left") | PAD * index(multiple)


def _result_dtype(backend: Backend, arrays: Arrays, dtype: Any, out: Any) -> Any:
    check_one_target(dtype, out)
    dtypes = [*{array.dtype for array in arrays}]
    if len(dtypes) == 1 and dtype is None and out is None and getattr(dtypes[0], "isnative", True):
        return dtypes[0]
    if out is not None:
        backend.shapes([out], "out")
        target = out.dtype
    elif dtype is not None:
        target = backend.checked_dtype(dtype)
    elif backend.name == "numpy":  # whose promotion is not associative
        target = np.result_type(*dtypes)
    else:
        target = reduce(backend.promote, dtypes)
    if dtypes != [target] and (out is not None or backend.name == "numpy"):
        backend.check_casts(arrays, target)
    return target


def _as_arrays(backend: Backend, inputs: Arrays) -> Arrays:
    backend.shapes(inputs)  # refuses a mix of backends
    arrays = [backend.as_array(value) for value in inputs]
    # An empty list has no dtype of its own, and must not promote the others.
    typed = [hasattr(value, "dtype") or array.size > 0 for value, array in zip(inputs, arrays, strict=True)]
    dtype = arrays[typed.index(True) if any(typed) else 0].dtype
    return [array if known else array.astype(dtype) for array, known in zip(arrays, typed, strict=True)]


def _boxes(shapes: list[Shape], padded: Shape, left: bool) -> list[tuple[slice, ...]]:
    return [
        tuple(
            slice(room - size, room) if left else slice(0, size)
            for size, room in zip(shape, padded, strict=True)
        )
        for shape in shapes
    ]


def _padded(backend: Backend, inputs: Arrays, fill: Any, mode: int, dtype: Any, out: Any) -> Any:
    result: Any = MODE_ACTIVE
    if not backend.in_mode():
        scalar = _scalar(backend, fill, dtype)
        result = backend.run("pad", inputs, 0, mode, scalar, out)
        if type(result) is int and result == UNSUPPORTED_CAST:
            inputs = [backend.as_array(array, dtype) for array in inputs]
            result = backend.run("pad", inputs, 0, mode, scalar, out)
    if type(result) is not int:
        return result
    shapes = backend.shapes(inputs)
    padded = padded_shape(shapes, mode // PAD)
    boxes = _boxes(shapes, padded, bool(mode & LEFT))
    if result == REQUIRES_GRAD and out is None:
        result = backend.run("pad", inputs, 0, mode | DETACHED, scalar, None)
        if type(result) is not int:
            return backend.record_padding(result, inputs, boxes)
    held = _held(backend, fill, dtype)
    rows = [
        backend.pad_itself(backend.as_array(x, dtype), padded, box, held)
        for x, box in zip(inputs, boxes, strict=True)
    ]
    return backend.join(rows, 0, STACK, None, out)


def pad_stack(
    arrays: Iterable[Any],
    *,
    fill: Any = 0,
    side: Literal["left", "right"] = "right",
    multiple: int = 1,
    dtype: Any = None,
    out: Any = None,
    return_sizes: bool = False,
) -> Any:
    """Stack inputs of one rank and any sizes on a new first axis, padding each dim to the largest.

    ``multiple`` rounds up the inputs' first dim. ``return_sizes=True`` returns the pair of the result
    and an int64 table of the inputs' shapes, which is on the CPU.

    >>> hc.pad_stack([np.array([4, 5, 6]), np.array([7])], side="left")
    array([[4, 5, 6],
           [0, 0, 7]])
    """
    mode, (inputs, backend), result = padding_mode(side, multiple), inputs_of(arrays), None
    if (
        dtype is None
        and type(fill) in (int, float)
        and type(inputs[0]) is backend.array_type
        and not is_traced()
    ):
        scalar = _scalars.get(
            (inputs[0].dtype, type(fill), repr(fill))
        )  # a call like an earlier one needs no checks
        result = None if scalar is None else backend.attempt("pad", inputs, 0, mode | ALIKE, scalar, out)
    if result is None:
        inputs = inputs if {*map(type, inputs)} == {backend.array_type} else _as_arrays(backend, inputs)
        fill = fill.item() if is_tensor(fill) else fill[()] if isinstance(fill, np.ndarray) else fill
        result = _padded(backend, inputs, fill, mode, _result_dtype(backend, inputs, dtype, out), out)
    return (result, backend.as_array(backend.shapes(inputs), backend.int64)) if return_sizes else result
