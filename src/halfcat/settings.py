"""The process-wide options, from the environment and from ``options``."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import index

AUTOMATIC = -1


class Settings(ctypes.Structure):
    """The values in force. Compiled code reads this struct in place."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("threads", "delegate", "cache_bytes", "wait"))


_RANGES = {"threads": (1, 256), "delegate": (0, 1), "cache_bytes": (0, 2**62), "wait": (0, 1)}


def _checked(name: str, value: int, label: str) -> int:
    low, high = _RANGES[name]
    if not low <= value <= high:
        raise ValueError(f"{label} must be from {low} to {high}, not {value}")
    return value


def _from_environment() -> dict[str, int]:
    values = {"threads": AUTOMATIC, "delegate": 1, "cache_bytes": AUTOMATIC, "wait": 0}
    for name in values:
        variable = f"HALFCAT_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{variable} must be a whole number, not {text!r}")
            values[name] = _checked(name, int(text), variable)
    return values


current = Settings()
#: Called after every change, by the layers that keep state derived from the settings.
listeners: list[Callable[[], None]] = []

# One layer for each open `with` block, so that blocks in different threads may end in any order.
_layers: dict[object, dict[str, int]] = {None: _from_environment()}
_lock = threading.RLock()


def _apply() -> None:
    with _lock:
        merged = {name: value for layer in list(_layers.values()) for name, value in layer.items()}
        for name, value in merged.items():
            setattr(current, name, value)
        for listener in listeners:
            listener()


@contextmanager
def options(
    *,
    threads: int | None = None,
    delegate: bool | None = None,
    cache_bytes: int | None = None,
    wait: bool | None = None,
) -> Iterator[None]:
    """Change how halfcat works, in the whole process, inside a ``with`` block. Results stay the same.

    ``threads`` is the most threads that one call uses. ``delegate=False`` keeps calls on the kernels
    even where NumPy or torch is as fast. ``cache_bytes`` bounds the freed memory that is kept for reuse.
    ``wait=True`` makes a call wait for its kernel to be compiled, as ``delegate=False`` does.

    >>> with hc.options(threads=1, cache_bytes=0):
    ...     hc.cat([np.ones(2), np.zeros(1)])
    array([1., 1., 0.])
    """
    given = {"threads": threads, "delegate": delegate, "cache_bytes": cache_bytes, "wait": wait}
    key = object()
    _layers[key] = {
        name: _checked(name, index(value), name) for name, value in given.items() if value is not None
    }
    try:
        _apply()
        yield
    finally:
        del _layers[key]
        _apply()


def hold_across_fork(lock: threading.RLock) -> None:
    """Make a fork wait for ``lock``, so that no child inherits it from a thread that is gone."""
    if os.name == "posix":
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


hold_across_fork(_lock)
_apply()
