"""Compiled: the one gate for parallel work.

A job runs on torch's team if that is spinning, on halfcat's own workers if it is worth waking them, and
otherwise on the caller alone. Each thread starts on its own share of the tasks and then takes from the
others' shares, so a thread that wakes late or not at all costs only its help.
"""

from ctypes import Structure, c_int64, c_uint32
from typing import Any

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import (
    acquire_gil,
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    extern,
    fence,
    imin,
    release_gil,
    udiv,
)
from halfcat.runtime.posix import MICROSECOND, now
from halfcat.runtime.state import MAX_THREADS, Atomic
from halfcat.runtime.torch_team import is_spinning, note_job, run_on_torch_team, the_openmp
from halfcat.runtime.workers import LATE, run_on_workers, serve, the_team

#: The last tasks of a thread that is at work are left to it. Their memory is likely to be in its cache from
#: the call before, and would travel there and back on every call.
LEFT_TO_OWNER = 2
#: The work, in the units of ``wanted``, of a call or a burst of calls that is worth waking one more worker.
WAKE_WORK = 16
#: A call continues a burst if the pause before it is no longer than the last call took, plus the first of
#: these and at most the second. Workers spin for that long. Trades CPU time against a wake-up.
LEAST_PAUSE, LONGEST_PAUSE = 20 * MICROSECOND, 300 * MICROSECOND
FOREVER = 2**62


class Share(Structure):
    """One thread's tasks, on cache lines of their own."""

    _fields_ = (("next", Atomic), *words("end", "finished"), ("claimed", Atomic), ("padding", c_int64 * 12))


class Tasks(Structure):
    _fields_ = (
        *words("function", "context", "threads"),
        ("padding", c_int64 * 13),
        ("shares", Share * MAX_THREADS),
    )


new_tasks, as_tasks, new_count = on_stack(Tasks), pointer_to(Tasks), on_stack(c_uint32)
thread_local = extern("PyThread_tss_get")


@compiled
def take_tasks(slot: int, end: int, address: int) -> int:
    """One thread's part of a job. The arguments are those that torch's ``parallel_for`` passes."""
    tasks = as_tasks(address)
    atomic_swap(tasks.shares[slot].claimed, 1)
    for k in range(tasks.threads):
        share = tasks.shares[(slot + k) % tasks.threads]
        while k == 0 or atomic_load(share.next) + LEFT_TO_OWNER * atomic_load(share.claimed) < share.end:
            task = atomic_add(share.next, 1)
            if task >= share.end:
                break
            call(tasks.function, tasks.context, task)
    if slot == 0:
        tasks.shares[0].finished = now()
    fence()
    return 0


@compiled
def share_out(tasks: Tasks, count: int, threads: int) -> None:
    tasks.threads = threads
    for k in range(threads):
        share = tasks.shares[k]
        share.next[0], share.end = udiv(count * k, threads), udiv(count * (k + 1), threads)
        share.claimed[0] = 0


@compiled
def torch_threads() -> int:
    """``torch.get_num_threads()``, or 0 without torch."""
    openmp, count = the_openmp(), new_count()
    count[0] = 0
    if openmp.get_num_threads:
        call(openmp.get_num_threads, count)
    return count[0]


@compiled
def thread_limit() -> int:
    """The most threads that a call on this thread may use now."""
    team, in_parallel = the_team(), the_openmp().in_parallel
    if team.limit == 1 or thread_local(team.serial_key) or (in_parallel and call(in_parallel) & 1):
        return 1
    count = torch_threads() if team.follows_torch else 0
    return imin(count if count else MAX_THREADS, team.limit)


@compiled
def run_tasks_nogil(function: int, context: int, count: int, wanted: int) -> int:
    """Call ``function(context, task)`` for each task below ``count``, on at most ``wanted`` threads.

    ``wanted`` also measures the job: one for each 5 µs or so on one thread. Any thread may call this, with
    or without the GIL, which it leaves as it is. Returns 0.
    """
    team, tasks, threads = the_team(), new_tasks(), imin(wanted, count)
    tasks.function, tasks.context = function, context
    threads = imin(threads, thread_limit()) if threads > 1 else 1
    if threads == 1:
        share_out(tasks, count, 1)
        return call(team.take_tasks, 0, 1, tasks)

    start, size = now(), torch_threads()
    in_burst = start < team.burst_ends
    team.burst = wanted + (team.burst if in_burst else 0)
    on_torch_team = threads <= size and is_spinning(size, start)
    threads = threads if on_torch_team else imin(threads, 1 + udiv(team.burst, WAKE_WORK))
    share_out(tasks, count, threads)
    if on_torch_team:
        run_on_torch_team(team.take_tasks, address_of(tasks), threads)
    elif threads > 1:
        team.spin_until = FOREVER if in_burst else 0
        run_on_workers(address_of(tasks), threads)
    else:
        call(team.take_tasks, 0, 1, tasks)

    end = now()
    team.burst_ends = end + imin(LEAST_PAUSE + end - start, LONGEST_PAUSE)
    team.spin_until = team.burst_ends if in_burst and not on_torch_team else 0
    if on_torch_team:
        waited = end - tasks.shares[0].finished
        note_job(end, waited if waited > LATE + ((end - start) >> 2) else 0, end + LEAST_PAUSE + end - start)
    return 0


@compiled
def run_tasks(function: int, context: int, count: int, wanted: int) -> int:
    """``run_tasks_nogil`` for a caller that holds the GIL, which is released meanwhile. Returns 0."""
    state = release_gil()
    run_tasks_nogil(function, context, count, wanted)
    acquire_gil(state)
    return 0


def threads_unit() -> list[Any]:
    return [serve, take_tasks, run_tasks, run_tasks_nogil]
