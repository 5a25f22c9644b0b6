"""Compiled: deals the entries of a scatter into buckets, by the part of the target that they go to.

The places of one bucket are few enough that a float64 total for each stays in cache. A bucket is a chain of
pages, so one pass fills them all, and its entries keep their order.
"""

from ctypes import POINTER, Structure, c_int64, c_uint16, sizeof

from halfcat.core.status import OK, SHAPE_MISMATCH
from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import atomic_or, ceil_div, imin, memset, udiv
from halfcat.kernels.math.gather_scatter import INDEX, SOURCE, index_at, is_below
from halfcat.kernels.math.iterator import TARGET, LoopBlock, allocate_scratch
from halfcat.runtime.state import Atomic

#: A bucket's part of the target. Trades totals that stay in cache against the number of pages being filled.
BUCKET_BITS = 16
BUCKET_BYTES = 1 << BUCKET_BITS
#: Entries in a page. Trades the room that a bucket leaves empty against following links.
PAGE = 256
LAST_PAGE = 1 << 62


class Entry(Structure):
    """``offset`` counts bytes from the start of the bucket's part of the target."""

    _fields_ = (("offset", c_uint16), ("half", c_uint16))


class Buckets(Structure):
    """A page is named by the number of its first entry. No entry has number 0, which means none.

    The block's entries are cut into ``parts``, which are dealt side by side, each into chains of its own.
    """

    _fields_ = (
        ("block", POINTER(LoopBlock)),
        *words("start", "span"),  # of the block's target, in bytes
        *words("count", "parts", "part_pages"),
        *words("chains"),  # of one part: `count`, and a gap that keeps the parts on separate cache lines
        ("ends", POINTER(c_int64)),  # for each part and bucket, the number after that of its last entry
        ("firsts", POINTER(c_int64)),  # and its first page
        ("links", POINTER(c_int64)),  # for each page, the next, or LAST_PAGE
        ("entries", POINTER(Entry)),
        *words("nbytes"),  # of the scratch that holds these four
        *words("tasks"),  # that add up the buckets
        ("status", Atomic),
    )


new_buckets, as_buckets, as_halves = on_stack(Buckets), pointer_to(Buckets), pointer_to(c_uint16)
ENTRY_BYTES, HALF_OFFSET = sizeof(Entry), Entry.half.offset


@compiled
def reserve(buckets: Buckets, block: LoopBlock, parts: int) -> bool:
    """Allocate ``nbytes`` of scratch at ``ends``, which the caller frees."""
    target = block.operands[TARGET]
    down, across = (block.rows - 1) * target.row, (block.cols - 1) * target.col
    along = (block.extent - 1) * target.jump
    buckets.start = target.at + imin(down, 0) + imin(across, 0) + imin(along, 0)
    buckets.span = abs(down) + abs(across) + abs(along) + 2
    buckets.block, buckets.parts, buckets.status[0] = address_of(block), parts, OK
    buckets.count = ceil_div(buckets.span, BUCKET_BYTES)
    buckets.chains = buckets.count + (16 if parts > 1 else 0)
    most = ceil_div(block.rows, parts) * block.cols if block.rows > 1 else ceil_div(block.cols, parts)
    buckets.part_pages = udiv(most, PAGE) + imin(buckets.count, most)
    pages, chain_bytes = 1 + parts * buckets.part_pages, 8 * parts * buckets.chains
    buckets.nbytes = 2 * chain_bytes + pages * (8 + PAGE * ENTRY_BYTES)
    memory = allocate_scratch(buckets.nbytes)
    buckets.ends, buckets.firsts = memory, memory + chain_bytes
    buckets.links, buckets.entries = memory + 2 * chain_bytes, memory + 2 * chain_bytes + 8 * pages
    if memory:
        memset(memory, 0, 2 * chain_bytes)
    return memory != 0


@compiled
def open_page(buckets: Buckets, chain: int, end: int, page: int) -> None:
    if end:
        buckets.links[udiv(end - 1, PAGE)] = page
    else:
        buckets.firsts[chain] = page
    buckets.links[udiv(page, PAGE)] = LAST_PAGE


@compiled
def deal(address: int, part: int) -> int:
    """Deal some rows of the block, or some of its only row. An index out of range sets the status."""
    buckets = as_buckets(address)
    block, chains, unused = buckets.block, part * buckets.chains, (1 + part * buckets.part_pages) * PAGE
    target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
    length = block.rows if block.rows > 1 else block.cols
    first, end = udiv(length * part, buckets.parts), udiv(length * (part + 1), buckets.parts)
    top, bottom, left, right = (first, end, 0, block.cols) if block.rows > 1 else (0, 1, first, end)
    ends, entries = words_at(address_of(buckets.ends) + 8 * chains), buckets.entries
    # In locals, since any store could be to the structs for all that LLVM knows.
    extent, wrap, jump = block.extent, block.wrap, target.jump
    target_col, source_col, index_col = target.col, source.col, index.col
    for row in range(top, bottom):
        base = target.at + row * target.row - buckets.start
        start, picks = source.at + row * source.row, index.at + row * index.row
        for col in range(left, right):
            i = index_at(picks + col * index_col, 0)
            if not is_below(i, extent):
                i += wrap * (i < 0)
                if not is_below(i, extent):
                    return atomic_or(buckets.status, SHAPE_MISMATCH)
            place = base + col * target_col + i * jump
            number = ends[place >> BUCKET_BITS]
            if number & PAGE - 1 == 0:
                open_page(buckets, chains + (place >> BUCKET_BITS), number, unused)
                number, unused = unused, unused + PAGE
            ends[place >> BUCKET_BITS] = number + 1
            entry, half = entries[number], as_halves(start + col * source_col)[0]
            entry.offset, entry.half = place & BUCKET_BYTES - 1, half
    return 0
