"""The memory that a thread copies through, and the joins, cuts and checks that are made in it."""

import numpy as np

from halfcat.cuts import split
from halfcat.files.elements import Element, is_all_finite
from halfcat.files.stored import Stored
from halfcat.joins import cat
from halfcat.ops.convert import convert


class ScratchBuffers:
    """Buffers of ``room`` bytes. Copies of ``kernel_bytes`` or more use the kernels, and others NumPy."""

    def __init__(self, room: int, kernel_bytes: float) -> None:
        self.main, self.spare, self.uncast = np.zeros((3, room + -room % 64), np.uint8)
        self.kernel_bytes = kernel_bytes

    def join(self, pieces: list[np.ndarray], axis: int, whole: np.ndarray) -> None:
        (cat if whole.nbytes >= self.kernel_bytes else np.concatenate)(pieces, axis, out=whole)

    def cast(self, raw: np.ndarray, source: Element, result: np.ndarray, target: Element) -> bool:
        """Between raw vectors. Returns whether a value may have become infinite."""
        # The kernels load in much less time than ml_dtypes.
        is_worth = result.nbytes >= self.kernel_bytes or "bfloat16" in (source.name, target.name)
        is_native = source.storage.isnative and target.storage.isnative
        if not (is_worth and is_native and convert(raw, source.name, result, target.name)):
            np.copyto(result.view(target.numeric()), raw.view(source.numeric()), "unsafe")
        return target.is_floating and source.name != target.name and not is_all_finite(result, target)

    def cut(self, whole: np.ndarray, axis: int, pieces: list[np.ndarray]) -> None:
        if whole.nbytes >= self.kernel_bytes:
            split(whole, [piece.shape[axis] for piece in pieces], axis, out=pieces)
        else:
            before, at = (slice(None),) * axis, 0
            for piece in pieces:
                piece[...] = whole[(*before, slice(at, at := at + piece.shape[axis]))]


def refuse_overflow(key: str, array: Stored, raw: np.ndarray, target: Element) -> None:
    values = raw.view(array.element.numeric())
    if (lost := values[np.isinf(values.astype(target.numeric())) & np.isfinite(values)]).size:
        raise OverflowError(
            f"{array.label(key)} holds {lost[0].item():g}, which would be infinite in {target.name}"
        )


def difference(key: str, copy: Stored, first: Stored) -> ValueError:
    return ValueError(f"{copy.label(key)} differs from that in {first.file.name}, which it should repeat")
