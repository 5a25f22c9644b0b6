"""``pad_stack``."""

import cmath
from collections.abc import Iterable
from functools import lru_cache, reduce
from operator import index
from typing import Any, Literal

import numpy as np

from halfcat.errors import CastError
from halfcat.hosts import inputs_of
from halfcat.hosts.base import Host
from halfcat.hosts.binding import Arrays
from halfcat.plan.shapes import Shape, padded_shape
from halfcat.plan.verdicts import CAST, DETACHED, GRADIENT, LEFT, MODE, PAD, STACK, UNSEEN

MAX_MULTIPLE = 2**40
#: How far above a dtype's largest value a fill may be and still count as rounded to it. float8 needs 1/16.
ROUNDING = 1.07


def _held(host: Host, fill: Any, dtype: Any) -> Any:
    """``fill`` as a 0-d array of ``dtype``. A float may be rounded, but no value may be lost."""
    try:
        with np.errstate(all="ignore"):
            scalar = host.as_array(fill, dtype)
        held = scalar.item()
        if held == fill or (held != held and fill != fill):
            return scalar
        finite = isinstance(held, float | complex) and cmath.isfinite(held) and cmath.isfinite(fill)
        if finite and abs(fill) <= max(abs(held) * ROUNDING, 1):
            return scalar
    except (ValueError, OverflowError, RuntimeError, TypeError):
        pass
    raise ValueError(f"the fill is {fill!r}, which dtype {dtype} cannot hold")


@lru_cache(maxsize=64)
def _held_once(host: Host, fill: Any, spelling: str, dtype: Any) -> Any:
    """``spelling`` tells -0.0 from 0.0, which are equal as keys."""
    return _held(host, fill, dtype)


def _result_dtype(host: Host, arrays: Arrays, dtype: Any, out: Any) -> Any:
    if dtype is not None and out is not None:
        raise TypeError("give dtype or out, not both: out has a dtype of its own")
    dtypes = [*{array.dtype for array in arrays}]
    if len(dtypes) == 1 and dtype is None and out is None and getattr(dtypes[0], "isnative", True):
        return dtypes[0]
    if out is not None:
        host.shapes([out], "out")
    target = out.dtype if out is not None else reduce(host.promote, dtypes) if dtype is None else dtype
    if target is None:
        raise CastError(f"the inputs' dtypes have no common one: {', '.join(map(str, dtypes))}")
    if host.name == "numpy":
        target = np.dtype(target) if out is not None or dtype is not None else np.result_type(target)
    elif type(target) is not type(dtypes[0]):
        raise TypeError(f"dtype must be a torch.dtype for torch inputs, not {dtype!r}")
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
            slice(room - size, room) if left else slice(size)
            for size, room in zip(shape, padded, strict=True)
        )
        for shape in shapes
    ]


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
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not 1 <= index(multiple) <= MAX_MULTIPLE:
        raise ValueError(f"multiple must be from 1 to 2**40, not {multiple}")
    inputs, host = inputs_of(arrays)
    if {*map(type, inputs)} != {host.array_type}:
        inputs = _as_arrays(host, inputs)
    dtype, left = _result_dtype(host, inputs, dtype, out), side == "left"
    fill = fill.item() if hasattr(fill, "item") else fill
    mode = STACK | LEFT * left | PAD * index(multiple)

    result: Any = MODE
    if not host.in_mode():
        scalar = _held_once(host, fill, repr(fill), dtype)
        result = host.run("pad", inputs, 0, mode, scalar, out)
        if type(result) is int and result == CAST:
            inputs = [host.as_array(array, dtype) for array in inputs]
            result = host.run("pad", inputs, 0, mode, scalar, out)
    if type(result) is int:
        shapes = host.shapes(inputs)
        padded = padded_shape(shapes, multiple)
        boxes = _boxes(shapes, padded, left)
        recorded = result == GRADIENT and out is None
        result = host.run("pad", inputs, 0, mode | DETACHED, scalar, None) if recorded else UNSEEN
        if type(result) is int:
            rows = [
                host.pad_itself(host.as_array(x, dtype), padded, box, fill)
                for x, box in zip(inputs, boxes, strict=True)
            ]
            result = host.join(rows, 0, STACK, None, out)
        else:
            result = host.record_padding(result, inputs, boxes)
    if not return_sizes:
        return result
    return result, host.as_array(host.shapes(inputs), host.int64)
