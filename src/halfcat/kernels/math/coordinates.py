"""Compiled: the builtin that works on the int64 indices of a sparse tensor, a contiguous row for each dim.

With the arguments ``(shape, indices)``, CHECK returns the indices, COPY a copy of them, LOCATE each entry's
position in the flattened sparse dims, and GROUP the distinct columns in order and each entry's place among
them. With ``(row, wanted)``, two vectors, MATCH returns the pairs of positions at which they are equal. So
does SEARCH, with ``(row, wanted, size)``, for a few wanted keys and a sorted row of keys below ``size``.
"""

from ctypes import POINTER, Structure
from typing import Any

from halfcat.core.build import new_view
from halfcat.core.status import NO_MEMORY, OK, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.core.table import View, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import (
    as_tuple,
    atomic_or,
    ceil_div,
    imax,
    imin,
    incref,
    memcpy,
    memset,
    new_tuple,
    select,
    symbol,
    unbox,
)
from halfcat.kernels.math.call import Call, as_builtin, read_indices, step_of
from halfcat.kernels.math.gather_scatter import any_outside
from halfcat.kernels.math.grouping import Groups, bit_length, group, lay_out, new_groups, release
from halfcat.kernels.math.iterator import allocate_scratch, free_scratch, run_parallel
from halfcat.kernels.math.merge import new_integers, read_shape, write_indices
from halfcat.kernels.math.state import CHECK, COPY, GROUP, LOCATE, MATCH, SEARCH
from halfcat.kernels.simd.lanes import spans
from halfcat.kernels.simd.vectors import repeated
from halfcat.runtime.state import Atomic

#: Entries in a task, whose positions stay in cache from one dim to the next.
CHUNK = 4096
#: A search of a sorted row for one key costs about as much as looking up this many entries by hash.
SEARCHED_ENTRIES = 16
#: 2^64 over the golden ratio, as a signed word. Its products spread any run of keys evenly.
SCATTERING = 0x9E3779B97F4A7C15 - 2**64


class Scan(Structure):
    _fields_ = (("groups", POINTER(Groups)), *words("job", "result"), ("status", Atomic))


new_scan, as_scan, the_task = on_stack(Scan), pointer_to(Scan), symbol("halfcat_scan_task")
bucket_of = primitive(lambda builder, key, shift: builder.lshr(builder.mul(key, WORD(SCATTERING)), shift))


@primitive
def add_dim(builder: Any, positions: Any, row: Any, count: Any, size: Any) -> None:
    for span in spans(builder, count):
        outer = builder.mul(span.load(positions, WORD), repeated(builder, size))
        span.store(positions, builder.add(outer, span.load(row, WORD)))


@compiled
def scan_task(address: int, task: int) -> int:
    scan, first = as_scan(address), task * CHUNK
    given, sizes = scan.groups.lists[1], scan.groups.sizes
    count = imin(CHUNK, given.count - first)
    for d in range(scan.groups.rank):
        row = given.address + d * given.axis_step + 8 * first
        if any_outside(row, count, sizes[d], 0):
            return atomic_or(scan.status, SHAPE_MISMATCH)
        if scan.job == LOCATE and d:
            add_dim(scan.result + 8 * first, row, count, sizes[d])
        elif scan.job != CHECK:
            memcpy(scan.result + 8 * (d * given.count + first), row, 8 * count)
    return 0


@compiled
def is_dense(view: View) -> bool:
    """Whether its last axis is contiguous."""
    return view.sizes[view.rank - 1] == 1 or step_of(view, view.rank - 1) == 8


@compiled
def new_pair(job: Call, rows: int, first_count: int, second_count: int) -> int:
    """Make the result a pair of int64 arrays, which the first two views describe."""
    job.result = new_tuple(2)
    if job.result == 0:
        return NO_MEMORY
    made = as_tuple(job.result).items
    made[0] = new_integers(job, job.views[0], rows, first_count)
    made[1] = new_integers(job, job.views[1], 0, second_count) if made[0] else 0
    return OK if made[1] else NO_MEMORY


@compiled
def write_places(job: Call, groups: Groups) -> int:
    status = new_pair(job, groups.rank, groups.count, groups.lists[1].count)
    if status == OK:
        write_indices(groups, job.views[0].address)
        places, place, key = words_at(job.views[1].address), -1, -1
        for i in range(groups.lists[1].count):
            entry = groups.entries[i]
            place, key = place + (entry >> groups.position_bits != key), entry >> groups.position_bits
            places[entry & (1 << groups.position_bits) - 1] = place
    return status


@compiled
def pair_up(job: Call, row: View, wanted: View, memory: Any, bits: int) -> int:
    """Chain the wanted keys by bucket, and walk the chains twice: to count the pairs, and to list them."""
    count, keys = wanted.sizes[0], words_at(row.address)
    heads, links = words_at(address_of(memory) + 16 * count), words_at(address_of(memory) + 8 * count)
    memcpy(memory, wanted.address, 8 * count)
    memset(heads, 0xFF, 8 << bits)
    for i in range(count - 1, -1, -1):
        bucket = bucket_of(memory[i], 64 - bits)
        links[i], heads[bucket] = heads[bucket], i
    candidates, kept = words_at(address_of(heads) + (8 << bits)), 0
    for i in range(row.sizes[0]):  # without a branch on the data, which would be mispredicted
        candidates[kept], kept = i, kept + (heads[bucket_of(keys[i], 64 - bits)] >= 0)
    room = found = 0
    for listing in range(2):
        room, found = found, 0
        if listing and new_pair(job, 0, room, room):
            return NO_MEMORY
        for k in range(kept):
            i = candidates[k]
            link = heads[bucket_of(keys[i], 64 - bits)]
            while link >= 0:
                if found < room:  # a pair that is no match is overwritten by the next
                    words_at(job.views[0].address)[found], words_at(job.views[1].address)[found] = i, link
                found, link = found + (memory[link] == keys[i]), links[link]
    return OK if found == room else UNSUPPORTED  # they differ if another thread is writing to the row


@compiled
def count_below(keys: Any, count: int, bound: int) -> int:
    """How many of the sorted keys are less than ``bound``."""
    first = 0
    while count > 1:
        first, count = first + select(keys[first + (count >> 1)] < bound, count >> 1, 0), count - (count >> 1)
    return first + (keys[first] < bound)


@compiled
def search(job: Call, row: View, wanted: View, runs: Any) -> int:
    """Find where each wanted key starts and ends in the row, and then list the pairs."""
    keys, found = words_at(row.address), 0
    for k in range(wanted.sizes[0]):
        key = words_at(wanted.address)[k]
        runs[2 * k] = count_below(keys, row.sizes[0], key)
        runs[2 * k + 1] = imax(count_below(keys, row.sizes[0], key + 1), runs[2 * k])
        found += runs[2 * k + 1] - runs[2 * k]
    if new_pair(job, 0, found, found):
        return NO_MEMORY
    sources, places, found = words_at(job.views[0].address), words_at(job.views[1].address), 0
    for k in range(wanted.sizes[0]):
        for i in range(runs[2 * k], runs[2 * k + 1]):
            sources[found], places[found], found = i, k, found + 1
    return OK


@compiled
def match(job: Call, args: Any) -> int:
    row, wanted = job.views[2], job.views[3]
    status = read_indices(job, row, args[0])
    status = status if status else read_indices(job, wanted, args[1])
    if status or row.rank != 1 or wanted.rank != 1 or not (is_dense(row) and is_dense(wanted)):
        return status if status else UNSUPPORTED
    # Buckets are mostly empty where entries outnumber the keys, so that most need one look and no branch.
    bits = bit_length(imin(2 * wanted.sizes[0] + row.sizes[0], imax(16 * wanted.sizes[0], 2048)))
    searches, keys, count = job.flags == SEARCH, words_at(row.address), row.sizes[0]
    if searches and (
        wanted.sizes[0] * SEARCHED_ENTRIES > count or keys[0] < 0 or keys[count - 1] >= unbox(args[2])
    ):
        return UNSUPPORTED
    nbytes = 16 * wanted.sizes[0] + (0 if searches else (8 << bits) + 8 * count)
    memory, status = allocate_scratch(nbytes), NO_MEMORY
    if memory and searches:
        status = search(job, row, wanted, words_at(memory))
    elif memory:
        status = pair_up(job, row, wanted, words_at(memory), bits)
    free_scratch(memory, nbytes)
    return status


@compiled
def coordinates(job: Call, args: Any, count: int) -> int:
    if job.flags == MATCH or job.flags == SEARCH:
        return match(job, args)
    indices, groups, scan = new_view(), new_groups(), new_scan()
    status = read_indices(job, indices, args[1])
    if status or indices.rank != 2 or not is_dense(indices):
        return status if status else UNSUPPORTED
    groups.rank, groups.wrap, groups.lists[0].count = indices.sizes[0], 0, 0
    given = groups.lists[1]
    given.address, given.count = indices.address, indices.sizes[1]
    given.axis_step, given.entry_step = step_of(indices, 0), 8
    if not read_shape(groups, as_tuple(args[0])) or (job.flags == GROUP and not lay_out(groups)):
        return UNSUPPORTED
    if job.flags == GROUP:
        status = group(groups, 0)
        status = status if status else write_places(job, groups)
        release(groups)
        return status
    scan.groups, scan.job, scan.status[0] = address_of(groups), job.flags, OK
    if job.flags == CHECK:
        incref(args[1])
        job.result = args[1]
    else:
        job.result = new_integers(job, job.views[0], groups.rank if job.flags == COPY else 0, given.count)
        scan.result = job.views[0].address
    if job.result == 0:
        return NO_MEMORY
    failed = run_parallel(
        the_task(),
        address_of(scan),
        ceil_div(given.count, CHUNK),
        (2 if job.flags == CHECK else 4) * given.count * groups.rank,
    )
    return failed if failed else scan.status[0]


def scan_task_unit() -> list[Any]:
    return [scan_task]


def coordinates_unit() -> list[Any]:
    return [as_builtin(coordinates)]
