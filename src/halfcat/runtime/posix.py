"""Compiled: clocks, and what the operating system's scheduler can say and do about a thread."""

import sys
from ctypes import c_int32, c_int64
from time import CLOCK_MONOTONIC
from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, on_stack, primitive
from halfcat.jit.system import extern

MICROSECOND, MILLISECOND, SECOND = 10**3, 10**6, 10**9


def linux_only(name: str) -> Any:
    """A C function that returns an int. On other systems it does nothing and fails."""
    return extern(name, 32) if sys.platform == "linux" else primitive(lambda *_: WORD(-1))


new_timespec, new_clock = on_stack(c_int64, 2), on_stack(c_int32)
clock_gettime, nanosleep, sched_yield = (
    extern("clock_gettime", 32),
    extern("nanosleep"),
    extern("sched_yield"),
)
pthread_self, get_cpu_clock = extern("pthread_self"), linux_only("pthread_getcpuclockid")
#: ``(function, argument)``: the pthread_t of a new detached thread, or -1. It needs no GIL.
start_thread = extern("PyThread_start_new_thread")


@compiled
def read_clock(clock: int) -> int:
    """In nanoseconds, or 0 on failure."""
    time = new_timespec()
    return 0 if clock_gettime(clock, time) else time[0] * SECOND + time[1]


@compiled
def now() -> int:
    return read_clock(CLOCK_MONOTONIC)


@compiled
def sleep(nanoseconds: int) -> None:
    time = new_timespec()
    time[0], time[1] = nanoseconds // SECOND, nanoseconds % SECOND
    nanosleep(time, 0)


@compiled
def is_on_core(thread: int) -> bool:
    """Whether a thread is running at this moment: only then does its CPU clock advance between two reads."""
    clock = new_clock()
    return get_cpu_clock(thread, clock) == 0 and read_clock(clock[0]) < read_clock(clock[0])
