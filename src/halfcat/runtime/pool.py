"""Compiled: memory for large results, on huge pages and recycled.

Faulting in fresh pages costs several times the copy that fills them. So freed memory stays resident, and is
split and merged to serve later results of any size. Three rules bound it:

- what is kept, with what live results lose to rounding, is at most ``SLACK_BYTES`` over their recent peak;
- a result that sets a new peak on fresh pages has outgrown what is kept, which shrinks to ``SLACK_BYTES``;
- a timer thread releases what no result has needed for a while, and ends when nothing is kept. It waits
  longer if what it released was soon needed again.

Any thread may call ``take``, ``give`` and ``trim``, with or without the GIL.
"""

import mmap
from ctypes import Structure
from typing import Any

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack, pointer_to
from halfcat.jit.system import (
    atomic_swap,
    extern,
    floor_power_of_two,
    imax,
    imin,
    memcpy,
    memset,
    symbol,
    udiv,
)
from halfcat.runtime.extents import absorb, add, carve, cut
from halfcat.runtime.posix import SECOND, now, sched_yield, sleep, start_thread
from halfcat.runtime.state import HUGE_PAGE, MAPPED_BYTES, POOLED_BYTES, Extent, Pool

PAGE = mmap.PAGESIZE
READ_WRITE, ANONYMOUS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
USE_HUGE_PAGES, DISCARD = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL), mmap.MADV_DONTNEED
#: The header precedes the data, which stays aligned to a cache line.
HEADER_BYTES = 64
#: Trades resident memory against misses where sizes vary and free ranges are too short.
SLACK_BYTES = 16 * 1024 * 1024
#: The timer's tick, and the most ticks in one of its rounds. They trade how soon memory goes back against
#: page faults in a loop with long steps.
TICK, MOST_TICKS = SECOND, 5
#: Address space is mapped and unmapped in ranges of at least this size. A shorter hole only loses its pages,
#: since each hole that is unmapped takes one more of the process's 65,530 mappings.
CHUNK_BYTES = 16 * 1024 * 1024
#: From a chunk's size, sizes are rounded up by at most an eighth and at most this, so that a result that
#: grows a little with each call still fits the memory of an earlier one.
LARGEST_STEP = 8 * 1024 * 1024


class Header(Structure):
    _fields_ = words("size", "requested")


the_pool, as_header, new_extent = symbol("halfcat_pool", Pool), pointer_to(Header), on_stack(Extent)
map_pages, unmap_pages, advise = extern("mmap"), extern("munmap"), extern("madvise")
getpid = extern("getpid", 32)


@compiled
def pooled_bytes(nbytes: int) -> int:
    """``nbytes`` if a result of that size should take its memory from the pool, otherwise 0."""
    return nbytes if POOLED_BYTES <= nbytes <= the_pool().limit or nbytes >= MAPPED_BYTES else 0


@compiled
def lock(pool: Pool) -> None:
    """A spin lock, which is never held across a system call."""
    while atomic_swap(pool.lock, 1):
        if getpid() != pool.process:  # forked while another thread was changing the sets: forget them
            pool.kept.count = pool.kept.bytes = pool.vacant.count = pool.vacant.bytes = 0
            break
        sched_yield()


@compiled
def unlock(pool: Pool) -> None:
    pool.idle = imin(pool.idle, pool.kept.bytes)
    atomic_swap(pool.lock, 0)


@compiled
def release(pool: Pool, extent: Extent) -> None:
    """Give a range's pages back to the system. The caller holds the lock, which is released meanwhile."""
    absorb(pool.vacant, extent)
    stays_mapped = extent.size < CHUNK_BYTES
    if stays_mapped:
        unlock(pool)
        advise(extent.start, extent.size, DISCARD)
        lock(pool)
    if not (stays_mapped and add(pool.vacant, extent)):
        unlock(pool)
        unmap_pages(extent.start, extent.size)
        lock(pool)


@compiled
def release_above(pool: Pool, limit: int) -> None:
    """Release the oldest ranges, from the bottom, until at most ``limit`` bytes are kept."""
    extent = new_extent()
    while pool.kept.bytes > imax(limit, 0):
        oldest = pool.kept.items[0]
        end = (oldest.start + pool.kept.bytes - limit + HUGE_PAGE - 1) & -HUGE_PAGE
        extent.start, extent.size = oldest.start, imin(end - oldest.start, oldest.size)
        cut(pool.kept, 0, extent.start, extent.size)
        release(pool, extent)


@compiled
def release_excess(pool: Pool) -> None:
    release_above(pool, imin(pool.peak - (pool.live >> 3) + SLACK_BYTES, pool.limit))


@compiled
def trim(limit: int) -> int:
    """Keep at most ``limit`` bytes."""
    pool = the_pool()
    lock(pool)
    release_above(pool, limit)
    pool.peak, pool.patience, pool.reaped = imin(pool.peak, pool.live + pool.kept.bytes), 0, 0
    unlock(pool)
    return 0


@compiled
def reap(unused: int) -> int:
    """The life of the timer thread."""
    pool, running, ticks = the_pool(), True, 0
    while running:
        sleep(TICK)
        time, ticks = now(), ticks + 1
        lock(pool)
        if ticks > pool.patience:
            if pool.idle:
                pool.reaped, pool.reaped_at = pool.idle, time
            release_above(pool, pool.kept.bytes - pool.idle)
            pool.idle, pool.peak, ticks = pool.kept.bytes, imin(pool.peak, pool.live + pool.kept.bytes), 0
            pool.patience = pool.patience if pool.kept.bytes else 0
        pool.reaping = running = pool.kept.bytes > 0
        unlock(pool)
    return 0


@compiled
def give(data: int) -> int:
    """Free what ``take`` returned."""
    pool, header, extent = the_pool(), as_header(data - HEADER_BYTES), new_extent()
    extent.start, extent.size = data - HEADER_BYTES, header.size
    lock(pool)
    pool.live -= header.requested
    if extent.size > pool.limit or not add(pool.kept, extent):
        release(pool, extent)
    release_excess(pool)
    needs_timer = pool.kept.bytes > 0 and not pool.reaping
    if needs_timer:
        pool.reaping, pool.idle = 1, pool.kept.bytes
    unlock(pool)
    if needs_timer and start_thread(pool.reap, 0) == -1:
        pool.reaping = 0
        trim(0)
    return 0


@compiled
def map_chunk(pool: Pool, size: int) -> bool:
    """Add a vacant range of at least ``size``. The caller holds the lock, which is released meanwhile."""
    extent = new_extent()
    unlock(pool)
    extent.size = imax((size + HUGE_PAGE - 1) & -HUGE_PAGE, CHUNK_BYTES)
    extent.start = map_pages(0, extent.size, READ_WRITE, ANONYMOUS, -1, 0)
    if extent.start != -1:
        advise(extent.start, extent.size, USE_HUGE_PAGES)
    lock(pool)
    # Of a full set, the last range is forgotten. It has no pages.
    if extent.start != -1 and not add(pool.vacant, extent):
        last = pool.vacant.items[pool.vacant.count - 1]
        cut(pool.vacant, pool.vacant.count - 1, last.start, last.size)
        add(pool.vacant, extent)
    return extent.start != -1


@compiled
def take(nbytes: int) -> int:
    """The address of ``nbytes`` uninitialised bytes, or 0."""
    pool, extent = the_pool(), new_extent()
    least = (nbytes + HEADER_BYTES + PAGE - 1) & -PAGE
    step = imin(floor_power_of_two(least) >> 3, LARGEST_STEP) if least >= CHUNK_BYTES else PAGE
    size = (least + step - 1) & -step
    if not 0 <= nbytes < size:  # it has overflowed
        return 0
    lock(pool)
    # In `x = cat([x, ...])` results then alternate between a range's ends, and leave its middle in one piece.
    reused = carve(pool.kept, least, size, pool.latest, extent)
    if not reused and pool.reaped + pool.kept.bytes >= least and pool.reaped:
        late, pool.reaped = udiv(now() - pool.reaped_at, TICK), 0
        if late < MOST_TICKS:  # a longer round would have kept memory for this result
            pool.patience = imin(2 * (pool.patience + 1) + late, MOST_TICKS - 1)
    if not reused and pool.live + nbytes > pool.peak:
        release_above(pool, SLACK_BYTES)
    found = reused or carve(pool.vacant, size, size, 0, extent)
    found = found or (map_chunk(pool, size) and carve(pool.vacant, size, size, 0, extent))
    if found:
        pool.live, pool.latest = pool.live + nbytes, extent.start
        pool.peak = imax(pool.peak, pool.live)
        release_excess(pool)
    unlock(pool)
    if not found:
        return 0
    header = as_header(extent.start)
    header.size, header.requested = extent.size, nbytes
    return extent.start + HEADER_BYTES


# The four functions of a NumPy memory handler.


@compiled
def handler_malloc(context: int, nbytes: int) -> int:
    return take(nbytes)


@compiled
def handler_calloc(context: int, count: int, width: int) -> int:
    data = take(count * width)
    return memset(data, 0, count * width) if data else 0


@compiled
def handler_realloc(context: int, old: int, nbytes: int) -> int:
    data = take(nbytes)
    if data and old:
        memcpy(data, old, imin(nbytes, as_header(old - HEADER_BYTES).requested))
        give(old)
    return data


@compiled
def handler_free(context: int, data: int, nbytes: int) -> int:
    return give(data) if data else 0


def pool_unit() -> list[Any]:
    return [take, give, trim, reap, handler_malloc, handler_calloc, handler_realloc, handler_free]
