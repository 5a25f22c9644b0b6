"""``pad_stack``."""

from collections.abc import Iterable
from functools import reduce
from operator import index
from typing import Any, Literal

import numpy as np

from halfcat.hosts import inputs_of, is_tensor
from halfcat.hosts.base import Host, check_one_target, is_traced
from halfcat.hosts.binding import Arrays
from halfcat.plan.shapes import Shape, padded_shape
from halfcat.plan.verdicts import ALIKE, CAST, DETACHED, GRADIENT, LEFT, MODE, PAD, STACK

MAX_MULTIPLE = 2**40
MOST_SCALARS = 64

_scalars: dict[tuple[Any, type, str], Any] = {}


def _held(host: Host, fill: Any, dtype: Any) -> Any:
    held = host.held(fill, dtype)
    if held is None:
        raise ValueError(f"the fill is {fill!r}, which dtype {dtype} cannot hold")
    return held


def _scalar(host: Host, fill: Any, dtype: Any) -> Any:
    """The fill as a 0-d array. No torch mode may be active."""
    key = dtype, type(fill), repr(fill)  # the text tells -0.0 from 0.0
    if (scalar := _scalars.get(key)) is None:
        if len(_scalars) >= MOST_SCALARS:
            _scalars.clear()
        scalar = _scalars[key] = host.as_array(_held(host, fill, dtype), dtype)
    return scalar


def padding_mode(side: str, multiple: int) -> int:
    """What to ask of the kernels, if these arguments are right."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not 1 <= index(multiple) <= MAX_MULTIPLE:
        raise ValueError(f"multiple must be from 1 to 2**40, not {multiple}")
    return STACK | LEFT * (side == "left") | PAD * index(multiple)


def _result_dtype(host: Host, arrays: Arrays, dtype: Any, out: Any) -> Any:
    check_one_target(dtype, out)
    dtypes = [*{array.dtype for array in arrays}]
    if len(dtypes) == 1 and dtype is None and out is None and getattr(dtypes[0], "isnative", True):
        return dtypes[0]
    if out is not None:
        host.shapes([out], "out")
        target = out.dtype
    elif dtype is not None:
        target = host.checked_dtype(dtype)
    elif host.name == "numpy":  # whose promotion is not associative
        target = np.result_type(*dtypes)
    else:
        target = reduce(host.promote, dtypes)
    if dtypes != [target] and (out is not None or host.name == "numpy"):
        host.check_casts(arrays, target)
    return target


def _as_arrays(host: Host, inputs: Arrays) -> Arrays:
    host.shapes(inputs)  # refuses a mix of hosts
    arrays = [host.as_array(value) for value in inputs]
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


def _padded(host: Host, inputs: Arrays, fill: Any, mode: int, dtype: Any, out: Any) -> Any:
    result: Any = MODE
    if not host.in_mode():
        scalar = _scalar(host, fill, dtype)
        result = host.run("pad", inputs, 0, mode, scalar, out)
        if type(result) is int and result == CAST:
            inputs = [host.as_array(array, dtype) for array in inputs]
            result = host.run("pad", inputs, 0, mode, scalar, out)
    if type(result) is not int:
        return result
    shapes = host.shapes(inputs)
    padded = padded_shape(shapes, mode // PAD)
    boxes = _boxes(shapes, padded, bool(mode & LEFT))
    if result == GRADIENT and out is None:
        result = host.run("pad", inputs, 0, mode | DETACHED, scalar, None)
        if type(result) is not int:
            return host.record_padding(result, inputs, boxes)
    held = _held(host, fill, dtype)
    rows = [
        host.pad_itself(host.as_array(x, dtype), padded, box, held)
        for x, box in zip(inputs, boxes, strict=True)
    ]
    return host.join(rows, 0, STACK, None, out)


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
    mode, (inputs, host), result = padding_mode(side, multiple), inputs_of(arrays), None
    if (
        dtype is None
        and type(fill) in (int, float)
        and type(inputs[0]) is host.array_type
        and not is_traced()
    ):
        scalar = _scalars.get(
            (inputs[0].dtype, type(fill), repr(fill))
        )  # a call like an earlier one needs no checks
        result = None if scalar is None else host.attempt("pad", inputs, 0, mode | ALIKE, scalar, out)
    if result is None:
        inputs = inputs if {*map(type, inputs)} == {host.array_type} else _as_arrays(host, inputs)
        fill = fill.item() if is_tensor(fill) else fill[()] if isinstance(fill, np.ndarray) else fill
        result = _padded(host, inputs, fill, mode, _result_dtype(host, inputs, dtype, out), out)
    return (result, host.as_array(host.shapes(inputs), host.int64)) if return_sizes else result
