"""Compiled: memory for large results, on huge pages and recycled.

Faulting in fresh pages costs several times the copy that fills them. The backends call ``give`` when the
last user of a result's memory is gone, from any thread, with or without the GIL.
"""

import mmap
from ctypes import Structure
from typing import Any

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, pointer_to
from halfcat.jit.system import (
    atomic_add,
    atomic_load,
    atomic_swap,
    compare_and_swap,
    extern,
    floor_power_of_two,
    imax,
    imin,
    memcpy,
    memset,
    symbol,
)
from halfcat.runtime.state import MAPPED_BYTES, POOL_SLOTS, POOLED_BYTES, Pool

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 * 1024 * 1024
READ_WRITE, ANONYMOUS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
USE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
#: The header precedes the data, which stays aligned to a cache line.
HEADER_BYTES = 64
#: Sizes are rounded up to one of this many steps a doubling, so that a growing result finds its block.
SIZE_STEPS = 8


class Header(Structure):
    _fields_ = words("size")


the_pool, as_header = symbol("halfcat_pool", Pool), pointer_to(Header)
map_pages, unmap_pages, advise = extern("mmap"), extern("munmap"), extern("madvise")


@compiled
def pooled_bytes(nbytes: int) -> int:
    """``nbytes`` if a result of that size should take its memory from the pool, otherwise 0."""
    return nbytes if POOLED_BYTES <= nbytes <= the_pool().limit or nbytes >= MAPPED_BYTES else 0


@compiled
def trim(limit: int) -> int:
    """Release the oldest blocks until at most ``limit`` bytes are held."""
    pool = the_pool()
    oldest = atomic_load(pool.next)
    for age in range(POOL_SLOTS):
        if atomic_load(pool.held) <= limit:
            break
        slot = (oldest + age) % POOL_SLOTS
        block = atomic_swap(address_of(pool.blocks) + 8 * slot, 0) if pool.blocks[slot] else 0
        if block:
            atomic_add(pool.held, -as_header(block).size)
            unmap_pages(block, as_header(block).size)
    return 0


@compiled
def give(data: int) -> int:
    pool, block = the_pool(), data - HEADER_BYTES
    size = as_header(block).size
    if size <= pool.limit:
        slot = atomic_add(pool.next, 1) % POOL_SLOTS
        pool.sizes[slot] = size
        block = atomic_swap(address_of(pool.blocks) + 8 * slot, block)
        atomic_add(pool.held, size - (as_header(block).size if block else 0))
        trim(pool.limit)
    if block:
        unmap_pages(block, as_header(block).size)
    return 0


@compiled
def take(nbytes: int) -> int:
    """The address of at least ``nbytes`` bytes, or 0."""
    pool, needed = the_pool(), nbytes + HEADER_BYTES
    newest = atomic_load(pool.next) + POOL_SLOTS - 1
    for age in range(POOL_SLOTS):  # the newest is the likeliest to be in cache
        slot = (newest - age) % POOL_SLOTS
        block = pool.blocks[slot]
        # Half as much again is the most that a long-lived result may pin.
        fits = block != 0 and needed <= pool.sizes[slot] <= needed + (needed >> 1) + PAGE
        if fits and compare_and_swap(address_of(pool.blocks) + 8 * slot, block, 0):
            size = as_header(block).size
            atomic_add(pool.held, -size)
            if size >= needed:  # the slot's size can be stale, but not the header's
                return block + HEADER_BYTES
            unmap_pages(block, size)

    step = imax(floor_power_of_two(needed) // SIZE_STEPS, PAGE)
    size = (needed + step - 1) & -step
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    block = mapped = map_pages(0, size + slack, READ_WRITE, ANONYMOUS, -1, 0)
    if mapped == -1:
        return 0
    if slack:
        block = (mapped + HUGE_PAGE - 1) & -HUGE_PAGE
        unmap_pages(mapped, block - mapped)
        unmap_pages(block + size, mapped + slack - block)
        advise(block, size, USE_HUGE_PAGES)
    as_header(block).size = size
    return block + HEADER_BYTES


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
        memcpy(data, old, imin(nbytes, as_header(old - HEADER_BYTES).size - HEADER_BYTES))
        give(old)
    return data


@compiled
def handler_free(context: int, data: int, nbytes: int) -> int:
    return give(data) if data else 0


def pool_unit() -> list[Any]:
    return [take, give, trim, handler_malloc, handler_calloc, handler_realloc, handler_free]
