"""NumPy's side of ``hc.math``: its arguments, and the work that it does itself."""

from typing import Any

import numpy as np

from halfcat.backends.numpy.backend import NUMPY
from halfcat.math import operations as ops
from halfcat.math.operations import Arguments, Operation, is_number

BACKEND = NUMPY
NO_DIMS_MEANS_ALL = False

NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "clamp": "clip", "nonzero": "argwhere"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"},
    **{"gt": "greater", "ge": "greater_equal"},
}


def is_half(dtype: Any) -> bool:
    return dtype.type.__name__ in ("float16", "bfloat16")


def array(value: Any, name: str) -> Any:
    """An array in the machine's byte order. Subclasses and duck arrays stay as they are."""
    if value is None:
        raise TypeError(f"{name} must be an array, not None")
    if isinstance(value, np.generic) or not hasattr(value, "__array_function__"):
        value = np.asarray(value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


operand = array


def indices(value: Any, x: Any) -> Any:
    index = np.asarray(value)
    if index.dtype.kind not in "iu" and (index.size or hasattr(value, "dtype")):
        raise TypeError(f"index has dtype {index.dtype}, but integers are needed")
    if index.dtype == np.uint64 and index.size and index.max() >= 2**63:
        raise IndexError(f"index {index.max()} is out of range for any array")
    return index.astype(np.int64, copy=False).view(np.int64)


def same_dtype(first: Any, second: Any) -> bool:
    return first.dtype.newbyteorder("=") == second.dtype.newbyteorder("=")


def row_major(x: Any) -> Any:
    return np.asarray(x, order="C") if type(x) in (np.ndarray, np.memmap) else x


def is_row_major(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.flags.c_contiguous


def is_readable(x: Any) -> bool:
    return not BACKEND.in_mode()


def suits_kernels(args: Arguments) -> bool:
    """Whether to load the kernels for these arguments."""
    arrays = [value for value in args if hasattr(value, "dtype")]
    return is_half(arrays[0].dtype) and all(type(value) in (np.ndarray, np.memmap) for value in arrays)


def joins_to_cast(x: Any, dtype: Any) -> bool:
    """Whether a join of ``x`` alone is a faster ``astype``."""
    source, target = x.dtype, np.dtype(dtype)
    floats = all(each.kind == "f" or is_half(each) for each in (source, target))
    return type(x) is np.ndarray and floats and is_half(source) != is_half(target)


def astype(x: Any, dtype: Any) -> Any:
    return x.astype(dtype)


def _indexed(operation: Operation, x: Any, axis: int, index: Any, source: Any = None, alpha: Any = 1) -> Any:
    if operation is ops.INDEX_SELECT:
        return np.take(x, index, axis)
    if operation.on_slices:
        places: Any = (*[slice(None)] * axis, index)
    else:
        places = tuple(
            index if d == axis else grid for d, grid in enumerate(np.indices(index.shape, sparse=True))
        )
        if operation is ops.GATHER:
            return x[places]
        source = source if is_number(source) else source[tuple(map(slice, index.shape))]
    result = x.copy()
    if operation.rounds:
        np.add.at(result, places, source if alpha == 1 else source * alpha)
    else:
        result[places] = source
    return result


def _itself(operation: Operation, args: Arguments) -> Any:
    if operation.builtin == "indexed":
        return _indexed(operation, *args)
    function = getattr(np, NUMPY_NAMES.get(operation.name, operation.name))
    if operation is ops.ADD_SCALED:
        return args[0] + args[1] * args[2]
    if operation.builtin == "reduction" and operation is not ops.DOT:
        return function(args[0], axis=args[1], keepdims=args[2])
    return function(*args)


def _narrowed(wide: Any, dtype: Any) -> Any:
    if wide is np.ma.masked:
        return wide
    if dtype != np.float16:  # ml_dtypes may cast by way of float32
        wide = ops.ready_to_round(np, wide, wide)
    return wide.astype(dtype)


def compute(operation: Operation, args: Arguments) -> Any:
    """The result of checked arguments by NumPy's own functions, on halves widened where that matters."""
    dtypes = {value.dtype for value in args if hasattr(value, "dtype")}
    if operation.builtin == "indexed":
        dtypes = {args[0].dtype}
    if len(dtypes) != 1 or not is_half(*dtypes) or complex in map(type, args):
        return _itself(operation, args)
    (dtype,) = dtypes
    with np.errstate(all="ignore"):  # as silent as the kernels
        if operation in (ops.SCATTER, ops.INDEX_FILL) and is_number(args[3]):
            return _itself(operation, (*args[:3], float(_narrowed(np.float64(args[3]), dtype))))
        if not operation.rounds:
            return _itself(operation, args)
        widened = [x.astype(np.float64) if hasattr(x, "dtype") and x.dtype == dtype else x for x in args]
        return _narrowed(_itself(operation, tuple(widened)), dtype)


def assign(out: Any, result: Any) -> None:
    BACKEND.assign([out], [result])
