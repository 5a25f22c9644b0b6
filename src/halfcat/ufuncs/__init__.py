"""Replaces NumPy's inner loops for float16 and bfloat16 with fast ones that give the same results."""

import sys

from halfcat.core.table import BFLOAT16, FLOAT16, KIND_NAMES
from halfcat.switch import lock
from halfcat.ufuncs.loops import Replacement, replacements

__all__ = ["count_elements", "element_counts", "install", "uninstall"]

_installed: dict[int, list[Replacement]] = {}


def install() -> None:
    """Replace the loops of float16, and of bfloat16 if ml_dtypes has been imported."""
    with lock:
        for kind in (FLOAT16, BFLOAT16) if "ml_dtypes" in sys.modules else (FLOAT16,):
            if kind not in _installed:
                _installed[kind] = replacements(kind)
                for replacement in _installed[kind]:
                    replacement.slot.write(replacement.trampoline)


def uninstall() -> None:
    """Give NumPy its own loops back."""
    with lock:
        while _installed:
            for replacement in _installed.popitem()[1]:
                replacement.slot.write(replacement.slot.original)


def count_elements(counting: bool) -> None:
    """Start counting from 0, or stop."""
    for replacements_ in _installed.values():
        for replacement in replacements_:
            replacement.loop.counting, replacement.loop.elements = counting, 0


def element_counts() -> dict[tuple[str, str], int]:
    """How many elements halfcat's loops have taken, by dtype and function. For products, multiplications."""
    return {
        (KIND_NAMES[kind], replacement.name): replacement.loop.elements
        for kind, replacements_ in _installed.items()
        for replacement in replacements_
        if replacement.loop.elements
    }
