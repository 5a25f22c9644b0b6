"""Loads the compiled threads and memory pool, and decides how many threads and how much memory to use."""

import ctypes
import os
import sys

from halfcat import settings
from halfcat.jit.unit import Unit
from halfcat.runtime import limits, state, torch_probe

#: What ``start`` links.
UNITS = (Unit("halfcat.runtime.pool", "pool_unit"), Unit("halfcat.runtime.threads", "threads_unit"))

#: The share of the memory that may be kept for reuse. Until it goes back, other libraries cannot have it.
KEPT_SHARE = 1 / 4

team, openmp, pool = state.Team(), state.OpenMP(), state.Pool()
#: The addresses of the core's C functions, by name. Empty until ``start``.
core: dict[str, int] = {}

_forked = False


def _follow_settings() -> None:
    limit = settings.current.cache_bytes
    pool.limit = int(limits.memory() * KEPT_SHARE) if limit == settings.AUTOMATIC else limit
    _trim(pool.limit)
    _set_thread_limit()


def _trim(limit: int) -> None:
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(core["trim"])(limit)


def empty_cache() -> None:
    """Give the memory that is kept for reuse back to the operating system. Live results are untouched."""
    if core:
        _trim(0)


def _after_fork() -> None:
    global _forked
    _forked = True
    team.size = team.busy[0] = team.slots[0] = openmp.pool_offset = 0
    _set_thread_limit()
    empty_cache()  # the pages are the parent's too, and each would be copied when written
    pool.process, pool.reaping = os.getpid(), 0


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)


def _python_api(name: str, *arguments: int) -> int:
    word = ctypes.c_ssize_t
    return ctypes.PYFUNCTYPE(word, *[word] * len(arguments))((name, ctypes.pythonapi))(*arguments)


team.serial_key = _python_api("PyThread_tss_alloc")
_python_api("PyThread_tss_create", team.serial_key)


class _ThreadState:
    """Each thread sees its own values. They are in C's thread-local storage, which needs no GIL to read."""

    @property
    def serial(self) -> bool:
        """Set by code that runs on several threads already, whose calls would take cores from each other."""
        return bool(_python_api("PyThread_tss_get", team.serial_key))

    @serial.setter
    def serial(self, value: bool) -> None:
        _python_api("PyThread_tss_set", team.serial_key, value)


this_thread = _ThreadState()


def _set_thread_limit() -> None:
    team.follows_torch = settings.current.threads == settings.AUTOMATIC
    if _forked:  # a forked child is usually one of many workers
        team.limit = 1 if team.follows_torch else settings.current.threads
        return
    bound = limits.openmp_places()
    openmp.largest = limits.usable(bound)
    team.limit = min(openmp.largest, state.MAX_THREADS) if team.follows_torch else settings.current.threads
    team.cpus[:] = [sum(1 << cpu % 64 for cpu in bound if cpu // 64 == i) for i in range(len(team.cpus))]
    team.has_cpus = bool(bound)


def thread_limit() -> int:
    """The most threads that a call may use now: what ``threads.thread_limit`` gives compiled code."""
    if this_thread.serial:
        return 1
    share_torch_threads()
    # torch has no such function while it is half imported or torn down.
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", int)()
    return min(team.limit, torch_threads) if team.follows_torch and torch_threads else team.limit


def share_torch_threads() -> None:
    """If torch is imported, let compiled code follow its thread count and use its team."""
    if not openmp.get_num_threads:
        torch_probe.describe(openmp)
    _set_thread_limit()


def start() -> None:
    """Load the core and publish each of its functions as ``halfcat_<name>``."""
    from halfcat.jit import loader

    with loader.lock:
        if core:
            return
        shared = {"team": team, "openmp": openmp, "pool": pool, "settings": settings.current}
        for name, struct in shared.items():
            loader.publish(f"halfcat_{name}", struct)
        functions: dict[str, int] = {}
        for unit in UNITS:
            functions |= loader.link_shared(unit)
        team.serve, team.take_tasks = functions["serve"], functions["take_tasks"]
        pool.reap, pool.process = functions["reap"], os.getpid()
        core.update(functions)
        settings.listeners.append(_follow_settings)
        _follow_settings()
        share_torch_threads()
