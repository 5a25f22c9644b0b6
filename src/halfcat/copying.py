"""``contiguous``."""

from typing import Any, TypeVar

import numpy as np

from halfcat.backends import BY_TYPE, backend_of
from halfcat.backends.base import Backend
from halfcat.core.modes import CAT, ROW_MAJOR
from halfcat.dispatch import Arguments, call
from halfcat.errors import ShapeError
from halfcat.ops.copy import JOINS, Join, check_one_target

Array = TypeVar("Array")


class _Contiguous(Join):
    """A join of one input. The arguments are ``((x,), 0, dtype)``."""

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        (x,), _, dtype = args
        if out is not None:
            check_one_target(dtype, out)
            (needed,), (shape,) = backend.shapes([x]), backend.shapes([out], "out")
            if shape != needed:
                raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
            source, target = (x, out) if needed else (backend.as_array(x)[None], out[None])
            JOINS[CAT].fallback(backend, target, ((source,), 0, None), status)
            return out
        dtype = None if dtype is None else backend.checked_dtype(dtype)
        if backend.name == "numpy":
            return np.array(x, dtype, order="C", subok=True)
        return x.to(dtype or x.dtype, memory_format=backend.library.contiguous_format, copy=True)


_CONTIGUOUS = _Contiguous(CAT | ROW_MAJOR)


def contiguous(x: Array, *, dtype: Any = None, out: Array | None = None) -> Array:
    """A new row-major copy of an array or tensor of any strides, even if it is row-major already.

    ``dtype`` casts in the same pass, as ``astype`` and ``to`` do. ``out``, of the same shape, gets the copy.

    >>> hc.contiguous(np.arange(6).reshape(2, 3).T, dtype=np.float16)
    array([[0., 3.],
           [1., 4.],
           [2., 5.]], dtype=float16)
    """
    return call(_CONTIGUOUS, BY_TYPE.get(type(x)) or backend_of(x), out, ((x,), 0, dtype))
