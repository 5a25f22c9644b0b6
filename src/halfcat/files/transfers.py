"""Transfers of large tensors between files, and how each is divided into tiles that fit in memory."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, product, zip_longest
from operator import sub
from typing import NamedTuple

from halfcat.core.shapes import Shape
from halfcat.files.job import Step
from halfcat.files.placement import Box, Strip
from halfcat.files.stored import Stored

#: A tile of this size is still in the last-level cache when it is written. With smaller ones, the threads
#: queue for the GIL after each call.
TILE_BYTES = 4 << 20
#: A tile that draws on many files grows to take this much of each, up to the limit below.
SHARE_BYTES = 256 << 10
LARGEST_TILE_BYTES = 16 << 20


class Span(NamedTuple):
    """A range of the whole along the axis of a strip, and the array that holds it."""

    array: Stored
    origin: Shape  # as in a Box
    start: int
    stop: int


class Side:
    """The sources or the targets of a transfer: a strip, with its axes reversed if ``transposed``."""

    def __init__(self, arrays: Sequence[Stored], strip: Strip, *, transposed: bool) -> None:
        (axis, boxes), order = strip, slice(None, None, -1 if transposed else 1)
        held = {
            box.array: arrays[box.array].transposed() if transposed else arrays[box.array] for box in boxes
        }
        self.arrays = list(held.values())
        self.spans = [
            Span(held[box.array], box.origin[order], box.start[axis], box.stop[axis]) for box in boxes
        ]
        self.start, self.stop = boxes[0].start[order], boxes[-1].stop[order]
        self.axis = len(self.start) - 1 - axis if transposed else axis
        self._starts = [span.start for span in self.spans]
        #: Whether the arrays have several sections each, and the strip takes in all of them.
        self.interleaved = len(boxes) > len(held) and self.stop[self.axis] - self.start[self.axis] == sum(
            array.shape[self.axis] for array in self.arrays
        )

    def within(self, corner: Shape, shape: Shape) -> list[Span]:
        """The spans that make up a tile, cut to fit."""
        start, stop = corner[self.axis], corner[self.axis] + shape[self.axis]
        if (start, stop) == (self.start[self.axis], self.stop[self.axis]):
            return self.spans
        i, found = bisect_right(self._starts, start) - 1, []
        while start < stop:
            span = self.spans[i]
            found.append(Span(span.array, span.origin, start, start := min(span.stop, stop)))
            i += 1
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
    """The part of a tensor that lies in both a strip of ``sources`` and a strip of ``targets``.

    Arrays are transposed where need be so that the targets, and with them the tiles, are row-major.
    """

    def __init__(
        self, key: str, sources: Sequence[Stored], joined: Strip, targets: Sequence[Stored], cut: Strip
    ) -> None:
        transposed = any(targets[box.array].fortran for box in cut.boxes)
        self.key = key
        self.sources = Side(sources, joined, transposed=transposed)
        self.targets = Side(targets, cut, transposed=transposed)
        self.start = tuple(map(max, self.sources.start, self.targets.start))
        self.stop = tuple(map(max, self.start, map(min, self.sources.stop, self.targets.stop)))
        shape, self.element = tuple(map(sub, self.stop, self.start)), self.targets.arrays[0].element
        self.nbytes = math.prod(shape) * self.element.storage.itemsize
        self.widest = max(
            array.element.storage.itemsize for array in (*self.sources.arrays, self.targets.arrays[0])
        )
        self.transposes = any(array.fortran for array in self.sources.arrays)
        sides = self.sources, self.targets
        files = max(len(side.arrays) if math.prod(shape[: side.axis]) > 1 else 1 for side in sides)
        room = LARGEST_TILE_BYTES if self.transposes else max(TILE_BYTES, files * SHARE_BYTES)
        count = max(min(room, LARGEST_TILE_BYTES) // self.widest, 1)
        self.tile = tile_shape(shape, count, both_orders=self.transposes)

    def tiles(self) -> Iterator[tuple[Shape, Shape]]:
        """The corner and shape of each tile."""
        for corner in product(*map(range, self.start, self.stop, self.tile)):
            yield corner, tuple(map(min, self.tile, map(sub, self.stop, corner)))


def _alone(box: Box) -> Strip:
    return Strip(0, [box])


def comparisons(step: Step) -> list[Transfer]:
    """From each repeated part of the sources to the part that it repeats."""
    sources = step.sources
    return [
        Transfer(step.key, sources, _alone(copy), sources, _alone(first))
        for first, copy in step.joined.repeats
    ]


def copies(step: Step) -> list[Transfer]:
    cuts = [*step.cut.strips, *(_alone(copy) for _, copy in step.cut.repeats)]
    found = (
        Transfer(step.key, step.sources, joined, step.targets, cut)
        for cut in cuts
        for joined in step.joined.strips
    )
    return [transfer for transfer in found if transfer.nbytes]


class Workload:
    """The transfers of some steps. They are made again when needed: a model may have 100,000 tensors."""

    def __init__(self, steps: Sequence[Step], transfers_of: Callable[[Step], list[Transfer]]) -> None:
        self._steps, self._transfers_of = steps, transfers_of
        self.nbytes = self.arrays = self.tile_bytes = 0
        for transfer in self:
            self.nbytes += transfer.nbytes
            self.arrays += len(transfer.sources.arrays) + len(transfer.targets.arrays)
            self.tile_bytes = max(self.tile_bytes, math.prod(transfer.tile) * transfer.widest)

    def __iter__(self) -> Iterator[Transfer]:
        return chain.from_iterable(map(self._transfers_of, self._steps))

    def tiles(self, files: int) -> Iterator[tuple[Transfer, Shape, Shape]]:
        """Each tile's transfer, corner and shape, from up to that many output files in turn."""
        groups = [list(steps) for _, steps in groupby(self._steps, lambda step: step.targets[0].file)]

        def lane(first: int) -> Iterator[tuple[Transfer, Shape, Shape]]:
            for step in chain.from_iterable(groups[first::files]):
                yield from ((own, *tile) for own in self._transfers_of(step) for tile in own.tiles())

        return filter(None, chain.from_iterable(zip_longest(*map(lane, range(files)))))
