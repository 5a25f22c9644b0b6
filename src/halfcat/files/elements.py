"""The dtypes of stored arrays, and which of them a job may cast."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from halfcat.files.messages import argument

#: The bytes of each floating dtype that only ml_dtypes knows.
_ADDED_FLOATS = {
    "bfloat16": 2,
    **{f"float8_{layout}": 1 for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
CAST_TARGETS = ("float16", "bfloat16", "float32", "float64")
#: Two 4-bit floats in a byte, named and counted as torch does. They are moved and never cast.
FLOAT4_PAIR = "float4_e2m1fn_x2"


class Element(NamedTuple):
    """A dtype that can be named and copied without ml_dtypes, which is slow to import."""

    name: str
    storage: np.dtype  # raw bytes where NumPy lacks the dtype

    @property
    def is_floating(self) -> bool:
        return self.storage.kind == "f" or self.name in _ADDED_FLOATS

    @property
    def is_unlabelled(self) -> bool:
        """Whether a file says no more than the size, as a .npy file saved from bfloat16 does."""
        return self.name == f"V{self.storage.itemsize}"

    def numeric(self) -> np.dtype:
        """The dtype that reads the bytes as values."""
        if self.name in _ADDED_FLOATS:
            return np.dtype(getattr(import_module("ml_dtypes"), self.name))
        return self.storage

    def raw(self) -> np.dtype:
        """A dtype of the same size whose copies keep every bit."""
        return _raw(self.storage.itemsize)


@cache
def _raw(size: int) -> np.dtype:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def element_of(dtype: np.dtype) -> Element:
    """Both byte orders get one name."""
    return Element(str(dtype.newbyteorder("=")).lstrip("<>|"), dtype)


@cache
def element_named(name: str) -> Element:
    size = 1 if name == FLOAT4_PAIR else _ADDED_FLOATS.get(name)
    return Element(name, np.dtype(f"V{size}" if size else name).newbyteorder("<"))


def _chosen(dtype: Any, option: str, choices: tuple[str, ...]) -> Element | None:
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in choices:
        raise ValueError(f"{argument(option)} must be one of {', '.join(choices)}, not {name!r}")
    return element_named(name)


class Casting:
    """What ``dtype``, ``source_dtype`` and ``keep`` ask for."""

    def __init__(self, dtype: Any, source_dtype: Any, keep: Iterable[str] = ()) -> None:
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        self.target = _chosen(dtype, "dtype", CAST_TARGETS)
        self.source = _chosen(source_dtype, "source_dtype", tuple(_ADDED_FLOATS))

    def read_as(self, element: Element, owner: str) -> Element:
        if element.is_unlabelled and self.source:
            if self.source.storage != element.storage:
                raise ValueError(
                    f"{owner} has dtype {element.name}, which is not the size of {self.source.name}"
                )
            return self.source
        if element.is_unlabelled and self.target:
            raise ValueError(
                f"{owner} has dtype {element.name}, raw bytes, which cannot be cast until their type is "
                f"stated: add {argument('source_dtype', 'bfloat16')} if that is what was saved"
            )
        return element


def written_as(element: Element, target: Element | None) -> Element:
    """``target`` for a floating element, and otherwise the same in the machine's byte order."""
    if target and element.is_floating:
        return target
    native = element.storage.isnative
    return element if native else Element(element.name, element.storage.newbyteorder("="))


@cache
def _infinities(element: Element) -> list[np.ndarray]:
    """The bits of +inf as a signed integer, and of -inf as an unsigned one."""
    size = element.storage.itemsize
    infinities = np.array([np.inf, -np.inf], np.float32 if element.name == "bfloat16" else element.storage)
    bits = infinities.view(f"u{infinities.itemsize}") >> 8 * (infinities.itemsize - size)
    return [bits[0].astype(f"i{size}"), bits[1].astype(f"u{size}")]


def is_all_finite(raw: np.ndarray, element: Element) -> bool:
    """Two integer maxima, one for each sign: many times faster than ``np.isfinite`` in half precision."""
    return all(raw.view(bits.dtype).max(initial=0) < bits for bits in _infinities(element))
