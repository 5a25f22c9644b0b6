"""Draws backends, sizes, shapes and memory layouts, and makes arrays of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

from halfcat.bench.inputs import BACKENDS, filled, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest, wall_clock
from halfcat.bench.workloads import KB, MB
from halfcat.core.shapes import Shape

#: Ranges of bytes, and how many cases in a hundred lie in each.
SIZES = {(100, 16 * KB): 8, (16 * KB, 32 * MB): 85, (32 * MB, 256 * MB): 6.5, (256 * MB, 2048 * MB): 0.5}
QUICK_BYTES = 4 * MB
DTYPES = ("float16",) * 4 + ("bfloat16", "uint8", "bool", "int16", "int32", "float32", "int64", "float64")
CASTS = (
    *(("float32", "float16"), ("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "float32")),
    *(("uint8", "float16"), ("float64", "float16"), ("float64", "float32"), ("int32", "int64")),
)
_LAYOUTS = (
    ("contiguous",) * 5 + ("permuted",) * 2 + ("sliced", "stepped", "unaligned", "broadcast", "reversed")
)


class Layout(NamedTuple):
    name: str
    order: list[int]  # of the axes in memory if they are permuted; otherwise the first is the one affected
    step: int


ROW_MAJOR = Layout("contiguous", [0], 1)


class Draw(Random):
    """The choices of one case, which has one backend and about ``nbytes`` of input."""

    def __init__(self, seed: str, *, quick: bool) -> None:
        super().__init__(seed)
        self.backend = self.choice(BACKENDS)
        self.library = torch if self.backend == "torch" else np
        low, high = self.choices(list(SIZES), list(SIZES.values()))[0]
        self.nbytes = self.between(*((min(low, 16 * KB), min(high, QUICK_BYTES)) if quick else (low, high)))
        self.rng = np.random.default_rng(self.getrandbits(64))

    def chance(self, share: float) -> bool:
        return self.random() < share

    def between(self, low: float, high: float) -> int:
        """Uniform on a log scale."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(high, low)))))

    def shape(self, elements: int, rank: int) -> list[int]:
        sizes: list[int] = []
        for _ in range(rank - 1):
            sizes.append(self.between(1, math.sqrt(elements / math.prod(sizes))))
        sizes.append(max(elements // math.prod(sizes), 1))
        self.shuffle(sizes)
        return sizes

    def count(self, elements: int) -> int:
        """A number of inputs or pieces."""
        return self.between(1, min(elements // 2, self.choices([4, 16, 300, 100_000], [3, 3, 3, 1])[0]))

    def extents(self, count: int, usual: int) -> list[int]:
        """Equal ones, uneven ones, or one that is nearly all."""
        manner = self.choice(["equal", "equal", "uneven", "skewed"])
        if manner == "skewed":
            extents = [usual * count - count + 1] + [1] * (count - 1)
            self.shuffle(extents)
            return extents
        return [usual if manner == "equal" else self.randint(1, 2 * usual) for _ in range(count)]

    def layout(self, rank: int, *, writable: bool = False) -> Layout:
        name = self.choice(_LAYOUTS)
        impossible = (name == "reversed" and self.backend == "torch") or (name == "broadcast" and writable)
        if impossible or (name == "permuted" and rank == 1) or (name == "stepped" and self.nbytes > 256 * MB):
            name = "contiguous"
        return Layout(name, self.sample(range(rank), rank), self.choice([2, 2, 3, 4, 7]))

    def array(self, shape: Sequence[int], layout: Layout, values: Callable[[Shape], np.ndarray]) -> Any:
        name, order, step = layout
        if name == "permuted":
            stored = in_backend(self.backend, values(tuple(shape[d] for d in order)))
            return self.library.moveaxis(stored, tuple(range(len(order))), tuple(order))
        if name == "unaligned":
            return in_backend(self.backend, values((math.prod(shape) + 1,)))[1:].reshape(shape)
        axis, size = order[0], shape[order[0]]
        room, part = {
            "sliced": (size + 3, slice(1, size + 1)),
            "stepped": (size * step, slice(None, None, step)),
            "reversed": (size, slice(None, None, -1)),
            "broadcast": (1, None),
        }.get(name, (size, None))
        stored = in_backend(self.backend, values((*shape[:axis], room, *shape[axis + 1 :])))
        if name == "broadcast":
            return self.library.broadcast_to(stored, shape)
        return stored if part is None else stored[(*[slice(None)] * axis, part)]

    def filled(self, shape: Sequence[int], layout: Layout, dtype: str, salt: int = 0) -> Any:
        return self.array(shape, layout, partial(filled, dtype=dtype, salt=salt))

    def case(self, name: str, *contests: Contest) -> Case:
        """Several contests are one whose sizes change on every call."""
        if len(contests) == 1:
            return Case("", name, self.nbytes, [*contests])
        peers = {key: _in_turn([each.peers[key] for each in contests]) for key in contests[0].peers}
        contest = Contest(self.backend, _in_turn([each.ours for each in contests]), peers, contests[0].agree)
        return Case(
            "",
            f"{name}, changing sizes",
            self.nbytes,
            [contest],
            clock=lambda call, repeats: wall_clock(call, repeats) / len(contests),
        )


def _in_turn(calls: list[Call]) -> Call:
    def call() -> Any:
        for each in calls[:-1]:
            each()
        return calls[-1]()

    return call


def with_size(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]
