"""Which part of a whole tensor each of its stored arrays holds."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add, sub
from typing import Any, NamedTuple

from halfcat.core.shapes import Shape
from halfcat.errors import ShapeError

#: For each array, the start and length of each range of an axis that it holds, in the array's own order.
Shares = Sequence[Sequence[tuple[int, int]]]


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


class Box(NamedTuple):
    """The part of the whole from ``start`` to ``stop``, held by the array at position ``array``."""

    array: int
    origin: Shape  # an element's index in the whole, minus its index in the array
    start: Shape
    stop: Shape

    def in_array(self) -> tuple[slice, ...]:
        return tuple(map(slice, map(sub, self.start, self.origin), map(sub, self.stop, self.origin)))

    def in_whole(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))


class Strip(NamedTuple):
    """Boxes that follow one another along ``axis`` and agree on the other axes, as in a ``cat``."""

    axis: int
    boxes: list[Box]

    def in_whole(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.boxes[0].start, self.boxes[-1].stop))


@dataclass
class Placement:
    """Strips that cover the whole once, and further boxes, each paired with the one that it repeats."""

    shape: Shape  # (1,) for a scalar
    strips: list[Strip]
    repeats: list[tuple[Box, Box]]

    @cached_property
    def indices(self) -> list[tuple[int, Any, list[tuple[int, Any]]]]:
        """For each strip: its axis, its index in the whole, and each box's array and index in that."""
        return [
            (strip.axis, strip.in_whole(), [(box.array, box.in_array()) for box in strip.boxes])
            for strip in self.strips
        ]


def along(shape: Shape, axis: int, shares: Shares) -> Placement:
    """Arrays that divide one axis. Two ranges that start at the same place must be equal."""
    zeros, firsts, repeats = (0,) * len(shape), dict[int, Box](), []
    for array, ranges in enumerate(shares if 0 not in shape else ()):
        at = 0
        for start, length in ranges:
            if length:
                corner = replaced(zeros, axis, start)
                origin = replaced(zeros, axis, start - at) if at else corner
                box = Box(array, origin, corner, replaced(shape, axis, start + length))
                if (first := firsts.setdefault(start, box)) is not box:
                    repeats.append((first, box))
                at += length
    boxes = [firsts[start] for start in sorted(firsts)]
    return Placement(shape, [Strip(axis, boxes)] if boxes else [], repeats)


def replicated(shape: Shape, copies: int) -> Placement:
    """Arrays that each hold the whole."""
    shape = shape or (1,)
    return along(shape, 0, [[(0, shape[0])]] * copies)


def _bands(boxes: list[Box], shape: Shape, axis: int, owner: str) -> list[list[Box]]:
    """Cut boxes that agree on the earlier axes at each other's edges on ``axis``, and group the pieces."""
    edges = sorted({0, shape[axis], *(corner[axis] for box in boxes for corner in (box.start, box.stop))})
    bands: list[list[Box]] = [[] for _ in edges[1:]]
    for array, origin, start, stop in boxes:
        for i in range(bisect_left(edges, start[axis]), bisect_left(edges, stop[axis])):
            corners = replaced(start, axis, edges[i]), replaced(stop, axis, edges[i + 1])
            bands[i].append(Box(array, origin, *corners))
    if [] in bands:
        i = bands.index([])
        ranges = [
            *(f"{boxes[0].start[k]}:{boxes[0].stop[k]}" for k in range(axis)),
            f"{edges[i]}:{edges[i + 1]}",
        ]
        raise ShapeError(f"no input holds [{', '.join(ranges)}] of {owner}: a rank's file is missing")
    return bands


def at_offsets(shapes: Sequence[Shape], offsets: Sequence[Shape], owner: str) -> Placement:
    """Arrays that start at ``offsets`` in the smallest whole that holds them. A gap is an error."""
    stops = [tuple(map(add, start, shape)) for start, shape in zip(offsets, shapes, strict=True)]
    shape = tuple(map(max, zip(*stops, strict=True)))
    if not shape or 0 in shape:
        return replicated(shape, len(shapes))
    boxes = [Box(i, start, start, stops[i]) for i, start in enumerate(offsets) if 0 not in shapes[i]]
    divided = (k for box in boxes for k, size in enumerate(shapes[box.array]) if size != shape[k])
    last, groups = max(divided, default=0), [boxes]
    for axis in range(last):
        groups = [band for group in groups for band in _bands(group, shape, axis, owner)]
    placement = Placement(shape, [], [])
    for bands in (_bands(group, shape, last, owner) for group in groups):
        placement.strips.append(Strip(last, [band[0] for band in bands]))
        placement.repeats += [(first, copy) for first, *copies in bands for copy in copies]
    return placement
