"""Compiled: sets of address ranges, in which ranges that touch are merged. The caller holds the lock."""

from ctypes import sizeof

from halfcat.jit.compiler import compiled
from halfcat.jit.system import extern, imin
from halfcat.runtime.state import POOL_SLOTS, Extent, Extents

EXTENT_BYTES = sizeof(Extent)
memmove = extern("memmove")


@compiled
def cut(extents: Extents, i: int, start: int, size: int) -> None:
    """Remove a range that begins or ends where extent ``i`` does, or is all of it."""
    extent = extents.items[i]
    extent.start += size if start == extent.start else 0
    extent.size -= size
    extents.bytes -= size
    if extent.size == 0:
        extents.count -= 1
        memmove(extent, extents.items[i + 1], (extents.count - i) * EXTENT_BYTES)


@compiled
def absorb(extents: Extents, extent: Extent) -> None:
    """Remove the neighbours of ``extent``, and widen it to cover them."""
    for i in range(extents.count - 1, -1, -1):
        start, size = extents.items[i].start, extents.items[i].size
        if start + size == extent.start or start == extent.start + extent.size:
            extent.start, extent.size = imin(start, extent.start), size + extent.size
            cut(extents, i, start, size)


@compiled
def add(extents: Extents, extent: Extent) -> bool:
    """Make ``extent``, with its neighbours, the newest. False if there is no room for it."""
    absorb(extents, extent)
    if extents.count == POOL_SLOTS:
        return False
    newest = extents.items[extents.count]
    newest.start, newest.size = extent.start, extent.size
    extents.count += 1
    extents.bytes += extent.size
    return True


@compiled
def carve(extents: Extents, least: int, most: int, avoid: int, found: Extent) -> bool:
    """Remove ``least`` to ``most`` bytes from the smallest extent that has them.

    They come from its top, unless that is the address ``avoid``. Linux places each mapping below the last,
    so what is left at the bottom of one merges with the next.
    """
    best = -1
    for i in range(extents.count):  # of equals, the newest is the likeliest to be in cache
        size = extents.items[i].size
        if size >= least and (best < 0 or size <= extents.items[best].size):
            best = i
    if best >= 0:
        extent = extents.items[best]
        found.size = imin(most, extent.size)
        top = extent.start + extent.size
        found.start = extent.start if top == avoid else top - found.size
        cut(extents, best, found.start, found.size)
    return best >= 0
