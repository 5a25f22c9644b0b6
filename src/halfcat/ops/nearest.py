"""The ``k`` nearest rows for each query, on the kernels of ``kernels.math.nearest``."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from halfcat.backends.base import Backend
from halfcat.core.table import FLOAT32
from halfcat.dispatch import Arguments, attempt, call
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import (
    LIMITS,
    MAX_CANDIDATES,
    MAX_LENGTHS,
    NAN_RANK,
    OF_FLOAT32,
    QUERY_TERMS,
    SAFE_MAGNITUDE,
    Search,
)
from halfcat.ops.math import ROW_MAJOR_CAST, KernelOperation, MathBuiltin, unit
from halfcat.ops.topk import precheck_floats

#: The most elements in one call, after which Ctrl-C is noticed. A strided input is copied so much at a time.
SLAB_ELEMENTS = 1 << 24
#: Bytes are twice as fast as 16-bit integers, but rule out fewer pairs. They are tried after this many rows
#: for each of the ``k``, when the floors have risen, and first on an eighth as many.
ROWS_BEFORE_BYTES = 256
#: The share of pairs that may pass the screen of bytes. A score takes about twenty times as long as a bound.
PASSING_SHARE = 0.04


class _Nearest(KernelOperation):
    """It is only ever attempted."""

    builtin = MathBuiltin(unit("nearest", "nearest"))

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("nearest", "kernels", FLOAT32 if variant == OF_FLOAT32 else kind)

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_floats(backend, args[0])

    def waits(self, backend: Backend) -> bool:
        """BLAS adds in another order."""
        return True


_NEAREST = _Nearest(0)


def _quantized(
    queries: np.ndarray, norms: np.ndarray, width: int, lanes: int, tolerance: float
) -> np.ndarray:
    """For each ``lanes`` queries, their QUERY_TERMS and then four bytes of each one's integers at a time.

    A query is ``scale * (integers + errors)``, and ``error`` is the norm of the errors. ``slack`` is the most
    that the errors of a row can add to a product with the integers.
    """
    (count, length), is_safe = queries.shape, (norms > 1 / SAFE_MAGNITUDE) & (norms < SAFE_MAGNITUDE)
    scale = np.where(is_safe, abs(queries).max(1) if width == 1 else norms, np.nan) / LIMITS[width]
    scaled = np.multiply(queries, 1 / scale[:, None], dtype=np.float32)
    scaled[~is_safe] = 0
    whole = np.rint(scaled)
    terms = {
        "slack": np.ceil(np.einsum("ij->i", abs(whole)) * (0.5 + tolerance)).astype(np.int32),
        "sum": np.einsum("ij->i", whole).astype(np.int32),
        "error": (_norms(scaled - whole) + tolerance * norms / scale).astype(np.float32),
        "scale": scale.astype(np.float32),
    }
    words = np.zeros((count + -count % lanes, len(terms) - length * width // -4), np.int32)
    for i, name in enumerate(QUERY_TERMS):
        words[:count, i] = terms[name].view(np.int32)
    words[:count, len(terms) :].view(f"i{width}")[:, :length] = whole
    room = np.empty(words.size + lanes, np.int32)  # a load across two cache lines takes twice as long
    aligned = room[-room.ctypes.data // 4 % lanes :][: words.size].reshape(-1, words.shape[1], lanes)
    aligned[...] = words.reshape(len(aligned), lanes, -1).swapaxes(1, 2)
    return aligned


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def _slabs(search: Search, pieces: Sequence[Any]) -> Iterator[Any]:
    """The rows in order, with ``search.first`` and ``search.width`` set for each slab."""
    takes_bytes = search.has_bytes and search.length <= MAX_LENGTHS[1]
    next_trial = ROWS_BEFORE_BYTES * search.k if takes_bytes else MAX_CANDIDATES
    search.width, size, most = 2, 0, SLAB_ELEMENTS // search.length
    for piece in pieces:
        start = 0
        while start < len(piece):
            if search.width == 2 and search.first >= next_trial:
                search.width, size = 1, ROWS_BEFORE_BYTES * search.k // 8
            slab = piece[start : start + min(most, size if search.width == 1 else next_trial - search.first)]
            yield slab
            start, search.first, size = start + len(slab), search.first + len(slab), 8 * len(slab)
            if search.width == 1 and search.scored[0] > PASSING_SHARE * search.count * len(slab):
                search.width, next_trial = 2, 4 * search.first


def search_by_kernels(
    backend: Backend, pieces: Sequence[Any], queries: np.ndarray, k: int, metric: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The best scores of each float64 query and their rows, or None. A distance's score is its negative."""
    count, length = queries.shape
    tolerance = np.float32((length + 256) * 2.0**-24)
    search = Search(metric, k, count, length, int(tolerance.view(np.int32)))
    if attempt(_NEAREST, backend, None, (pieces[0], ctypes.addressof(search))) is None:
        return None
    norms, screens = _norms(queries), dict[int, np.ndarray]()
    state = {
        "queries": np.require(queries, requirements=["C", "A"]),
        "heaps": np.full((count, k), NAN_RANK << 32),
        "locks": np.zeros(count, np.int64),
        "floors": np.full(count + -count % search.lanes, np.inf, np.float32),
        "squares": (norms * norms * (1 - tolerance)).astype(np.float32),
    }
    state["floors"][:count] = np.nan
    for name, array in state.items():
        setattr(search, name, array.ctypes.data)
    for slab in _slabs(search, pieces):
        if search.width not in screens:
            screens[search.width] = _quantized(queries, norms, search.width, search.lanes, float(tolerance))
        search.screen = screens[search.width].ctypes.data
        rows = (
            slab if backend.is_row_major(slab[0]) else call(ROW_MAJOR_CAST, backend, None, ((slab,), 0, None))
        )
        if attempt(_NEAREST, backend, None, (rows, ctypes.addressof(search))) is None:
            return None
    keys = np.sort(state["heaps"])[:, ::-1]
    ranks = (keys >> 32).astype(np.int32)
    return np.copysign(abs(ranks).view(np.float32), ranks, dtype=np.float32), ~keys & MAX_CANDIDATES - 1
