"""``nearest``: exact search for the nearest rows of a matrix."""

from typing import Any

from halfcat.backends import backend_for
from halfcat.backends.base import Backend
from halfcat.core.shapes import integer
from halfcat.dispatch import untraced
from halfcat.errors import ShapeError
from halfcat.joins import cat
from halfcat.kernels.math.state import COSINE, EUCLIDEAN, MAX_CANDIDATES, MAX_LENGTHS, METRICS
from halfcat.math.searching import TopK, topk
from halfcat.math.shards import joined, with_rows
from halfcat.ops.nearest import search_by_kernels
from halfcat.sources import Shards

#: The most queries, and results, of one pass over the rows. Trades passes against memory and cache.
QUERIES_AT_ONCE, RESULTS_AT_ONCE = 2048, 1 << 22
#: The most scores, and widened elements, that NumPy or torch computes at once.
BLOCK = 1 << 22


def _squares(backend: Backend, vectors: Any) -> Any:
    return backend.library.einsum("ij,ij->i", vectors, vectors)


def _unit(backend: Backend, vectors: Any) -> Any:
    norms = backend.library.sqrt(_squares(backend, vectors))[:, None]
    return vectors / (norms + (norms == 0))


def _search_by_library(backend: Backend, pieces: list[Any], queries: Any, k: int, metric: int) -> TopK:
    """As ``search_by_kernels``. Scores are negated while they are ranked, so that NaN comes last."""
    library, first, step = backend.library, 0, max(BLOCK // max(queries.shape), k)
    costs, indices = list[Any](), list[Any]()
    for block in (piece[start : start + step] for piece in pieces for start in range(0, len(piece), step)):
        rows = cat([block], dtype=queries.dtype)
        cost = -(queries @ (_unit(backend, rows) if metric == COSINE else rows).T)
        if metric == EUCLIDEAN:
            cost = library.sqrt(abs(_squares(backend, queries)[:, None] + _squares(backend, rows) + 2 * cost))
        own = topk(backend.astype(cost, library.float32), min(k, len(rows)), largest=False)
        first, index = first + len(rows), own.indices + first
        best = topk(cat([*costs, own.values], 1), min(k, first), largest=False)
        costs, indices = [best.values], [backend.take_along(cat([*indices, index], 1), best.indices, 1)]
    return TopK(0 - costs[0], indices[0])


def _search(backend: Backend, pieces: list[Any], queries: Any, k: int, metric: int) -> TopK:
    queries = cat([queries], dtype=backend.wide_dtype(queries))
    queries = _unit(backend, queries) if metric == COSINE else queries
    fits = queries.shape[1] <= MAX_LENGTHS[2] and sum(map(len, pieces)) < MAX_CANDIDATES
    is_plain = backend.is_eager(queries) and getattr(queries, "is_cpu", True) and not backend.in_mode()
    if fits and is_plain and (found := search_by_kernels(backend, pieces, queries.__array__(), k, metric)):
        scores, indices = map(backend.as_array, found)
    else:
        scores, indices = _search_by_library(backend, pieces, queries, k, metric)
    return TopK(0 - scores if metric == EUCLIDEAN else scores, indices)


@untraced
def nearest(input: Any, queries: Any, k: int, *, metric: str = "cosine") -> TopK:
    """For each query, the float32 scores and the indices of the ``k`` nearest rows, nearest first.

    ``metric`` is "cosine" or "dot" for similarities, or "euclidean" for distances. The search is exact, and
    reads an array, a tensor or ``Shards`` in place. Of equal scores the first wins, and NaN comes last.

    >>> rows = np.array([[1, 0], [0, 2], [3, 4]], np.float16)
    >>> hc.math.nearest(rows, [0, 1], 2)
    TopK(values=array([1. , 0.8], dtype=float32), indices=array([1, 2]))
    """
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but it must be one of {', '.join(map(repr, METRICS))}")
    is_sharded = type(input) is Shards
    backend = backend_for(input.arrays[0] if is_sharded else input)
    input = input if is_sharded else backend.array(input, "input")
    queries, k = backend.array(joined(queries), "queries"), integer(k)
    if input.ndim != 2 or queries.shape[-1:] != input.shape[1:] or not input.shape[1]:
        shapes = f"the input has shape {tuple(input.shape)} and the queries {tuple(queries.shape)}"
        raise ShapeError(f"{shapes}, but a matrix with columns is needed, and queries as long as its rows")
    if not 0 <= k <= len(input):
        raise ShapeError(f"k is {k}, but the input has {len(input)} rows: it must be from 0 to that")
    if "float" not in getattr(input.dtype, "name", str(input.dtype)):
        raise TypeError(f"the input has dtype {input.dtype}, but a floating one is needed")
    shape, pieces = (*queries.shape[:-1], k), with_rows(input) if is_sharded else [input]
    if backend.name == "torch":
        queries, *pieces = (x.detach() for x in (queries, *pieces))
    library, flat = backend.library, queries.reshape(-1, input.shape[1])
    if 0 in shape:
        return TopK(
            *(library.empty(shape, dtype=x, device=flat.device) for x in (library.float32, backend.int64))
        )
    step = max(min(QUERIES_AT_ONCE, RESULTS_AT_ONCE // k), 1)
    with backend.quietly():
        parts = [
            _search(backend, pieces, flat[i : i + step], k, METRICS.index(metric))
            for i in range(0, len(flat), step)
        ]
    return TopK(*(cat(part).reshape(shape) for part in zip(*parts, strict=True)))
