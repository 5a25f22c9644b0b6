"""Joins and cuts drawn at random from no model at all, to find slow corners."""

import math
from collections.abc import Iterator
from random import Random

import numpy as np

from halfcat.bench import cuts, joins
from halfcat.bench.inputs import HOSTS, filled, in_host
from halfcat.bench.measure import Case, Settings, Target
from halfcat.bench.workloads import KB, MB, Work

TARGETS = (
    Target("torch inputs against torch", 1, lambda row: row.host == "torch"),
    Target("NumPy inputs against NumPy", 1, lambda row: row.host == "numpy"),
    Target("worst case above 20 µs", 0.9, lambda row: row.ours > 20e-6, combine=min),
)
_DTYPES = ("uint8", "float16", "float16", "float32", "int64")
_LAYOUTS = ("contiguous", "contiguous", "contiguous", "permuted", "sliced", "stepped", "broadcast")


def _between(draw: Random, low: float, high: float) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(max(high, low)))))


def _array(shape: list[int], dtype: str, layout: str, order: list[int], salt: int) -> np.ndarray:
    if layout == "permuted":
        return filled(tuple(shape[d] for d in order), dtype, salt).transpose(np.argsort(order))
    stored, view = list(shape), [slice(None)] * len(shape)
    axis, size = order[0], shape[order[0]]
    if layout == "sliced":
        stored[axis], view[axis] = size + 3, slice(1, size + 1)
    elif layout == "stepped":
        stored[axis], view[axis] = 2 * size, slice(None, None, 2)
    elif layout == "broadcast":
        stored[axis] = 1
    array = filled(tuple(stored), dtype, salt)[tuple(view)]
    return np.broadcast_to(array, shape) if layout == "broadcast" else array


def _work(draw: Random, largest: int) -> Work:
    dtype, layout, rank, stack = (
        draw.choice(_DTYPES),
        draw.choice(_LAYOUTS),
        draw.randint(1, 5),
        draw.random() < 0.4,
    )
    elements = _between(draw, 16 * KB, largest) // np.dtype(dtype).itemsize
    count = _between(draw, 1, min(elements // 4, draw.choice([4, 16, 300, 20_000])))
    shape: list[int] = []
    for _ in range(rank - 1):
        shape.append(_between(draw, 1, math.sqrt(elements / count / math.prod(shape))))
    shape.append(max(elements // count // math.prod(shape), 1))
    draw.shuffle(shape)
    dim, order, uneven = (
        draw.randrange(rank + stack),
        draw.sample(range(rank), rank),
        not stack and draw.random() < 0.5,
    )
    inputs = []
    for salt in range(count):
        sizes = [draw.randint(1, 2 * size) if uneven and d == dim else size for d, size in enumerate(shape)]
        inputs.append(_array(sizes, dtype, layout, order, salt))
    return Work(f"{'stack' if stack else 'cat'} on {dim}, {layout} {dtype}", inputs, dim, stack)


def cases(settings: Settings) -> Iterator[Case]:
    draw = Random(settings.seed or 0)
    for _ in range(40 if settings.quick else 150):
        work = _work(draw, 16 * MB if settings.quick else 256 * MB)
        if draw.random() < 0.75:
            contests = [joins.contest(host, work, joins.hosted(host, work)) for host in HOSTS]
        else:
            whole = joins.host_join("numpy", work.stack)(work.inputs, work.dim)
            sizes = None if work.stack else [piece.shape[work.dim] for piece in work.inputs]
            contests = [cuts.contest(host, in_host(host, whole), work.dim, sizes) for host in HOSTS]
            work.name = f"undoing {work.name}"
        yield joins.case_of("sweep", work, contests)
