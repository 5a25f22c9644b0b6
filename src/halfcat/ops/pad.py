"""A stack of uneven inputs, padded to the largest."""

from functools import reduce
from typing import Any

import numpy as np

from halfcat.backends.base import Arrays, Backend, Box, is_tensor, is_traced
from halfcat.core.modes import LEFT, STACK
from halfcat.core.shapes import Shape, padded_shape
from halfcat.core.status import INPUT_BYTES, UNSUPPORTED_CAST
from halfcat.dispatch import Arguments, attempt, call
from halfcat.ops.copy import JOINS, Copy, CopyBuiltin, check_one_target

#: How many fills are remembered as 0-d arrays.
CACHED_FILLS = 64

_fills: dict[tuple[Any, type, str], Any] = {}


def _key(fill: Any, dtype: Any) -> tuple[Any, type, str]:
    return dtype, type(fill), repr(fill)  # the text tells -0.0 from 0.0


def cached_fill(backend: Backend, first: Any, fill: Any, dtype: Any) -> Any:
    """The 0-d array that an earlier call made for this fill and ``dtype``, or the first input's; or None."""
    if type(fill) not in (int, float) or type(first) is not backend.array_type or is_traced():
        return None
    dtype = first.dtype if dtype is None else dtype
    return _fills.get(_key(fill, dtype)) if isinstance(dtype, backend.library.dtype) else None


def _representable(backend: Backend, fill: Any, dtype: Any) -> Any:
    value = backend.representable(fill, dtype)
    if value is None:
        raise ValueError(f"the fill is {fill!r}, which dtype {dtype} cannot hold")
    return value


def _fill_array(backend: Backend, fill: Any, dtype: Any) -> Any:
    """No torch mode may be active."""
    key = _key(fill, dtype)
    if (array := _fills.get(key)) is None:
        if len(_fills) >= CACHED_FILLS:
            _fills.clear()
        array = _fills[key] = backend.as_array(_representable(backend, fill, dtype), dtype)
    return array


def _from_list(i: int, values: Any, dtype: Any) -> Any:
    """NumPy makes floats of Python integers that int64 cannot hold, or promotes other inputs to floats."""
    array = np.asanyarray(values)
    integers = dtype is not None and np.dtype(dtype).kind in "iu"
    is_large = array.dtype.kind in "uf" and array.size > 0 and array.max() >= 2**63
    kinds = (int, np.integer) if array.dtype.kind == "f" else int  # uint64 scalars alone stay exact
    if is_large and all(isinstance(value, kinds) for value in np.array(values, object).flat):
        if dtype is None:
            raise OverflowError(f"input {i} holds an integer that int64 cannot: give dtype=np.uint64")
        return np.array(values, dtype)
    return np.array(values, dtype) if integers and array.dtype.kind == "i" else array


def _as_arrays(backend: Backend, inputs: Arrays, dtype: Any) -> Arrays:
    """An input of shape (0,), as ``[]`` and ``torch.tensor([])`` have, takes the others' rank and dtype."""
    shapes = backend.shapes(inputs)  # refuses a mix of arrays and tensors
    arrays = [
        _from_list(i, value, dtype) if isinstance(value, list | tuple) else backend.as_array(value)
        for i, value in enumerate(inputs)
    ]
    model = next((array for array, shape in zip(arrays, shapes, strict=True) if shape != (0,)), arrays[0])
    if (0,) not in shapes or not model.ndim:
        return arrays
    empty = (0,) * model.ndim
    return [
        backend.as_array(array, model.dtype).reshape(empty) if shape == (0,) else array
        for array, shape in zip(arrays, shapes, strict=True)
    ]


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


class Pad(Copy):
    """The arguments are ``(arrays, fill_array, multiple, dtype, fill)``.

    ``fill_array`` is ``fill`` as a 0-d array of the result's dtype. If it is None, ``normalize`` makes it.
    """

    builtin = CopyBuiltin("pad", "pad_unit")

    def precheck(self, backend: Backend, args: Arguments) -> int:
        # NumPy and torch pad input by input, at several times the cost of joining one.
        backend.note_slow_call()
        return backend.precheck(args[0], 8 * len(args[0]) * INPUT_BYTES)

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        arrays, _, multiple, dtype, fill = args
        is_alike = {*map(type, arrays)} == {backend.array_type} and len(
            {(x.dtype, x.ndim) for x in arrays}
        ) == 1
        if not is_alike:
            arrays = _as_arrays(backend, arrays, getattr(out, "dtype", dtype))
        fill = fill.item() if is_tensor(fill) else fill[()] if isinstance(fill, np.ndarray) else fill
        dtype = _result_dtype(backend, arrays, dtype, out)
        return arrays, None if backend.in_mode() else _fill_array(backend, fill, dtype), multiple, dtype, fill

    def _boxes(self, shapes: list[Shape], padded: Shape) -> list[Box]:
        return [
            tuple(
                slice(room - size, room) if self.spec & LEFT else slice(0, size)
                for size, room in zip(shape, padded, strict=True)
            )
            for shape in shapes
        ]

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        from halfcat.backends.torch import autograd

        if out is not None or (result := self.detached(backend, args)) is None:
            return None
        return autograd.padded(result, args[0], self._boxes(backend.shapes(args[0]), result.shape[1:]))

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        arrays, _, multiple, dtype, fill = args
        shapes = backend.shapes(arrays)
        padded, arrays = padded_shape(shapes, multiple), [backend.as_array(x, dtype) for x in arrays]
        if (
            status == UNSUPPORTED_CAST
            and (result := attempt(self, backend, out, (arrays, *args[1:]))) is not None
        ):
            return result
        value, boxes = _representable(backend, fill, dtype), self._boxes(shapes, padded)
        rows = [backend.pad(x, padded, box, value) for x, box in zip(arrays, boxes, strict=True)]
        return call(JOINS[STACK], backend, out, (rows, 0, None))


PADS = {"right": Pad(0), "left": Pad(LEFT)}
