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
#: Bounds on a band, and what it should hold of each piece. Short ones overlap reading with writing better,
#: and long ones spend less on calls.
SHORT_BAND_BYTES, LONG_BAND_BYTES, BAND_VISIT_BYTES = 4 * 1024, 32 * 1024, 512


@compiled
def shape_bands(job: Job) -> bool:
    """Cut a dense whole into bands, if it can be: runs of it that cross every piece, ``batch`` to a tile.

    Pieces too narrow to be streamed are put together in cache a band at a time, and the band is streamed.
    Bands span the axes inside ``lead``. ``job.tile`` is then the shape of a band.
    """
    table, tile, whole = job.table, job.tile, job.table.whole.dims
    wanted = imin(imax(table.count * BAND_VISIT_BYTES, SHORT_BAND_BYTES), LONG_BAND_BYTES >> 1)
    lead, nbytes = table.rank - 1, table.whole.dtype_code & WIDTH_MASK
    while lead and whole[lead].stride == nbytes:
        if lead < table.axis and nbytes * whole[lead].size > wanted:
            break
        lead, nbytes = lead - 1, nbytes * whole[lead].size
    step = (
        CACHE_LINE if job.interleaved else ceil_div(CACHE_LINE, nbytes & -nbytes)
    )  # whole vectors, or whole lines
    length = imin(ceil_div(wanted, nbytes * step) * step, udiv(LONG_BAND_BYTES, nbytes))
    if whole[lead].stride != nbytes or lead >= table.axis or length * nbytes < table.count * CACHE_LINE * 2:
        return False
    job.bands, job.lead, job.batch = 1, lead, udiv(LARGE_TILE_BYTES, length * nbytes)
    for d in range(table.rank):
        tile[d] = 1 if d < lead else length if d == lead else whole[d].size
        job.bands *= ceil_div(whole[d].size, tile[d])
    job.tiles = ceil_div(job.bands, job.batch)
    return True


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
