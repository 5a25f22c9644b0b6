"""Compiled: decides a simplified table's kernels, tiles, threads, streaming and prefetching."""

from halfcat.core.build import as_layout, has_casts
from halfcat.core.status import INPUT_BYTES, TINY_BYTES
from halfcat.core.table import WIDTH_MASK
from halfcat.jit.compiler import compiled
from halfcat.jit.system import imax, imin, udiv
from halfcat.kernels.cpu.choice import (
    CONTIGUOUS,
    CROSSED,
    MAX_PACKED,
    STRIDED,
    choose_kernel,
    the_kernels,
    use_generic_kernel,
)
from halfcat.kernels.cpu.copy.runs import LONG_RUN
from halfcat.kernels.cpu.copy.shuffles import HAS_SHUFFLES
from halfcat.kernels.cpu.records import plan_records, widen_elements
from halfcat.kernels.cpu.state import STREAMED_RUN, Job
from halfcat.kernels.cpu.tiles import (
    FEW_PIECES,
    HUGE_TILE_BYTES,
    LARGE_TILE_BYTES,
    SMALL_TILE_BYTES,
    VISIT_BYTES,
    shape_strips,
    shape_tiles,
)
from halfcat.kernels.simd.vectors import CACHE_LINE

#: A tile's bytes before or after a cast that is staged, which bounds the stack space that staging takes.
STAGED_BYTES = 32 * 1024
#: Work, counted in plainly copied bytes, that is worth one more thread.
THREAD_BYTES = 256 * 1024
#: What starting a run costs, counted in the same way.
RUN_COST = 32
#: A result that adds up to this with its source would not stay in cache, so it is streamed past it.
#: memcpy does not load what it overwrites, and gains less: there the source counts half.
STREAM_BYTES = 32 * 1024 * 1024
#: From this much work, pieces and their rows are unlikely to be in cache, so they are prefetched.
PREFETCH_BYTES = 2 * 1024 * 1024
#: Narrow pieces are copied in strips from this size, and sooner if their runs are as short as this, since
#: each cache line of the whole is then loaded for many of them.
COLD_BYTES, SHARED_RUN = 6 * 1024 * 1024, 16


@compiled
def schedule(job: Job) -> int:
    """Fill in the job and the layouts' kernels. Returns 0, or the key of a kernel that is not loaded."""
    table, tile = job.table, job.tile
    whole, width = table.whole.dims, table.whole.dtype_code & WIDTH_MASK
    job.bytes, job.interleaved = width, 0
    for d in range(table.rank + 1):
        job.bytes *= whole[d].size
        tile[d] = 1
    work = job.bytes + table.count * INPUT_BYTES
    job.skip_jit &= work < TINY_BYTES
    in_records, casts = False, has_casts(table)
    if job.bytes >= TINY_BYTES and not (casts or table.fill):
        in_records = HAS_SHUFFLES and not table.cut and plan_records(table, job.plan)
        if not in_records:
            widen_elements(table)
        width = table.whole.dtype_code & WIDTH_MASK
    budget = udiv(imax(imin(job.bytes >> 3, LARGE_TILE_BYTES), SMALL_TILE_BYTES), width)

    job.distant = job.bytes > PREFETCH_BYTES
    job.strip = job.lead = job.dense = job.ahead = 0
    in_strips = job.distant and not (table.fill or in_records)
    shortest_run, widest, missing, at = job.bytes, width, 0, table.layouts
    while at < table.layouts_end:
        layout = as_layout(at)
        at += table.layout_bytes
        access = STRIDED if in_records else choose_kernel(job, layout)
        missing = imin(missing, imin(layout.kernel, layout.gather))
        widest = imax(widest, layout.dtype_code & WIDTH_MASK)
        if layout.gather:
            budget, in_strips = imin(budget, udiv(STAGED_BYTES, widest)), False
        # Rows that lie far apart in a piece are better left to the kernel's own prefetching.
        in_strips &= abs(layout.dims[layout.rows].stride) <= 2 * abs(whole[layout.rows].stride)
        if access == CROSSED:  # an interleave of few pieces streams by itself
            in_strips &= job.interleaved and table.count > MAX_PACKED
        if access == CONTIGUOUS:
            shortest_run = imin(shortest_run, imax(layout.dims[layout.cols].size, 1) * width)
        elif layout.cols != table.rank:
            by_element = layout.kernel == the_kernels().addresses[0] or layout.gather
            shortest_run = imin(shortest_run, width if by_element else RUN_COST)

    by_memcpy = shortest_run >= LONG_RUN and not casts
    job.stream = job.bytes + (udiv(job.bytes, width) * widest >> by_memcpy) >= STREAM_BYTES
    # With more threads than this, moving memory and the table between cores costs more than they save.
    most_threads = udiv(2 * imax(job.bytes - table.count * CACHE_LINE, 0), THREAD_BYTES)
    work += udiv(job.bytes, shortest_run) * RUN_COST + udiv(job.bytes, width) * (widest - width)
    job.threads = imax(imin(udiv(work, THREAD_BYTES), most_threads), 1)
    # Where the CPU can prefetch the pieces, or they are likely to be in cache, strips only add calls.
    is_slow = job.bytes >= COLD_BYTES or shortest_run <= SHARED_RUN or job.interleaved
    in_strips &= shortest_run < STREAMED_RUN and (job.stream or (is_slow and table.count > FEW_PIECES))
    if in_strips:  # the tile need not stay in cache, and a longer one spends less on listing its calls
        budget = imax(budget, udiv(imin(job.bytes >> 5, HUGE_TILE_BYTES), width))
    job.fetched = shape_tiles(job, budget)
    if in_strips:
        shape_strips(job)
    if not job.strip and job.fetched <= 2 * VISIT_BYTES and work > PREFETCH_BYTES:
        job.ahead = udiv(2 * VISIT_BYTES, job.fetched)
    job.skip_jit &= missing != 0 and use_generic_kernel(job.bytes)
    return -missing
