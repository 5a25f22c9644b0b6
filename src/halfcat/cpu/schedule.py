"""Compiled: decides a simplified table's kernels, tiles, threads, streaming and prefetching."""

from halfcat.cpu.choice import CONTIGUOUS, CROSSED, MAX_PACKED, choose_kernel, goes_without, the_kernels
from halfcat.cpu.state import STREAMED_RUN, Job
from halfcat.cpu.tiles import LARGE_TILE_BYTES, SMALL_TILE_BYTES, VISIT_BYTES, shape_bands, shape_tiles
from halfcat.jit.compiler import compiled
from halfcat.jit.system import ceiling, least, most, quotient
from halfcat.plan.build import as_form
from halfcat.plan.table import WIDTH_MASK
from halfcat.plan.verdicts import INPUT_BYTES, TINY_BYTES

#: A tile's bytes before or after a cast that is staged, which bounds the stack space that staging takes.
STAGED_BYTES = 32 * 1024
#: Work, counted in plainly copied bytes, that repays one more thread.
THREAD_BYTES = 256 * 1024
#: What starting a run costs, counted in the same way.
RUN_COST = 32
#: From this size the result would not stay in cache, so it is streamed past it.
STREAM_BYTES = 32 * 1024 * 1024
#: From this much work, pieces and their rows are unlikely to be in cache, so they are fetched ahead.
PREFETCH_BYTES = 2 * 1024 * 1024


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

    job.stream, job.distant = job.bytes >= STREAM_BYTES, job.bytes > PREFETCH_BYTES
    job.bands, job.ahead = 0, 0
    banded = job.stream and not table.cut and not table.fill
    shortest_run, widest, missing, at = job.bytes, width, 0, table.forms
    while at < table.forms_end:
        form = as_form(at)
        at += table.form_bytes
        manner = choose_kernel(job, form)
        missing = least(missing, least(form.kernel, form.gather))
        widest = most(widest, form.element & WIDTH_MASK)
        if form.gather:
            budget, banded = least(budget, quotient(STAGED_BYTES, widest)), False
        # Fetching ahead loses where a piece's rows lie far apart, each on a page of its own.
        banded &= abs(form.dims[form.rows].stride) <= 2 * whole[form.rows].stride
        if manner == CROSSED:  # a weave of few pieces streams by itself
            banded &= job.woven and table.count > MAX_PACKED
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
