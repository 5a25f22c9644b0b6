"""Compiled: cuts a simplified table into tiles, and decides its threads, streaming and prefetching."""

from halfcat.cpu.choice import CONTIGUOUS, CROSSED, choose_kernel, goes_without, the_kernels
from halfcat.cpu.state import CACHE_LINE, STREAMED_RUN, Job
from halfcat.jit.compiler import compiled
from halfcat.jit.system import ceiling, least, most, quotient
from halfcat.plan.build import as_form
from halfcat.plan.table import WIDTH_MASK
from halfcat.plan.verdicts import INPUT_BYTES, TINY_BYTES

#: Bounds on a tile, which is an eighth of the whole. Larger ones prefetch better; smaller ones stay in
#: cache from one piece to the next, and share out more evenly.
SMALL_TILE_BYTES, LARGE_TILE_BYTES = 128 * 1024, 256 * 1024
#: A tile's bytes before or after a cast that is staged, which bounds the stack space that staging takes.
STAGED_BYTES = 32 * 1024
#: Bytes of one piece that a tile should hold, to repay the call of a kernel.
VISIT_BYTES = 2048
#: Work, counted in plainly copied bytes, that repays one more thread.
THREAD_BYTES = 256 * 1024
#: What starting a run costs, counted in the same way.
RUN_COST = 32
#: From this size the result would not stay in cache, so it is streamed past it.
STREAM_BYTES = 32 * 1024 * 1024
#: From this much work, pieces and their rows are unlikely to be in cache, so they are fetched ahead.
PREFETCH_BYTES = 2 * 1024 * 1024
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
    wanted = least(most(table.count * BAND_VISIT_BYTES, SHORT_BAND_BYTES), LONG_BAND_BYTES >> 1)
    lead, nbytes = table.rank - 1, table.whole.element & WIDTH_MASK
    while (
        whole[lead].stride == nbytes and lead and (lead >= table.axis or nbytes * whole[lead].size <= wanted)
    ):
        lead, nbytes = lead - 1, nbytes * whole[lead].size
    step = ceiling(CACHE_LINE, nbytes & -nbytes)  # which makes whole cache lines
    length = least(ceiling(wanted, nbytes * step) * step, quotient(LONG_BAND_BYTES, nbytes))
    if whole[lead].stride != nbytes or lead >= table.axis or length * nbytes < table.count * CACHE_LINE * 2:
        return False
    job.bands, job.lead, job.batch = 1, lead, quotient(LARGE_TILE_BYTES, length * nbytes)
    for d in range(table.rank):
        tile[d] = 1 if d < lead else length if d == lead else whole[d].size
        job.bands *= ceiling(whole[d].size, tile[d])
    job.tiles = ceiling(job.bands, job.batch)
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
        visit = quotient(visit, whole[d].size)
    visit = piece_run = most(quotient(visit, table.count), 1)
    for d in range(axis - 1, -1, -1):
        tile[d] = most(tile[d], least(whole[d].size, ceiling(VISIT_BYTES, visit)))
        visit *= tile[d]
    # Shrink to the budget by halving the longest side, then grow to it from the innermost axis.
    size = budget + 1
    while size > budget:
        size, longest = 1, 0
        for d in range(rank):
            tile[d] = least(tile[d], whole[d].size)
            size *= tile[d]
            if tile[d] > tile[longest]:
                longest = d
        if size > budget:
            tile[longest] = ceiling(tile[longest], 2)
    job.tiles = 1
    for d in range(rank - 1, -1, -1):
        size = quotient(size, tile[d])
        tile[d] = whole[d].size
        if size * tile[d] > budget:
            room = quotient(budget, size)
            count = ceiling(tile[d], room)
            tile[d] = least(room, ceiling(tile[d], count) + 63 & -64)  # even, and whole vectors
            extent = table.pieces[0].extent
            if d == axis and extent < tile[d]:  # where the pieces are alike, cut between them
                tile[d] -= tile[d] % extent
            job.tiles *= ceiling(whole[d].size, tile[d])
        size *= tile[d]
        if d < axis:
            piece_run *= tile[d]

    return piece_run


@compiled
def schedule(job: Job) -> int:
    """Fill in the job and the forms' kernels. Returns 0, or the key of a kernel that is not loaded."""
    table, tile = job.table, job.tile
    whole, width = table.whole.dims, table.whole.element & WIDTH_MASK
    job.bytes, job.woven = width, 0
    for d in range(table.rank + 1):
        job.bytes *= whole[d].size
        tile[d] = 1
    work = job.bytes + table.count * INPUT_BYTES
    job.frugal &= work < TINY_BYTES
    budget = quotient(most(least(job.bytes >> 3, LARGE_TILE_BYTES), SMALL_TILE_BYTES), width)

    job.stream, job.distant, job.bands, job.ahead = (
        job.bytes >= STREAM_BYTES,
        job.bytes > PREFETCH_BYTES,
        0,
        0,
    )
    banded = job.stream and not table.cut and not table.fill
    shortest_run, widest, missing, at = job.bytes, width, 0, table.forms
    while at < table.forms_end:
        form = as_form(at)
        at += table.form_bytes
        manner = choose_kernel(job, form)
        missing, widest = (
            least(missing, least(form.kernel, form.gather)),
            most(widest, form.element & WIDTH_MASK),
        )
        if form.gather:
            budget, banded = least(budget, quotient(STAGED_BYTES, widest)), False
        # Fetching ahead loses where a piece's rows lie far apart, each on a page of its own.
        banded &= manner != CROSSED and abs(form.dims[form.rows].stride) <= 2 * whole[form.rows].stride
        if manner == CONTIGUOUS:
            shortest_run = least(shortest_run, most(form.dims[form.cols].size, 1) * width)
        elif form.cols != table.rank:
            by_element = form.kernel == the_kernels().addresses[0] or form.gather
            shortest_run = least(shortest_run, width if by_element else RUN_COST)

    most_threads = quotient(2 * work, THREAD_BYTES)  # below this, moving memory between cores costs more
    work += quotient(job.bytes, shortest_run) * RUN_COST + quotient(job.bytes, width) * (widest - width)
    job.threads = most(least(quotient(work, THREAD_BYTES), most_threads), 1)
    if not (banded and shortest_run < STREAMED_RUN and shape_bands(job)):
        job.fetched = shape_tiles(job, budget)
        if job.fetched <= 2 * VISIT_BYTES and work > PREFETCH_BYTES:
            job.ahead = ceiling(VISIT_BYTES, job.fetched)
    job.frugal &= missing != 0 and goes_without(job.bytes)
    return -missing
