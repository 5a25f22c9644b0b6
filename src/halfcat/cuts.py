"""``split``, ``chunk`` and ``unstack``: joins run backwards."""

from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np

from halfcat.backends import BY_TYPE, backend_of
from halfcat.backends.base import Backend
from halfcat.core.modes import CAT, STACK
from halfcat.core.shapes import checked_axis, checked_sizes, chunk_sizes, integer, split_sizes
from halfcat.dispatch import call
from halfcat.joins import UNSET, Array, either_name
from halfcat.ops.copy import CUTS


def _located(x: Any, dim: int, axis: int) -> tuple[Any, Backend, int, int]:
    """The input as an array, its backend, the axis counted from the front, and the size on it."""
    backend = BY_TYPE.get(type(x))
    if backend is None:
        backend, x = backend_of(x), x if hasattr(x, "shape") else np.asarray(x)
    shape = x.shape
    dim = checked_axis(dim if axis is UNSET else either_name(dim, axis), len(shape), "the input")
    return x, backend, dim, integer(shape[dim])


def split(
    x: Array,
    sizes: int | Sequence[int],
    dim: int = 0,
    *,
    out: Sequence[Array] | None = None,
    axis: int = UNSET,
) -> tuple[Array, ...]:
    """Cut ``x`` into contiguous copies: of length ``sizes`` and a shorter last one, or of the listed lengths.

    These are ``torch.split``'s rules for NumPy arrays too; ``np.split`` takes a count or cut points instead.

    >>> hc.split(np.arange(5), [2, 3])
    (array([0, 1]), array([2, 3, 4]))
    """
    x, backend, dim, extent = _located(x, dim, axis)
    given: Any = sizes
    if type(given) is not int and hasattr(given, "tolist"):
        given = given.tolist()
    if type(given) is not int and hasattr(given, "__iter__"):
        extents = checked_sizes(given, extent)
    else:
        extents = split_sizes(extent, integer(given))
    return call(CUTS[CAT], backend, None if out is None else tuple(out), (x, dim, extents))


def chunk(x: Array, chunks: int, dim: int = 0, *, axis: int = UNSET) -> tuple[Array, ...]:
    """Cut ``x`` into at most ``chunks`` contiguous copies, of the sizes that ``torch.chunk`` gives.

    >>> hc.chunk(np.arange(6), 4)
    (array([0, 1]), array([2, 3]), array([4, 5]))
    """
    x, backend, dim, extent = _located(x, dim, axis)
    return call(CUTS[CAT], backend, None, (x, dim, chunk_sizes(extent, integer(chunks))))


def unstack(
    x: Array, dim: int = 0, *, out: Sequence[Array] | None = None, axis: int = UNSET
) -> tuple[Array, ...]:
    """Contiguous copies of the slices of ``x`` along ``dim``, without that axis. It undoes ``stack``.

    >>> hc.unstack(np.array([[1, 3], [2, 4]]), dim=-1)
    (array([1, 2]), array([3, 4]))
    """
    x, backend, dim, extent = _located(x, dim, axis)
    return call(CUTS[STACK], backend, None if out is None else tuple(out), (x, dim, (1,) * index(extent)))
