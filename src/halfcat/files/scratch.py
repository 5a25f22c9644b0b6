"""The memory that a thread copies through, and the joins, cuts and checks that are made in it."""

from collections.abc import Iterable

import numpy as np

from halfcat.cuts import split
from halfcat.files.elements import first_overflow
from halfcat.files.stored import Stored
from halfcat.joins import cat


class ScratchBuffers:
    """Two buffers of ``room`` bytes. Copies use the kernels if ``use_kernels``, and otherwise NumPy."""

    def __init__(self, room: int, *, use_kernels: bool) -> None:
        self.main, self.spare = np.zeros((2, room + -room % 64), np.uint8)
        self.use_kernels = use_kernels

    def join(self, pieces: list[np.ndarray], axis: int, whole: np.ndarray) -> None:
        (cat if self.use_kernels else np.concatenate)(pieces, axis, out=whole)

    def cut(self, whole: np.ndarray, axis: int, pieces: list[np.ndarray]) -> None:
        sizes = [piece.shape[axis] for piece in pieces]
        if self.use_kernels:
            split(whole, sizes, axis, out=pieces)
        else:
            before, at = (slice(None),) * axis, 0
            for piece, size in zip(pieces, sizes, strict=True):
                piece[...] = whole[(*before, slice(at, at := at + size))]


def castable(pieces: list[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
    """Cast the pieces that a join would refuse: in some releases of ml_dtypes, its types to float16."""
    refused = {own for own in {x.dtype for x in pieces} if not np.can_cast(own, dtype, "same_kind")}
    return [x.astype(dtype) if x.dtype in refused else x for x in pieces] if refused else pieces


def refuse_overflow(key: str, sources: Iterable[tuple[Stored, np.ndarray]], dtype: np.dtype) -> None:
    for array, values in sources:
        if (value := first_overflow(values, values.astype(dtype))) is not None:
            raise OverflowError(
                f"{array.label(key)} holds {value:g}, which would be infinite in {dtype.name}"
            )


def difference(key: str, copy: Stored, first: Stored) -> ValueError:
    return ValueError(f"{copy.label(key)} differs from that in {first.file.name}, which it should repeat")
