"""Compiled: cuts the whole of a simplified table into tiles, the unit of work for a thread."""

from halfcat.core.table import WIDTH_MASK
from halfcat.jit.compiler import compiled
from halfcat.jit.system import ceil_div, imax, imin, udiv
from halfcat.kernels.cpu.state import Job
from halfcat.kernels.simd.vectors import CACHE_LINE

#: Bounds on a tile, which is an eighth of the whole. Larger ones prefetch better; smaller ones stay in
#: cache from one piece to the next, and share out more evenly.
SMALL_TILE_BYTES, LARGE_TILE_BYTES = 128 * 1024, 256 * 1024
#: Bytes of one piece that a tile should hold, to be worth the call of a kernel.
VISIT_BYTES = 2048
#: The bound on a tile that is copied in strips.
HUGE_TILE_BYTES = 1024 * 1024
#: What a strip should hold in all, for each kernel call, and for each if the result is streamed. Short strips
#: overlap reading with writing better, and long ones spend less on calls.
STRIP_BYTES, CALL_BYTES, STREAMED_CALL_BYTES = 4 * 1024, 768, 256
#: The stack space for a strip that is streamed, and the most kernel calls that are listed at once.
MAX_STRIP_BYTES, MAX_LISTED = 64 * 1024, 128
#: The CPU's own prefetcher follows this many pieces better than prefetch instructions do.
FEW_PIECES = 4


@compiled
def shape_strips(job: Job) -> None:
    """Divide the tiles into strips along their outermost axis, if they are long enough for two."""
    table, tile, whole, layout = job.table, job.tile, job.table.whole.dims, job.table.pieces[0].layout
    lead = 0
    while lead < table.axis and tile[lead] == 1:
        lead += 1
    if lead >= table.axis:
        return
    calls = 1 if job.interleaved else ceil_div(table.count * tile[table.axis], whole[table.axis].size)
    nbytes, dense = table.whole.dtype_code & WIDTH_MASK, True  # of one index of `lead`
    for d in range(table.rank - 1, lead, -1):
        dense &= tile[d] == whole[d].size and whole[d].stride == nbytes
        nbytes *= tile[d]
        calls *= 1 if d == layout.rows or d == layout.cols or d == table.axis else tile[d]
    wanted = imax(calls * (STREAMED_CALL_BYTES if job.stream else CALL_BYTES), STRIP_BYTES)
    if job.stream and calls <= MAX_LISTED:
        wanted = imin(wanted, MAX_STRIP_BYTES)
    strip = imax(udiv(wanted, nbytes), 1)
    # An interleave takes whole vectors, and a stream whole cache lines.
    unit = CACHE_LINE if job.interleaved else ceil_div(CACHE_LINE, nbytes & -nbytes)
    if job.interleaved or (job.stream and unit * nbytes <= MAX_STRIP_BYTES):
        strip = imax(strip - strip % unit, unit)
    if 2 * strip > tile[lead]:
        return
    job.strip, job.lead, job.strip_ahead = strip, lead, strip << job.stream
    job.dense = (
        dense and whole[lead].stride == nbytes and (strip * nbytes <= MAX_STRIP_BYTES or not job.stream)
    )
    if tile[lead] < whole[lead].size:
        job.tiles = udiv(job.tiles, ceil_div(whole[lead].size, tile[lead]))
        tile[lead] -= tile[lead] % strip
        job.tiles *= ceil_div(whole[lead].size, tile[lead])


@compiled
def shape_tiles(job: Job, budget: int) -> int:
    """Turn the least wanted ``job.tile`` into one of about ``budget`` elements, and never more.

    Returns the bytes of the average piece in a tile that spans the axes inside the table's.
    """
    table, tile = job.table, job.tile
    rank, axis, whole = table.rank, table.axis, table.whole.dims
    # Thicken the axes outside the table's axis until a tile holds enough of the average piece.
    visit = job.bytes
    for d in range(axis):
        visit = udiv(visit, whole[d].size)
    visit = piece_run = imax(udiv(visit, table.count), 1)
    for d in range(axis - 1, -1, -1):
        tile[d] = imax(tile[d], imin(whole[d].size, ceil_div(VISIT_BYTES, visit)))
        visit *= tile[d]
    # Shrink to the budget by halving the longest side, then grow to it from the innermost axis.
    size = budget + 1
    while size > budget:
        size, longest = 1, 0
        for d in range(rank):
            tile[d] = imin(tile[d], whole[d].size)
            size *= tile[d]
            if tile[d] > tile[longest]:
                longest = d
        if size > budget:
            tile[longest] = ceil_div(tile[longest], 2)
    job.tiles = 1
    for d in range(rank - 1, -1, -1):
        size = udiv(size, tile[d])
        tile[d] = whole[d].size
        if size * tile[d] > budget:
            room = udiv(budget, size)
            count = ceil_div(tile[d], room)
            tile[d] = imin(room, ceil_div(tile[d], count) + 63 & -64)  # even, and whole vectors
            extent = table.pieces[0].extent
            if d == axis and extent < tile[d]:  # where the pieces are alike, cut between them
                tile[d] -= tile[d] % extent
            job.tiles *= ceil_div(whole[d].size, tile[d])
        size *= tile[d]
        if d < axis:
            piece_run *= tile[d]

    return piece_run
