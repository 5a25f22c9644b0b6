"""Transfers of arrays between files, and how each is divided into tiles that fit in memory."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from halfcat.core.shapes import Shape
from halfcat.files.stored import Stored

#: A tile of this size is still in the CPU's cache when it is written. Smaller ones cost more calls.
TILE_BYTES = 1 << 20
#: A tile that draws on many files grows to take this much of each, up to the limit below.
SHARE_BYTES = 256 << 10
LARGEST_TILE_BYTES = 16 << 20


class Span(NamedTuple):
    """A range of a stored array along the axis of a transfer."""

    array: Stored
    start: int
    length: int


class Side:
    """Stored arrays, none empty, that make up one array: each one's first section, each one's second, ..."""

    def __init__(self, arrays: Sequence[Stored], axis: int, sections: tuple[int, ...]) -> None:
        self.arrays, self.spans, before, total = arrays, [], 0, sum(sections)
        for section in sections if len(arrays) > 1 else (total,):
            for array in arrays:
                unit = array.shape[axis] // total
                self.spans.append(Span(array, before * unit, section * unit))
            before += section
        self._starts = list(accumulate([span.length for span in self.spans], initial=0))
        self.extent = self._starts[-1]

    def within(self, start: int, length: int) -> list[Span]:
        """The spans that make up a range of the axis, cut to fit."""
        if length == self.extent:
            return self.spans
        i, end, found = bisect_right(self._starts, start) - 1, start + length, []
        while start < end:
            span, stop = self.spans[i], min(self._starts[i + 1], end)
            found.append(Span(span.array, span.start + start - self._starts[i], stop - start))
            i, start = i + 1, stop
        return found


def _run(sizes: list[int], shape: Shape, axes: range) -> tuple[int, int]:
    """The adjacent elements of a tile if ``axes`` go from the inside out, and the axis that ends them."""
    run = 1
    for axis in axes:
        run *= sizes[axis]
        if sizes[axis] < shape[axis]:
            break
    return run, axis


def tile_shape(shape: Shape, count: int, *, both_orders: bool) -> Shape:
    """A block of at most ``count`` elements with long runs in row-major order, or in both orders."""
    if math.prod(shape) <= count:
        return shape
    orders = [range(len(shape))[::-1], range(len(shape))][: 1 + both_orders]
    sizes = [1] * len(shape)
    while True:
        _, axis = min(_run(sizes, shape, axes) for axes in orders)
        grown = min(2 * sizes[axis], shape[axis], count // (math.prod(sizes) // sizes[axis]))
        if grown <= sizes[axis]:
            return tuple(sizes)
        sizes[axis] = grown


class Transfer:
    """One array, joined from ``sources`` and cut into ``targets``. One of the two is a single array.

    Arrays are transposed where need be so that the targets, and with them the tiles, are row-major.
    """

    def __init__(
        self,
        key: str,
        sources: Sequence[Stored],
        targets: Sequence[Stored],
        axis: int,
        sections: Shape = (1,),
    ) -> None:
        sides = [
            [array if array.shape else array._replace(shape=(1,)) for array in side if array.nbytes]
            for side in (sources, targets)
        ]
        if any(target.fortran for target in targets):
            sides = [[array.transposed() for array in side] for side in sides]
            axis = len(sides[0][0].shape) - 1 - axis
        self.key, self.axis = key, axis
        self.sources, self.targets = (Side(side, axis, sections) for side in sides)
        first, self.element = sides[0][0], sides[1][0].element
        self.shape = (*first.shape[:axis], self.sources.extent, *first.shape[axis + 1 :])
        self.nbytes = math.prod(self.shape) * self.element.storage.itemsize
        elements = {array.element for array in sides[0]} | {self.element}
        self.converts = len(elements) > 1
        self.rounds = self.element.is_floating and any(e.name != self.element.name for e in elements)
        self.widest = max(element.storage.itemsize for element in elements)
        self.transposes = any(array.fortran for array in sides[0])
        files = max(map(len, sides)) if math.prod(self.shape[:axis]) > 1 else 1
        room = LARGEST_TILE_BYTES if self.transposes else max(TILE_BYTES, files * SHARE_BYTES)
        count = max(min(room, LARGEST_TILE_BYTES) // self.widest, 1)
        self.tile = tile_shape(self.shape, count, both_orders=self.transposes)

    def tiles(self) -> Iterator[tuple[Shape, Shape]]:
        """The corner and shape of each tile."""
        for corner in product(*map(range, (0,) * len(self.shape), self.shape, self.tile)):
            yield corner, tuple(map(min, self.tile, map(int.__sub__, self.shape, corner)))
