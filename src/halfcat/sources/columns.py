"""``Column``: one array of a batch, and how NumPy or torch makes it. The kernels give the same."""

import ctypes
import math
import sys
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from halfcat.backends import backend_of_dtype
from halfcat.kernels.gather.state import (
    BOUNDS,
    LABELS,
    LONGEST,
    MASK,
    PADDED,
    POSITIONS,
    ROWS,
    VALUES,
)
from halfcat.padding import pad_stack
from halfcat.sources.mapped import address_and_strides
from halfcat.sources.rows import RowMap, cast


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def positions_of(lengths: np.ndarray) -> np.ndarray:
    """Of each value within its row, when the rows are laid end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def from_lengths(role: int, lengths: np.ndarray, side: str = "right", multiple: int = 1) -> Any:
    """A column that depends on nothing but the rows' lengths."""
    if role == POSITIONS:
        return positions_of(lengths)[None].copy()
    if role == BOUNDS:
        return offsets_of(lengths[lengths > 0]).astype(np.int32)
    longest = int(lengths.max(initial=0))
    if role == LONGEST:
        return longest
    places = np.arange(longest + -longest % multiple)
    return ((places[::-1] if side == "left" else places) < lengths[:, None]).astype(np.int64)


def packed(role: int, values: Any, lengths: np.ndarray, fill: Any) -> Any:
    """The PACKED or LABELS column of rows that lie end to end in ``values``, which it takes over."""
    if role == LABELS:
        values[offsets_of(lengths[lengths > 0])[:-1]] = fill
    return values[None]


def fill_bytes(fill: Any, dtype: Any) -> bytes:
    """One element of padding, or ``pad_stack``'s error if ``dtype`` cannot hold it."""
    row = sys.modules[backend_of_dtype(dtype).name].zeros(1, dtype=dtype, device="cpu")
    padded = pad_stack([row[:0], row], fill=fill)
    return ctypes.string_at(address_and_strides(padded)[0], dtype.itemsize)


#: The roles that ``from_lengths`` knows.
LENGTH_ROLES = (MASK, POSITIONS, BOUNDS, LONGEST)


class Column(NamedTuple):
    """With ``offsets``, row ``i`` is ragged, and spans the rows of ``source`` from ``offsets[i]`` on."""

    source: RowMap
    offsets: np.ndarray | None
    role: int
    dtype: Any  # of the result, in the source's library
    fill: Any = None
    side: Literal["left", "right"] = "right"
    multiple: int = 1

    @property
    def extent(self) -> int:
        """The number of rows."""
        return int(self.source.starts[-1]) if self.offsets is None else len(self.offsets) - 1

    @property
    def row_bytes(self) -> float:
        """What an average row adds to the result, without padding."""
        nbytes = math.prod(self.source.row_shape) * self.dtype.itemsize if self.role < BOUNDS else 0
        return (
            nbytes
            if self.offsets is None
            else nbytes * int(self.offsets[-1] - self.offsets[0]) / (self.extent or 1)
        )

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        if self.offsets is None:
            return np.full(len(rows), self.source.row_shape[0])
        return self.offsets[rows + 1] - self.offsets[rows]

    def read(self, rows: np.ndarray) -> Any:
        """The column for rows that are in range: row-major, and of NumPy or of the source's library."""
        if self.role == ROWS:
            return cast(self.source.select(rows), self.dtype)
        lengths = self.lengths(rows)
        if self.role in LENGTH_ROLES:
            return from_lengths(self.role, lengths, self.side, self.multiple)
        if self.offsets is None:
            values = self.source.select(rows).reshape(lengths.sum(), *self.source.row_shape[1:])
        else:
            values = self.source.select(np.repeat(self.offsets[rows], lengths) + positions_of(lengths))
        values = cast(values, self.dtype)
        if self.role == VALUES:
            return values
        if self.role == PADDED:
            sequences = [values[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]
            return pad_stack(sequences, fill=self.fill, side=self.side, multiple=self.multiple)
        return packed(self.role, values, lengths, self.fill)
