"""Compiled: sorts the entries of one or two lists of coordinates into segments that share a place.

An entry is one word: its coordinates packed into a key, above its position in the two lists end to end.
Sorting the words therefore keeps the entries of a segment in their given order. Coordinates that
are too wide for that have their last bits cut off. Those are read again from the lists where keys are equal.
"""

from ctypes import POINTER, Structure, c_int64
from typing import Any

from llvmlite import ir

from halfcat.core.status import NO_MEMORY, OK, SHAPE_MISMATCH
from halfcat.core.table import AXES, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import (
    atomic_or,
    call,
    ceil_div,
    imax,
    imin,
    memcpy,
    memset,
    prefetch,
    select,
    symbol,
    udiv,
)
from halfcat.kernels.math.gather_scatter import index_at, is_below
from halfcat.kernels.math.iterator import THREAD_WORK, allocate_scratch, free_scratch, run_parallel
from halfcat.runtime.state import Atomic

#: Bits of the key sorted in one pass. Trades the number of passes against counters that stay in cache.
DIGIT_BITS = 11
#: Entries that are sorted within the cache. More are first dealt into parts of about this many.
CACHED_ENTRIES = 16 * 1024
#: Entries ahead whose coordinates are asked for, where they have to be read again.
AHEAD = 48
#: What sorting an entry costs, in additions.
SORT_COST = 64


class Coordinates(Structure):
    """``count`` entries, ``entry_step`` bytes apart, each of int64 values ``axis_step`` bytes apart."""

    _fields_ = words("address", "count", "entry_step", "axis_step")


class Groups(Structure):
    """The caller sets ``rank``, ``wrap``, ``sizes`` and ``lists``; the first list may have no entries."""

    _fields_ = (
        *words("rank", "wrap"),  # `wrap` is added to a negative coordinate
        ("sizes", c_int64 * AXES),
        ("lists", Coordinates * 2),
        ("shifts", c_int64 * AXES),  # where each coordinate lies in an entry
        ("cuts", c_int64 * AXES),  # how many of its last bits are missing there
        *words("position_bits", "key_bits", "is_wide", "memory", "nbytes"),
        ("entries", POINTER(c_int64)),
        ("starts", POINTER(c_int64)),  # of the `count` segments, and then the end of the last
        ("keys", POINTER(c_int64)),  # if wide, an entry with the packed key of each segment's number
        *words("count"),
        ("status", Atomic),
    )


new_groups, as_groups, new_counters = on_stack(Groups), pointer_to(Groups), on_stack(c_int64, 1 << DIGIT_BITS)
the_sort, the_refiner = symbol("halfcat_sort_list"), symbol("halfcat_refine")


@primitive
def bit_length(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.sub(WORD(64), builder.ctlz(value, ir.IntType(1)(0)))


@compiled
def counting_sort(source: Any, target: Any, count: int, shift: int, width: int, counters: Any) -> None:
    """Sort by one digit. Each digit's counter is left at the end of its entries."""
    mask, start = (1 << width) - 1, 0
    memset(counters, 0, 8 << width)
    for i in range(count):
        counters[source[i] >> shift & mask] += 1
    for digit in range(mask + 1):
        counters[digit], start = start, start + counters[digit]
    for i in range(count):
        entry = source[i]
        place = counters[entry >> shift & mask]
        counters[entry >> shift & mask] = place + 1
        target[place] = entry


@compiled
def sort_by_digits(source: Any, spare: Any, result: Any, count: int, low: int, bits: int) -> None:
    """Least significant digit first. ``result`` is ``source`` or ``spare``."""
    passes = ceil_div(bits, imin(DIGIT_BITS, imax(bit_length(count) - 1, 4))) if count > 1 else 0
    width, counters = ceil_div(bits, imax(passes, 1)), new_counters()
    for k in range(passes):
        counting_sort(source, spare, count, low + k * width, width, counters)
        source, spare = spare, source
    if address_of(source) != address_of(result):
        memcpy(result, source, 8 * count)


@compiled
def radix_sort(entries: Any, spare: Any, count: int, low: int, bits: int) -> None:
    """Sort by the ``bits`` bits above the ``low`` ones. Any above those are 0."""
    if count < 8 * CACHED_ENTRIES or bits <= DIGIT_BITS:
        sort_by_digits(entries, spare, entries, count, low, bits)
        return
    varying, ends, start = 0, new_counters(), 0
    for i in range(count):
        varying |= entries[i] ^ entries[0]
    bits = bit_length(varying >> low)
    width = imin(imin(bit_length(udiv(count, CACHED_ENTRIES)), DIGIT_BITS), bits)
    counting_sort(entries, spare, count, low + bits - width, width, ends)
    for digit in range(1 << width):
        part, room = words_at(address_of(spare) + 8 * start), words_at(address_of(entries) + 8 * start)
        sort_by_digits(part, room, room, ends[digit] - start, low, bits - width)
        start = ends[digit]


@compiled
def coordinate_address(groups: Groups, entry: int, d: int) -> int:
    position, split = entry & (1 << groups.position_bits) - 1, groups.lists[0].count
    given = groups.lists[0 + (position >= split)]
    position -= select(position >= split, split, 0)
    return given.address + d * given.axis_step + position * given.entry_step


@compiled
def coordinate(groups: Groups, entry: int, d: int) -> int:
    """An entry's coordinate on one axis, read again from its list."""
    return index_at(coordinate_address(groups, entry, d), groups.wrap)


@compiled
def fetch_cut_bits(groups: Groups, entry: int) -> None:
    for d in range(groups.rank):
        if groups.cuts[d]:
            prefetch(coordinate_address(groups, entry, d))


@compiled
def differ(groups: Groups, entry: int, other: int) -> bool:
    """Whether two entries with one key differ in the bits that were cut from it."""
    found = False
    for d in range(groups.rank):
        if groups.cuts[d]:
            found |= coordinate(groups, entry, d) != coordinate(groups, other, d)
    return found


@compiled
def sort_by_cut_bits(groups: Groups, run: Any, count: int) -> None:
    """Sort entries with one key, by as many more bits at a time as fit, the last first. The key is lost."""
    shift = groups.position_bits
    for d in range(groups.rank - 1, -1, -1):
        for low in range(0, groups.cuts[d], 63 - shift):
            bits = imin(63 - shift, groups.cuts[d] - low)
            for i in range(count):
                part = coordinate(groups, run[i], d) >> low & (1 << bits) - 1
                run[i] = part << shift | run[i] & (1 << shift) - 1
            radix_sort(run, groups.starts, count, shift, bits)


@compiled
def refine(address: int) -> int:
    """Finish sorting wide entries, and give each the number of its segment for a key."""
    groups, start, segment, fetched = as_groups(address), 0, -1, 0
    entries, shift = groups.entries, groups.position_bits
    total = groups.lists[0].count + groups.lists[1].count
    while start < total:
        first, end, is_mixed = entries[start], start + 1, False
        while end < total and entries[end] >> shift == first >> shift:
            for i in range(imax(fetched, end), imin(end + AHEAD, total)):
                fetch_cut_bits(groups, entries[i])
            fetched = end + AHEAD
            is_mixed, end = is_mixed or differ(groups, first, entries[end]), end + 1
        if is_mixed:
            sort_by_cut_bits(groups, words_at(address_of(entries) + 8 * start), end - start)
        for i in range(start, end):
            segment += i == start or (is_mixed and differ(groups, entries[i - 1], entries[i]))
            entries[i], groups.keys[segment] = segment << shift | entries[i] & (1 << shift) - 1, first
        start = end
    return 0


@compiled
def sort_list(address: int, which: int) -> int:
    """Pack one list into its part of ``entries`` and sort it there, unless it is in order."""
    groups = as_groups(address)
    given, first = groups.lists[which], groups.lists[0].count if which else 0
    entries, count, step = words_at(address_of(groups.entries) + 8 * first), given.count, given.entry_step
    ordered, wrap = True, groups.wrap
    for d in range(groups.rank):
        at, size, shift, before = given.address + d * given.axis_step, groups.sizes[d], groups.shifts[d], 0
        ordered, cut = True, groups.cuts[d]
        for i in range(count):
            index = index_at(at + i * step, wrap)
            if not is_below(index, size):
                return atomic_or(groups.status, SHAPE_MISMATCH)
            entry = (entries[i] if d else first + i) | index >> cut << shift
            entries[i], ordered, before = entry, ordered & (before <= entry), entry
    if not ordered:
        spare = words_at(address_of(groups.starts) + 8 * first)
        radix_sort(entries, spare, count, groups.position_bits, groups.key_bits)
    return 0


@compiled
def interleave(source: Any, target: Any, split: int, total: int) -> None:
    """Merge the sorted runs before and after ``split``, without a branch on the data.

    Each step waits for the one before, so a merge from the back runs beside the one from the front.
    """
    i, j, i_end, j_end = 0, split, split, total
    while i < i_end and j < j_end:
        for _ in range(imin(i_end - i, j_end - j)):
            a, b, c, d = source[i], source[j], source[i_end - 1], source[j_end - 1]
            target[i + j - split], target[i_end + j_end - split - 1] = imin(a, b), imax(c, d)
            i, j, i_end, j_end = i + (a < b), j + (a >= b), i_end - (c > d), j_end - (c <= d)
    rest, left = i if i < i_end else j, i_end - i + j_end - j
    memcpy(address_of(target) + 8 * (i + j - split), address_of(source) + 8 * rest, 8 * left)


@compiled
def keep_shared(entries: Any, total: int, shift: int, split: int) -> int:
    """Keep the segments that have entries from both lists. Returns how many entries are left."""
    kept = start = opened_early = shared = 0
    key, mask = -1, (1 << shift) - 1
    for i in range(total):  # without a branch on the data, which would be mispredicted
        entry = entries[i]
        opens, early, key = entry >> shift != key, entry & mask < split, entry >> shift
        kept = select(opens & (shared == 0), start, kept)
        start, opened_early = select(opens, kept, start), select(opens, early, opened_early)
        entries[kept], kept, shared = entry, kept + 1, opened_early & (1 - early)
    return kept if shared else start


@compiled
def lay_out(groups: Groups) -> bool:
    """Share out the bits of an entry, and say whether the lists can be grouped."""
    groups.position_bits = bit_length(groups.lists[0].count + groups.lists[1].count)
    free, groups.key_bits, groups.is_wide = 63 - groups.position_bits, 0, 0
    for d in range(groups.rank):
        bits = bit_length(imax(groups.sizes[d] - 1, 0))
        groups.cuts[d] = imax(bits - (free - groups.key_bits), 0)
        groups.key_bits += bits - groups.cuts[d]
        groups.shifts[d], groups.is_wide = groups.key_bits, groups.is_wide | (groups.cuts[d] > 0)
    for d in range(groups.rank):
        groups.shifts[d] = groups.position_bits + groups.key_bits - groups.shifts[d]
    return groups.position_bits < (32 if groups.is_wide else 48)


@compiled
def pack(groups: Groups) -> bool:
    """``lay_out``, for a caller that needs whole coordinates in the key."""
    return lay_out(groups) and not groups.is_wide


@compiled
def reserve(groups: Groups) -> bool:
    """Allocate the working space. ``release`` must follow."""
    total = groups.lists[0].count + groups.lists[1].count
    groups.nbytes, groups.status[0] = 8 * (2 + groups.is_wide) * (total + 1), OK
    groups.entries = groups.memory = allocate_scratch(groups.nbytes)
    groups.starts, groups.keys = groups.memory + 8 * (total + 1), groups.memory + 16 * (total + 1)
    return groups.memory != 0


@compiled
def find_segments(groups: Groups, shared_only: int) -> None:
    """Each list has been sorted."""
    split, total = groups.lists[0].count, groups.lists[0].count + groups.lists[1].count
    if split:
        interleave(groups.entries, groups.starts, split, total)
        groups.entries, groups.starts = address_of(groups.starts), address_of(groups.entries)
    if groups.is_wide:
        call(the_refiner(), groups)
    entries, starts, shift = groups.entries, groups.starts, groups.position_bits
    if shared_only:
        total = keep_shared(entries, total, shift, split)
    count, key = 0, -1
    for i in range(total):
        starts[count] = i
        count, key = count + (entries[i] >> shift != key), entries[i] >> shift
    starts[count], groups.count = total, count


@compiled
def group(groups: Groups, shared_only: int) -> int:
    """Find the segments of packed lists, or decline a coordinate out of range. ``release`` must follow."""
    if not reserve(groups):
        return NO_MEMORY
    first, second = groups.lists[0].count, groups.lists[1].count
    # One list keeps one thread busy, and is worth only letting go of the GIL.
    work = imin(first, second) * 2 * SORT_COST if first else imin(second * SORT_COST, THREAD_WORK)
    status = run_parallel(the_sort(), address_of(groups), 2, work) | groups.status[0]
    if status == OK:
        find_segments(groups, shared_only)
    return status


@compiled
def release(groups: Groups) -> int:
    return free_scratch(groups.memory, groups.nbytes)


def sort_list_unit() -> list[Any]:
    return [sort_list, refine]
