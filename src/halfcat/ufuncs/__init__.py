"""Replaces NumPy's inner loops for float16 and bfloat16 with fast ones that give the same results."""

import sys
import threading
from functools import partial

from halfcat import dispatch
from halfcat.core.status import COMPILING, OK
from halfcat.core.table import BFLOAT16, FLOAT16, KIND_NAMES
from halfcat.switch import lock
from halfcat.ufuncs.loops import Replacement, replacements, units

__all__ = ["count_elements", "element_counts", "install", "uninstall"]

# Each is by half type.
_wanted: set[int] = set()
_installed: dict[int, list[Replacement]] = {}
_waiting: dict[int, threading.Thread] = {}


def _load(kind: int, wait: bool) -> int:
    status = dispatch.load(partial(units, kind), partial(replacements, kind), wait)
    with lock:
        if status == OK and kind in _wanted and kind not in _installed:
            _installed[kind] = replacements(kind)
            for replacement in _installed[kind]:
                replacement.slot.write(replacement.trampoline)
    return status


def install() -> None:
    """Replace the loops of float16, and of bfloat16 if ml_dtypes has been imported.

    If the code is not compiled yet, a thread waits for it, and NumPy keeps its own loops meanwhile.
    """
    for kind in (FLOAT16, BFLOAT16) if hasattr(sys.modules.get("ml_dtypes"), "bfloat16") else (FLOAT16,):
        _wanted.add(kind)
        is_awaited = kind in _waiting and _waiting[kind].is_alive()
        if _load(kind, dispatch.should_wait()) == COMPILING and not is_awaited:
            _waiting[kind] = threading.Thread(target=_load, args=(kind, True), name="halfcat", daemon=True)
            _waiting[kind].start()


def uninstall() -> None:
    """Give NumPy its own loops back."""
    with lock:
        _wanted.clear()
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
