"""What Python shares with the compiled ``observer``."""

from collections.abc import Callable
from ctypes import PYFUNCTYPE, Structure, c_int, c_int64, c_void_p, pythonapi

from halfcat.core.table import words
from halfcat.jit.unit import Unit

#: The kinds of work that a report tells apart.
JOIN, COPY, COLLATION, HALF_MATH, NUMPY_JOIN = range(5)
#: The ``limit`` of a Visit that Python makes, and is sure to end.
ANYWHERE = -1
UNIT = Unit("halfcat.kernels.observer", "observer_unit")


class Observer(Structure):
    """``enter`` is 0 while nothing is observed.

    It and ``leave`` are the addresses of Python functions. ``enter(kind, bytes)`` says whether halfcat may
    take a call, and ``leave(taken, nanoseconds)`` follows unless the call throws. Neither hears of the calls
    that are nested in another.
    """

    _fields_ = (
        *words("enter", "leave"),
        *words("key"),  # to the thread-local address of the outermost Visit
        *words("raise_deferred"),
        ("error", c_int64 * 3),
    )


class Visit(Structure):
    """One call that may be observed."""

    _fields_ = (
        *words("limit"),  # its own address: a call whose Visit is lower on the stack is nested in it
        *words("outer"),  # the Visit that it is nested in, or 0
        *words("started"),  # in nanoseconds, or 0 if it is not timed
        *words("allowed", "taken"),
    )


class WatchedLoop(Structure):
    """A ufunc's Loop whose ``entry`` has been moved here, so that its calls are observed."""

    _fields_ = (
        *words("loop", "entry"),
        # The first operand's size is this argument, or if `rank` is not 0, that many sizes that it points to.
        *words("sizes_at", "rank"),
    )


observer = Observer()


def link() -> dict[str, int]:
    from halfcat.jit import loader

    loader.publish("halfcat_observer", observer)
    functions = loader.link(UNIT)
    observer.raise_deferred = functions["raise_deferred"]
    return functions


def observe(enter: Callable[[int, int], int], leave: Callable[[int, int], int]) -> None:
    """Have these functions called from now on, until ``observer.enter`` is cleared."""
    from halfcat.jit import loader

    observer.key = PYFUNCTYPE(c_void_p)(("PyThread_tss_alloc", pythonapi))()
    PYFUNCTYPE(c_int, c_void_p)(("PyThread_tss_create", pythonapi))(observer.key)
    observer.leave, observer.enter = id(loader.keep_forever(leave)), id(loader.keep_forever(enter))
