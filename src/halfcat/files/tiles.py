"""One tile of a transfer: it is read, joined, cut and written."""

import math
from operator import sub
from typing import NamedTuple

import numpy as np

from halfcat.core.shapes import Shape
from halfcat.files.placement import replaced
from halfcat.files.scratch import ScratchBuffers, difference, refuse_overflow
from halfcat.files.stored import Stored
from halfcat.files.transfers import Side, Span, Transfer


class FileRegion(NamedTuple):
    """The part of a stored array from ``corner`` on, and its place in memory."""

    array: Stored
    corner: Shape
    values: np.ndarray


def _narrowed(values: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return values[(*(slice(None),) * axis, slice(start, stop))]


class Tile:
    def __init__(self, transfer: Transfer, corner: Shape, shape: Shape, buffers: ScratchBuffers) -> None:
        self.transfer, self.corner, self.shape, self.buffers = transfer, corner, shape, buffers
        self.values = np.ndarray(shape, transfer.element.raw(), buffers.main)

    def _region(self, span: Span, axis: int, values: np.ndarray) -> FileRegion:
        corner = tuple(map(sub, replaced(self.corner, axis, span.start), span.origin))
        return FileRegion(span.array, corner, values)

    def _in_place(self, side: Side) -> list[FileRegion] | None:
        """The side's regions as views of the tile, if these are dense and so need no copy in memory."""
        spans, axis = side.within(self.corner, self.shape), side.axis
        if len(spans) > 1 and math.prod(self.shape[:axis]) > 1:
            return None
        at = self.corner[axis]
        return [self._region(s, axis, _narrowed(self.values, axis, s.start - at, s.stop - at)) for s in spans]

    def _apart(self, side: Side) -> tuple[list[FileRegion], list[np.ndarray]]:
        """The side's regions in the spare buffer, and the views of them that make up the tile in order."""
        spans, axis = side.within(self.corner, self.shape), side.axis
        # Sections that lie side by side in a file are moved together, or every row would be a system call.
        together = side.interleaved and spans is side.spans
        zeros = (0,) * len(self.shape)
        moved = [Span(array, zeros, 0, array.shape[axis]) for array in side.arrays] if together else spans
        regions, at = [], 0
        for span in moved:
            shape = replaced(self.shape, axis, span.stop - span.start)
            values = np.ndarray(
                shape, self.values.dtype, self.buffers.spare, at, order="F" if span.array.fortran else "C"
            )
            regions.append(self._region(span, axis, values))
            at += values.nbytes
        if not together:
            return regions, [region.values for region in regions]
        held = {id(region.array): region.values for region in regions}
        return regions, [
            _narrowed(held[id(array)], axis, start - origin[axis], stop - origin[axis])
            for array, origin, start, stop in spans
        ]

    def _read(self, array: Stored, corner: Shape, values: np.ndarray) -> None:
        element = self.transfer.element
        if array.element == element:
            return array.read(corner, values)
        raw = np.ndarray(
            values.shape, array.element.raw(), self.buffers.uncast, order="F" if array.fortran else "C"
        )
        array.read(corner, raw)
        if self.buffers.cast(raw.ravel("K"), array.element, values.ravel("K"), element):
            refuse_overflow(self.transfer.key, array, raw, element)

    def _gather(self) -> None:
        sources = self.transfer.sources
        regions = None if self.transfer.transposes else self._in_place(sources)
        regions, pieces = (regions, []) if regions else self._apart(sources)
        for region in regions:
            self._read(*region)
        if pieces:
            self.buffers.join(pieces, sources.axis, self.values)

    def copy(self) -> None:
        self._gather()
        targets = self.transfer.targets
        regions = self._in_place(targets)
        if regions is None:
            regions, pieces = self._apart(targets)
            self.buffers.cut(self.values, targets.axis, pieces)
        for array, corner, values in regions:
            array.write(corner, values)

    def compare(self) -> None:
        """Compare the source with the target bit for bit, so that equal NaNs agree."""
        self._gather()
        ((first, corner, values),), _ = self._apart(self.transfer.targets)
        first.read(corner, values)
        if not np.array_equal(values.view(np.uint8), self.values.view(np.uint8)):
            raise difference(self.transfer.key, self.transfer.sources.arrays[0], first)
