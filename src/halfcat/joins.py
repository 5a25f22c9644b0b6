"""``cat`` and ``stack``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from halfcat.backends import BY_TYPE, inputs_of, is_tensor, torch_backend
from halfcat.consuming import join_and_release
from halfcat.core.modes import CAT, FLAT
from halfcat.dispatch import attempt, call
from halfcat.errors import ShapeError
from halfcat.ops.copy import JOINS, Join

Array = TypeVar("Array")
#: The default of ``axis``, where None has a meaning of its own.
UNSET: Any = type("Unset", (), {"__repr__": lambda self: "dim"})()
_CAT, _STACK, _FLAT_CAT = *JOINS, Join(CAT | FLAT)
_concatenate = np.concatenate  # the program may assign ``cat`` to that name


def either_name(dim: Any, axis: Any, default: Any = 0) -> Any:
    """The value of ``axis=``, which stands in for ``dim``."""
    if dim != default:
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


def _is_nested(value: Any) -> bool:
    """Whether it is a dict of arrays, or a TensorDict or the like, which torch's joins know."""
    return isinstance(value, Mapping) or (hasattr(value, "__torch_function__") and not is_tensor(value))


def _join_nested(join: Callable[..., Any], inputs: Sequence[Any], dim: Any, dtype: Any, out: Any) -> Any:
    first = inputs[0]
    if hasattr(first, "__torch_function__"):
        joins = torch_backend().plain_joins
        result = joins[join is stack](list(inputs), dim, **({} if out is None else {"out": out}))
        return result if dtype is None else result.to(dtype)
    if out is not None:
        raise TypeError("out is for arrays and tensors, but the inputs are mappings: join each key by itself")
    for i, mapping in enumerate(inputs):
        if not isinstance(mapping, Mapping):
            raise TypeError(
                f"input {i} is a {type(mapping).__name__}, but input 0 is a {type(first).__name__}"
            )
        if mapping.keys() != first.keys():
            raise ShapeError(f"input {i} has the keys {list(mapping)}, but input 0 has {list(first)}")
    results = {}
    for key in first:
        try:
            results[key] = join([mapping[key] for mapping in inputs], dim, dtype=dtype)
        except Exception as error:
            error.add_note(f"This was under the key {key!r}.")
            raise
    return results


def _flat(arrays: Iterable[Any], dtype: Any, out: Any) -> Any:
    inputs, backend = inputs_of(arrays)
    if _is_nested(inputs[0]):
        return _join_nested(cat, inputs, None, dtype, out)
    if (result := attempt(_FLAT_CAT, backend, out, (inputs, 0, dtype))) is not None:
        return result
    if out is None and numpy_flattens(inputs):
        return _concatenate(inputs, axis=None, dtype=dtype)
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
        if _is_nested(arrays[0]):
            return _join_nested(cat, arrays, dim, dtype, out)
    return call(_CAT, backend, out, (arrays, dim, dtype))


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
        if _is_nested(arrays[0]):
            return _join_nested(stack, arrays, dim, dtype, out)
    return call(_STACK, backend, out, (arrays, dim, dtype))
