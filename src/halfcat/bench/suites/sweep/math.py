"""Draws of every function of ``hc.math``."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from halfcat.bench.inputs import dtype_in, in_backend
from halfcat.bench.measure import Case
from halfcat.bench.suites.math import contest
from halfcat.bench.suites.sweep.draws import Draw, with_size
from halfcat.bench.workloads import MB
from halfcat.core.shapes import Shape

_BINARY = ("add", "sub", "mul", "div", "fmod", "remainder", "eq", "ne", "lt", "le", "gt", "ge")
_REDUCTIONS = ("sum", "sum", "mean", "amin", "amax", "dot", "norm", "normalize", "var", "std")
_INDEXING = ("index_select", "index_add", "index_fill", "gather", "scatter", "scatter_add", "put", "nonzero")


class _Operands:
    """Makes the arrays of one case, and notes their layouts."""

    def __init__(self, draw: Draw, largest: int) -> None:
        self.draw, self.dtype = draw, draw.choice(["float16", "float16", "bfloat16"])
        self.layouts: list[str] = []
        draw.nbytes = min(draw.nbytes, largest)

    def values(self, dtype: str, share: float, shape: Shape) -> np.ndarray:
        """Of either sign, so that sums stay finite. The ``share`` that is not zero is far from it."""
        rng, count = self.draw.rng, min(math.prod(shape), 100_003)
        sizes = rng.uniform(0.25, 2, count // 2 + 1) * (rng.random(count // 2 + 1) < share)
        return np.resize(rng.permutation(np.r_[sizes, -sizes]).astype(dtype_in("numpy", dtype)), shape).copy()

    def array(self, shape: Sequence[int], dtype: str = "", share: float = 1) -> Any:
        layout = self.draw.layout(len(shape))
        self.layouts.append(layout.name)
        return self.draw.array(shape, layout, partial(self.values, dtype or self.dtype, share))

    def index(self, shape: Sequence[int], size: int) -> Any:
        return in_backend(self.draw.backend, self.draw.rng.integers(0, size, shape))

    def case(self, name: str, detail: str, *args: Any, **keywords: Any) -> Case:
        described = f"{name}{detail}: {tuple(args[0].shape)} {', '.join(self.layouts)} {self.dtype}"
        return self.draw.case(described, contest(self.draw.backend, name, *args, **keywords))


def elementwise(draw: Draw) -> Case:
    make, name = _Operands(draw, 256 * MB), draw.choice([*_BINARY, *_BINARY[:4], "clamp", "astype", "astype"])
    shape = draw.shape(draw.nbytes // 2, draw.randint(1, 4))
    if name == "astype":
        source, target = draw.sample([make.dtype, "float32"], 2)
        return make.case(name, f" to {target}", make.array(shape, source), dtype_in(draw.backend, target))
    x, kind = make.array(shape), draw.choice(["array", "array", "broadcast", "number"])
    if name == "clamp":
        return make.case(name, "", x, -0.5, 1.25)
    if kind == "number":
        number = draw.choice([2, 0.5] + [0.1, 1e-4] * (name in _BINARY[:3]))
        return make.case(name, f" by {number}", x, number)
    dtype = "float32" if name in _BINARY[:4] and draw.chance(0.2) else ""
    y = make.array([1 if kind == "broadcast" and draw.chance(0.5) else size for size in shape], dtype)
    if name in ("add", "sub") and draw.chance(0.3):
        return make.case(name, f" with alpha and {tuple(y.shape)}", x, y, alpha=draw.choice([2, 0.1]))
    return make.case(name, f" with {tuple(y.shape)} {dtype}".rstrip(), x, y)


def reduction(draw: Draw) -> Case:
    make, name = _Operands(draw, 256 * MB), draw.choice(_REDUCTIONS)
    rank = 1 if name == "dot" else draw.randint(1, 4)
    shape = draw.shape(draw.nbytes // 2, rank)
    if name == "dot":
        return make.case(name, "", make.array(shape), make.array(shape))
    dims = tuple(sorted(draw.sample(range(rank), draw.choice([1, draw.randint(1, rank)]))))
    if name in ("var", "std"):  # which need two terms
        shape = with_size(shape, dims[0], max(shape[dims[0]], 2))
    return make.case(name, f" over {dims}", make.array(shape), dims)


def searching(draw: Draw) -> Case:
    make = _Operands(draw, 32 * MB)
    name = draw.choice(["topk", "topk", "argmax", "argmin", "matmul", "matmul", "nearest"])
    if name == "nearest":
        rows, length = draw.shape(draw.nbytes // 2, 2)
        count, k = draw.between(1, min(1000, 16 * MB // max(rows, length))), draw.between(1, min(rows, 100))
        x, queries = make.array([rows, length]), make.array([count, length])
        return make.case(name, f" {k} for {count} queries", x, queries, k)
    if name == "matmul":  # small enough for the libraries' half products
        rows, depth = draw.shape(min(draw.nbytes // 2, MB), 2)
        cols = draw.between(1, min(256, 16 * MB // (rows * depth), MB // rows))
        return make.case(name, f" by {cols} columns", make.array([rows, depth]), make.array([depth, cols]))
    shape, dtype = draw.shape(draw.nbytes // 2, draw.randint(1, 3)), draw.choice([make.dtype, "float32"])
    x, dim = make.array(shape, dtype), draw.randrange(len(shape))
    args = (draw.between(1, min(shape[dim], 1000)), dim) if name == "topk" else (dim,)
    return make.case(name, f" of {dtype} with {args}", x, *args)


def indexing(draw: Draw) -> Case:
    make, name, rank = _Operands(draw, 32 * MB), draw.choice(_INDEXING), draw.randint(1, 4)
    shape, dim = draw.shape(draw.nbytes // 2, rank), draw.randrange(rank)
    if name == "nonzero":
        share = draw.choice([0.001, 0.1, 0.5, 1])
        return make.case(name, f" of a share of {share}", make.array(shape, share=share))
    x, size = make.array(shape), math.prod(shape) if name == "put" else shape[dim]
    count = max(round(size * 2 ** draw.uniform(-5, 1)), 1)
    if name == "put":  # distinct places, since torch does not say which of several values wins
        index, adds = in_backend(draw.backend, draw.rng.permutation(size)[:count]), draw.chance(0.5)
        return make.case(name, f" of {len(index)}, adding {adds}", x, index, make.array([len(index)]), adds)
    moved = with_size(shape, dim, count)
    index = make.index([count] if name.startswith("index") else moved, size)
    rest = [] if name in ("index_select", "gather") else [2.0 if name == "index_fill" else make.array(moved)]
    return make.case(name, f" of {count} on {dim}", x, dim, index, *rest)
