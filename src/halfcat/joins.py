"""``cat`` and ``stack``."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from halfcat.backends import BY_TYPE, inputs_of, is_tensor
from halfcat.consuming import join_and_release
from halfcat.core.status import CAT, FLAT, STACK

Array = TypeVar("Array")
#: The default of ``axis``, where None has a meaning of its own.
UNSET: Any = type("Unset", (), {"__repr__": lambda self: "dim"})()


def either_name(dim: Any, axis: Any) -> Any:
    """The value of ``axis=``, which stands in for ``dim``."""
    if dim != 0:
        raise TypeError("give dim or axis, not both: they are two names for one argument")
    return axis


def flattened(arrays: Sequence[Any]) -> list[Any]:
    return [x.ravel() if type(x) in BY_TYPE or is_tensor(x) else np.ravel(x) for x in arrays]


def numpy_flattens(arrays: Sequence[Any]) -> bool:
    """Whether ``dim=None`` is left to NumPy, which copies strided inputs once and promotes numbers."""
    examples = dict(zip(map(type, arrays), arrays, strict=True)).values()
    return not any(map(is_tensor, examples)) and any(
        not x.flags.c_contiguous if type(x) is np.ndarray else isinstance(x, int | float | complex)
        for x in arrays
    )


def _flat(arrays: Iterable[Any], dtype: Any, out: Any) -> Any:
    inputs, backend = inputs_of(arrays)
    if (result := backend.attempt("copy", inputs, 0, CAT | FLAT, dtype, out)) is not None:
        return result
    if out is None and numpy_flattens(inputs):
        return np.concatenate(inputs, axis=None, dtype=dtype)
    return cat(flattened(inputs), dtype=dtype, out=out)


def _consumed(arrays: Any, dim: int | None, dtype: Any, out: Any) -> Any:
    if not isinstance(arrays, list):
        raise TypeError(f"consume=True empties a list, but the inputs are a {type(arrays).__name__}")
    result = join_and_release(arrays, dim, dtype) if dim is not None and out is None else None
    if result is None:
        result = cat(arrays, dim, dtype=dtype, out=out)
    arrays.clear()
    return result


def cat(
    arrays: Iterable[Array],
    dim: int | None = 0,
    *,
    dtype: Any = None,
    out: Array | None = None,
    consume: bool = False,
    axis: int | None = UNSET,
) -> Array:
    """Join arrays or tensors along an existing axis, as ``np.concatenate`` and ``torch.cat`` do.

    ``dtype`` casts in the same pass. ``dim=None`` flattens the inputs, and one of shape (0,) is skipped.
    ``consume=True`` empties the list, letting go of each input as soon as it has been copied.

    >>> hc.cat([np.ones((2, 1), np.float16), np.zeros((2, 2), np.float16)], dim=1)
    array([[1., 0., 0.],
           [1., 0., 0.]], dtype=float16)
    """
    if axis is not UNSET:
        dim = either_name(dim, axis)
    if consume:
        return _consumed(arrays, dim, dtype, out)
    if dim is None:
        return _flat(arrays, dtype, out)
    backend = (
        BY_TYPE.get(type(arrays[0])) if (type(arrays) is list or type(arrays) is tuple) and arrays else None
    )
    if backend is None:
        arrays, backend = inputs_of(arrays)
    join = backend.join
    return join(arrays, dim, CAT, dtype, out)


def stack(
    arrays: Iterable[Array], dim: int = 0, *, dtype: Any = None, out: Array | None = None, axis: int = UNSET
) -> Array:
    """Join arrays or tensors of one shape along a new axis, as ``np.stack`` and ``torch.stack`` do.

    >>> hc.stack([np.array([1, 2]), np.array([3, 4])], dim=-1)
    array([[1, 3],
           [2, 4]])
    """
    if axis is not UNSET:
        dim = either_name(dim, axis)
    backend = (
        BY_TYPE.get(type(arrays[0])) if (type(arrays) is list or type(arrays) is tuple) and arrays else None
    )
    if backend is None:
        arrays, backend = inputs_of(arrays)
    join = backend.join
    return join(arrays, dim, STACK, dtype, out)
