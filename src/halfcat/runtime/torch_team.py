"""Compiled: whether a job may run on torch's OpenMP team.

The team spins for some milliseconds after each torch operation, and halfcat's workers would get no core. It
is used only while it spins anyway. So halfcat never starts or wakes it, and keeps it spinning only for as
long as calls follow each other closely.
"""

from ctypes import POINTER, Structure, c_int64, c_uint32

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, pointer_to, words_at
from halfcat.jit.system import call, imax, imin, symbol
from halfcat.runtime.posix import MILLISECOND, SECOND, is_on_core, pthread_self
from halfcat.runtime.state import OpenMP

#: For how long after a torch operation is noticed the team may be used. Trades against longer spinning.
LEASE = 4 * MILLISECOND
#: How many of the team's threads are tested before a job. Each test is two system calls.
SAMPLED_THREADS = 3
#: After waiting for the team, calls avoid it for this many times as long, which bounds that loss.
BACKOFF = 8
#: The words of a pool that change only with a parallel region: they include its barrier's count.
CHECKSUM_WORDS = 16
#: A thread's pointer to its pool is within this many bytes of the start of its ``struct gomp_thread``.
THREAD_BYTES = 256


class GompPool(Structure):
    """The start of libgomp's ``struct gomp_thread_pool``. The first thread is the pool's owner."""

    _fields_ = (("threads", POINTER(c_int64)), ("capacity", c_uint32), ("used", c_uint32))


the_openmp, as_pool = symbol("halfcat_openmp", OpenMP), pointer_to(GompPool)


@compiled
def own_pool() -> GompPool:
    return as_pool(words_at(pthread_self() + the_openmp().pool_offset)[0])


@compiled
def checksum(pool: GompPool) -> int:
    total = 0
    for i in range(CHECKSUM_WORDS):
        total += words_at(address_of(pool))[i]
    return total


@compiled
def is_spinning(size: int, time: int) -> bool:
    """Whether the calling thread has a team of torch's ``size``, whose threads are running now."""
    openmp = the_openmp()
    if not openmp.pool_offset or size > openmp.largest or time < openmp.backoff_until:
        return False
    pool, caller = own_pool(), pthread_self()
    if address_of(pool) == 0 or pool.used != size or size > pool.capacity:
        return False
    if checksum(pool) != openmp.checksum:  # torch has used the team since the last call
        openmp.checksum, openmp.usable_until = checksum(pool), time + LEASE
    if time > openmp.usable_until or not 0 < caller + openmp.pool_offset - pool.threads[0] < THREAD_BYTES:
        return False
    for _ in range(imin(size - 1, SAMPLED_THREADS)):
        openmp.sampled += 1
        # Thread-local storage is at the same distance from every thread's pthread_t.
        if not is_on_core(pool.threads[1 + openmp.sampled % (size - 1)] - pool.threads[0] + caller):
            openmp.usable_until = 0
            return False
    return True


@compiled
def run_on_torch_team(function: int, tasks: int, threads: int) -> None:
    openmp = the_openmp()
    call(openmp.parallel_for, 0, threads, 1, function, tasks)
    openmp.checksum = checksum(own_pool())


@compiled
def note_job(end: int, waited: int, next_call_by: int) -> None:
    """After a job on the team, in which the caller ``waited`` for a thread that had lost its core."""
    openmp = the_openmp()
    openmp.usable_until = imax(openmp.usable_until, next_call_by)
    openmp.backoff_until = end + imin(BACKOFF * waited, SECOND)
