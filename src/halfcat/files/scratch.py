"""The memory that a thread copies through, and the joins, cuts and checks that are made in it."""

from collections.abc import Iterable

import numpy as np

from halfcat.cuts import split
from halfcat.files.elements import first_overflow
from halfcat.files.stored import Stored
from halfcat.joins import cat


class ScratchBuffers:
    """Two buffers of ``room`` bytes. Copies of ``kernel_bytes`` or more use the kernels, and others NumPy."""

    def __init__(self, room: int, kernel_bytes: float) -> None:
        self.main, self.spare = np.zeros((2, room + -room % 64), np.uint8)
        self.kernel_bytes = kernel_bytes

    def join(self, pieces: list[np.ndarray], axis: int, whole: np.ndarray) -> None:
        (cat if whole.nbytes >= self.kernel_bytes else np.concatenate)(pieces, axis, out=whole)

    def cast(self, pieces: list[np.ndarray], axis: int, whole: np.ndarray) -> None:
        """A join of pieces that may have other dtypes than ``whole``."""
        # Some releases of ml_dtypes let no join cast from one of their types to float16.
        refused = {own for own in {x.dtype for x in pieces} if not np.can_cast(own, whole.dtype, "same_kind")}
        self.join([x.astype(whole.dtype) if x.dtype in refused else x for x in pieces], axis, whole)

    def cut(self, whole: np.ndarray, axis: int, pieces: list[np.ndarray]) -> None:
        if whole.nbytes >= self.kernel_bytes:
            split(whole, [piece.shape[axis] for piece in pieces], axis, out=pieces)
        else:
            before, at = (slice(None),) * axis, 0
            for piece in pieces:
                piece[...] = whole[(*before, slice(at, at := at + piece.shape[axis]))]


def refuse_overflow(key: str, sources: Iterable[tuple[Stored, np.ndarray]], dtype: np.dtype) -> None:
    for array, values in sources:
        if (value := first_overflow(values, values.astype(dtype))) is not None:
            raise OverflowError(
                f"{array.label(key)} holds {value:g}, which would be infinite in {dtype.name}"
            )


def difference(key: str, copy: Stored, first: Stored) -> ValueError:
    return ValueError(f"{copy.label(key)} differs from that in {first.file.name}, which it should repeat")
