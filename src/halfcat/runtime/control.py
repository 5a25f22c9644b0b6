"""Loads the compiled threads and memory pool, and decides how many threads and how much memory to use."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from halfcat import settings
from halfcat.runtime import state

#: The recycled memory's share of what the process may use, unless the user sets a bound.
CACHE_SHARE = 16

team, pool = state.Team(), state.Pool()
#: The addresses of the core's C functions, by name. Empty until ``start``.
core: dict[str, int] = {}

_forked = _torch_team_started = False
_torch_parallel_for = 0


def _usable_memory() -> int:
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(min(cores, int(asked)), 1) if asked.isdecimal() else cores


_cores = _usable_cores()


def _follow_settings() -> None:
    global _cores
    _cores = _usable_cores()
    limit = settings.current.cache_bytes
    pool.limit = _usable_memory() // CACHE_SHARE if limit == settings.AUTOMATIC else limit
    _trim(pool.limit)


def _trim(limit: int) -> None:
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(core["trim"])(limit)


def empty_cache() -> None:
    """Give the memory that is kept for reuse back to the operating system. Live results are untouched."""
    if core:
        _trim(-1)


def _after_fork() -> None:
    global _forked, _torch_parallel_for
    _forked, _torch_parallel_for = True, 0
    team.workers = team.busy[0] = team.slots[0] = 0
    empty_cache()  # the blocks are the parent's too, and each would be copied when written
    pool.held[0] = 0


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)


class _ThreadState(threading.local):
    #: Set by code that runs on several threads already, whose calls would only take cores from each other.
    serial = False


this_thread = _ThreadState()


def thread_limit() -> int:
    """The most threads that a call may use now."""
    if this_thread.serial:
        return 1
    if settings.current.threads != settings.AUTOMATIC:
        return settings.current.threads
    if _forked:  # a forked child is usually one of many workers
        return 1
    return min(_cores, _torch_threads() or _cores)


def _torch_threads() -> int:
    """0 if torch is not imported, or is half-way in or out."""
    return getattr(sys.modules.get("torch"), "get_num_threads", int)()


def share_torch_threads(parallel_for: int) -> None:
    """Offer torch's threads, which spin after each of its operations and would crowd ours.

    Not in a child process, where torch's OpenMP team hangs if it was inherited through a fork.
    """
    global _torch_parallel_for
    multiprocessing = sys.modules.get("multiprocessing")
    if not _forked and not (multiprocessing and multiprocessing.parent_process()):
        _torch_parallel_for = parallel_for


def choose_pool(wanted: int) -> int:
    """Called by compiled code: choose the team for a call, and return how many threads it may use."""
    global _torch_team_started
    # For the same reason, NumPy arrays may use torch's team but never be the ones to start it.
    may_use_torch = _torch_parallel_for and (team.for_torch or (_torch_team_started and not team.backoff))
    team.backoff = max(team.backoff - 1, 0)
    threads = min(wanted, thread_limit())
    if may_use_torch and 1 < threads <= _torch_threads():
        _torch_team_started, team.parallel_for = True, _torch_parallel_for
        return threads
    if team.workers < threads - 1 and not sys.is_finalizing():
        _start_workers(threads - 1)
    team.parallel_for = core["parallel_for"]
    return threads


def _start_workers(count: int) -> None:
    from halfcat.jit import loader

    def api(name: str, *argtypes: type) -> Any:
        return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *argtypes)((name, ctypes.pythonapi))

    word = ctypes.c_ssize_t
    with loader.lock:
        for worker in range(team.workers, count):
            team.alarms[worker], team.asleep[worker] = api("PyThread_allocate_lock")(), 0
            api("PyThread_acquire_lock", word, word)(team.alarms[worker], 0)
            # A thread that fails to start leaves its slot to the others.
            api("PyThread_start_new_thread", word, word)(core["serve"], worker)
            team.workers = worker + 1


def start() -> None:
    """Load the core and publish each of its functions as ``halfcat_<name>``."""
    from halfcat.jit import loader

    with loader.lock:
        if core:
            return
        shared = {"team": team, "pool": pool, "settings": settings.current}
        for name, struct in shared.items():
            loader.publish(f"halfcat_{name}", struct)
        loader.publish_object("halfcat_choose_pool", choose_pool)
        functions: dict[str, int] = {}
        for name in ("pool", "threads"):
            functions |= loader.load(f"halfcat.runtime.{name}", f"{name}_unit")
        for name, address in functions.items():
            loader.publish(f"halfcat_{name}", address)
        team.take_tasks = functions["take_tasks"]
        core.update(functions)
        settings.listeners.append(_follow_settings)
        _follow_settings()
