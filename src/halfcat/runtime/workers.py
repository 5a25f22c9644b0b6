"""Compiled: halfcat's own worker threads.

A job is offered, never assigned: the caller starts on it at once, and waits only for workers that have
taken a part. If one of those loses its core, the caller lends it its own. A worker that finds the cores
taken by others naps, so a busy machine gets serial calls and pays for no spinning.
"""

from ctypes import c_int32, c_int64, sizeof

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack
from halfcat.jit.system import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    compare_and_swap,
    extern,
    imin,
    memcpy,
    memset,
    symbol,
)
from halfcat.runtime.posix import (
    MICROSECOND,
    MILLISECOND,
    is_on_core,
    linux_only,
    now,
    pthread_self,
    sched_yield,
    sleep,
    start_thread,
)
from halfcat.runtime.state import CpuSet, Team, Worker

#: A worker that takes this long to wake or to return from a yield has waited for a core.
LATE = 700 * MICROSECOND
#: How long it then stays out. Trades its help when a core comes free against its cost while none is.
NAP = 5 * MILLISECOND
#: How often a waiting caller asks whether the workers are still running. Each asking is two system calls.
CHECK_INTERVAL = 20 * MICROSECOND
SCHED_OTHER, SCHED_BATCH = 0, 3
CPU_SET_BYTES, MOST_CPUS = sizeof(CpuSet), 8 * sizeof(CpuSet)

the_team = symbol("halfcat_team", Team)
new_cpu_set, new_priority = on_stack(c_int64, CPU_SET_BYTES // 8), on_stack(c_int32)
new_lock, free_lock = extern("PyThread_allocate_lock"), extern("PyThread_free_lock")
acquire, release = extern("PyThread_acquire_lock"), extern("PyThread_release_lock")
get_affinity, set_affinity = linux_only("pthread_getaffinity_np"), linux_only("pthread_setaffinity_np")
get_policy, set_policy = linux_only("sched_getscheduler"), linux_only("sched_setscheduler")
current_cpu = linux_only("sched_getcpu")


@compiled
def wake_workers(wanted: int) -> None:
    """Wake at most two sleepers. They wake the rest, so that no thread pays for them all."""
    team, left = the_team(), imin(wanted, 2)
    for number in range(team.size):
        worker = team.workers[number]
        if left > 0 and atomic_load(worker.asleep) and atomic_swap(worker.asleep, 0):
            worker.due = now()
            release(worker.alarm)
            left -= 1


@compiled
def help_once(worker: Worker) -> None:
    """Take a slot of the job on offer, if there is one."""
    team = the_team()
    slot = atomic_load(team.slots)
    if slot:
        atomic_swap(worker.working, 1)
        while slot and not compare_and_swap(team.slots, slot, slot - 1):
            slot = atomic_load(team.slots)
        if slot:
            call(team.take_tasks, slot, slot + 1, team.tasks)
            atomic_add(team.done, 1)
        atomic_swap(worker.working, 0)


@compiled
def serve(number: int) -> int:
    """The life of a worker. It has no Python state and ends with the process."""
    team, priority = the_team(), new_priority()
    worker, priority[0] = team.workers[number], 0
    if get_policy(0) == SCHED_OTHER:  # a batch thread that wakes does not preempt whoever has the core
        set_policy(0, SCHED_BATCH, priority)
    while number >= 0:
        late = now() - worker.due > LATE
        help_once(worker)
        worker.due = now()
        late, worker.preempted = late or worker.preempted != 0, 0
        if late and (atomic_load(team.busy) or worker.due < team.burst_ends + NAP):  # calls are still coming
            worker.due += NAP
            sleep(NAP)
        elif worker.due < team.spin_until:
            sched_yield()
        else:
            atomic_swap(worker.asleep, 1)
            acquire(worker.alarm, 1)
            wake_workers(atomic_load(team.slots) - 1)
    return 0


@compiled
def start_workers(count: int) -> None:
    """Have ``count`` workers, or as many as the system allows. The caller has set ``team.busy``."""
    team = the_team()
    for number in range(team.size, count):
        worker = team.workers[number]
        worker.asleep[0] = worker.working[0] = worker.preempted = 0
        worker.avoided = -1
        worker.alarm = new_lock()
        if worker.alarm == 0:
            break
        acquire(worker.alarm, 0)
        worker.due = now()
        thread = start_thread(team.serve, number)
        if thread == -1:
            free_lock(worker.alarm)
            break
        worker.thread, team.size = thread, number + 1


@compiled
def keep_off(worker: Worker, cpu: int) -> None:
    """Let a worker run wherever the caller may, except on the caller's own ``cpu``.

    In a virtual machine Linux often takes an idle core for a busy one, and queues a worker behind the caller.
    """
    team, cpus, worker.avoided = the_team(), new_cpu_set(), cpu
    if team.has_cpus:
        memcpy(cpus, team.cpus, CPU_SET_BYTES)
    if 0 <= cpu < MOST_CPUS and (team.has_cpus or get_affinity(pthread_self(), CPU_SET_BYTES, cpus) == 0):
        cpus[cpu >> 6] &= ~(1 << (cpu & 63))
        set_affinity(worker.thread, CPU_SET_BYTES, cpus)  # it fails, harmlessly, if there is no other


@compiled
def lend_core(worker: Worker, taken: int) -> None:
    """Move a worker that has no core to the caller's, and sleep until it has finished its part."""
    here, cpu = new_cpu_set(), current_cpu()
    if 0 <= cpu < MOST_CPUS:
        memset(here, 0, CPU_SET_BYTES)
        here[cpu >> 6], worker.preempted = 1 << (cpu & 63), 1
        set_affinity(worker.thread, CPU_SET_BYTES, here)
    while atomic_load(worker.working) and atomic_load(the_team().done) < taken:
        sleep(CHECK_INTERVAL)
    keep_off(worker, current_cpu())


@compiled
def wait_for_workers(taken: int) -> None:
    """Spins, since a yield would give the core to another process for a whole time slice."""
    team, checked = the_team(), now()
    while atomic_load(team.done) < taken:
        if now() - checked > CHECK_INTERVAL:
            for number in range(team.size):
                worker = team.workers[number]
                if atomic_load(worker.working) and not is_on_core(worker.thread):
                    lend_core(worker, taken)
            checked = now()


@compiled
def run_on_workers(tasks: int, threads: int) -> None:
    """Offer slots 1 to ``threads - 1`` and take slot 0; alone, if another call has the workers."""
    team = the_team()
    if not compare_and_swap(team.busy, 0, 1):
        call(team.take_tasks, 0, 1, tasks)
        return
    team.tasks, team.done[0] = tasks, 0
    atomic_swap(team.slots, threads - 1)
    start_workers(threads - 1)
    cpu = current_cpu()
    for number in range(imin(team.size, threads - 1)):
        if team.workers[number].avoided != cpu:
            keep_off(team.workers[number], cpu)
    wake_workers(threads - 1)
    call(team.take_tasks, 0, 1, tasks)
    wait_for_workers(threads - 1 - atomic_swap(team.slots, 0))
    atomic_swap(team.busy, 0)
