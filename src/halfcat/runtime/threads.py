"""Compiled: the one gate for parallel work, and halfcat's own workers.

Work runs through a ``parallel_for(begin, end, grain, function, context)``: torch's or the one here
(``runtime.choose_pool`` chooses). Each thread starts on its own share of the tasks and then takes from the
others' shares, so a thread that wakes late or not at all costs only its help.
"""

from ctypes import Structure, c_int64
from time import CLOCK_MONOTONIC
from typing import Any

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import (
    acquire_gil,
    atomic_add,
    atomic_load,
    atomic_swap,
    box,
    call,
    call_with,
    compare_and_swap,
    decref,
    extern,
    fence,
    imax,
    imin,
    release_gil,
    symbol,
    udiv,
    unbox,
)
from halfcat.runtime.state import MAX_THREADS, Atomic, Team

#: Yields before an idle worker sleeps, about a millisecond. Trades idle CPU time against a 50 µs wake-up.
PATIENCE = 4000
#: The last tasks of a thread that is at work are left to it. Their memory is likely to be in its cache from
#: the call before, and would travel there and back on every call.
LEFT_TO_OWNER = 2
#: A thread that arrives this many nanoseconds late has waited for a core, and torch's team waits with it.
#: That many of the next calls on NumPy arrays then use halfcat's own workers, which wait for nobody.
LATE, BACKOFF_CALLS = 2_000_000, 1000


class Share(Structure):
    """One thread's tasks, on cache lines of their own."""

    _fields_ = (("next", Atomic), *words("end", "arrived"), ("claimed", Atomic), ("padding", c_int64 * 12))


class Tasks(Structure):
    _fields_ = (
        *words("function", "context", "threads"),
        ("padding", c_int64 * 13),
        ("shares", Share * MAX_THREADS),
    )


the_team, choose_pool = symbol("halfcat_team", Team), symbol("halfcat_choose_pool")
new_moment, read_clock = on_stack(c_int64, 2), extern("clock_gettime", 32)
new_tasks, as_tasks = on_stack(Tasks), pointer_to(Tasks)
wait, wake = extern("PyThread_acquire_lock"), extern("PyThread_release_lock")
step_aside = extern("sched_yield")


@compiled
def now() -> int:
    """In nanoseconds."""
    moment = new_moment()
    read_clock(CLOCK_MONOTONIC, moment)
    return moment[0] * 1_000_000_000 + moment[1]


@compiled
def wake_workers(slots: int) -> None:
    """Wake at most two sleepers for the open slots. They wake the rest, so no thread pays for them all."""
    team, left = the_team(), imin(slots, 2)
    for worker in range(team.workers):
        if left and team.asleep[worker] and atomic_swap(address_of(team.asleep) + 8 * worker, 0):
            wake(team.alarms[worker])
            left -= 1


@compiled
def serve(worker: int) -> int:
    """The life of a worker. It has no Python state and ends with the process."""
    team, idle = the_team(), 0
    while worker >= 0:
        slot = atomic_load(team.slots)
        if slot and compare_and_swap(team.slots, slot, slot - 1):
            call(team.function, slot, slot + 1, team.context)
            atomic_add(team.done, 1)
            idle = 0
        elif idle < PATIENCE:
            step_aside()
            idle += 1
        else:
            atomic_swap(address_of(team.asleep) + 8 * worker, 1)
            wait(team.alarms[worker], 1)
            wake_workers(imax(atomic_load(team.slots) - 1, 0))
            idle = 0
    return 0


@compiled
def parallel_for(begin: int, end: int, grain: int, function: int, context: int) -> int:
    """Offer slots 1 to ``end - 1`` to the workers and take slot 0; alone, if another call has the team."""
    team = the_team()
    if not compare_and_swap(team.busy, 0, 1):
        return call(function, 0, 1, context)
    team.function, team.context, team.done[0] = function, context, 0
    atomic_swap(team.slots, end - 1)
    wake_workers(end - 1)
    call(function, 0, 1, context)
    taken = end - 1 - atomic_swap(team.slots, 0)
    while atomic_load(team.done) < taken:
        step_aside()
    return atomic_swap(team.busy, 0)


@compiled
def take_tasks(slot: int, end: int, address: int) -> int:
    tasks = as_tasks(address)
    tasks.shares[slot].arrived = now()
    atomic_swap(tasks.shares[slot].claimed, 1)
    for k in range(tasks.threads):
        share = tasks.shares[(slot + k) % tasks.threads]
        while k == 0 or atomic_load(share.next) + LEFT_TO_OWNER * atomic_load(share.claimed) < share.end:
            task = atomic_add(share.next, 1)
            if task >= share.end:
                break
            call(tasks.function, tasks.context, task)
    fence()
    return 0


@compiled
def run_tasks(function: int, context: int, count: int, wanted: int) -> int:
    """Call ``function(context, task)`` for each task below ``count``, on at most ``wanted`` threads.

    The caller holds the GIL, which is released meanwhile. Nonzero, with a Python exception set and no
    task run, on failure.
    """
    team, tasks, threads = the_team(), new_tasks(), 1
    if imin(wanted, count) > 1:
        request = box(imin(imin(wanted, count), MAX_THREADS))
        answer = call_with(choose_pool(), request)
        decref(request)
        if answer == 0:
            return 1
        threads = unbox(answer)
        decref(answer)
    tasks.function, tasks.context, tasks.threads = function, context, threads
    for k in range(threads):
        share = tasks.shares[k]
        share.next[0], share.end = udiv(count * k, threads), udiv(count * (k + 1), threads)
        share.claimed[0] = share.arrived = 0
    chosen, for_numpy = team.parallel_for, team.for_torch == 0
    state = release_gil()
    if threads > 1:
        call(chosen, 0, threads, 1, team.take_tasks, tasks)
    else:
        call(team.take_tasks, 0, 1, tasks)
    acquire_gil(state)
    for k in range(1, threads if for_numpy else 0):
        if tasks.shares[k].arrived - tasks.shares[0].arrived > LATE:
            team.backoff = BACKOFF_CALLS
    return 0


def threads_unit() -> list[Any]:
    return [serve, parallel_for, take_tasks, run_tasks]
