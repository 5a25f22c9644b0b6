"""Compiled: chooses a kernel for each form of a simplified table, and cuts the whole into tiles."""

from halfcat.cpu.state import (
    CONVERT,
    FAMILY_MASK,
    FIRST,
    FOURTH,
    LANES,
    LINE,
    PACKED_NEITHER,
    PACKED_SOURCE,
    PACKED_TARGET,
    RUNS,
    SECOND,
    STEP_BIAS,
    THIRD,
    TRANSPOSE,
    UNWEAVE,
    WEAVE,
    Job,
    Kernels,
)
from halfcat.jit.compiler import compiled
from halfcat.jit.system import ceiling, floor_power_of_two, least, most, quotient, symbol
from halfcat.plan.build import as_form
from halfcat.plan.table import KIND_MASK, KIND_SHIFT, WIDTH_MASK
from halfcat.plan.verdicts import INPUT_BYTES, TINY_BYTES

#: Bounds on a tile, which is an eighth of the whole. Larger ones prefetch better; smaller ones stay in
#: cache from one piece to the next, and share out more evenly.
SMALL_TILE_BYTES, LARGE_TILE_BYTES = 128 * 1024, 256 * 1024
#: A tile's elements when a cast is staged, which bounds the stack space that staging takes.
STAGED_ELEMENTS = 8 * 1024
#: Bytes of one piece that a tile should hold, to repay the call of a kernel.
VISIT_BYTES = 2048
#: Bytes that a tile should hold along a piece's fastest axis, when the whole's is another.
THICK_BYTES = 256
#: Work, counted in plainly copied bytes, that repays one more thread.
THREAD_BYTES = 320 * 1024
#: What starting a run costs, counted in the same way.
RUN_COST = 32
#: From this size the result would not stay in cache, so it is streamed past it.
STREAM_BYTES = 24 * 1024 * 1024
#: From this size small pieces are unlikely to be in cache, so they are fetched ahead.
PREFETCH_BYTES = 2 * 1024 * 1024
#: The most short rows or columns that are shuffled as one packed stream.
MAX_PACKED = 8
#: The side of a square transposed in registers.
SQUARE_BYTES = 32

the_kernels = symbol("halfcat_kernels", Kernels)


@compiled
def move_key(
    family: int,
    width: int,
    rows: int,
    cols: int,
    target_row: int,
    target_col: int,
    source_row: int,
    source_col: int,
) -> int:
    """The best kernel for a block that is not cast. ``family`` is that of its transposition, if it is one."""
    if target_col != width or width > 8:
        return RUNS
    if source_row == width and (source_col != width or family != TRANSPOSE) and least(rows, cols) > 1:
        lanes = quotient(64, width)
        height = least(floor_power_of_two(rows), quotient(SQUARE_BYTES, width))
        breadth = least(floor_power_of_two(cols), quotient(SQUARE_BYTES, width))
        packed = PACKED_NEITHER
        if cols <= MAX_PACKED and target_row == cols * width and rows >= lanes:
            height, breadth, packed = lanes, cols, PACKED_TARGET
        elif rows <= MAX_PACKED and source_col == rows * width and cols >= lanes:
            height, breadth, packed = rows, lanes, PACKED_SOURCE
        if (source_col != 0 or family != TRANSPOSE or cols < LANES) and height * breadth >= 8:
            return family + width * FIRST + height * SECOND + breadth * THIRD + packed * FOURTH
    for step in range(-1, 5):
        if source_col == step * width and step != 1 and cols >= LANES:
            return LINE + width * FIRST + (step + STEP_BIAS) * SECOND
    return RUNS


@compiled
def kernel_at(key: int) -> int:
    """The address of a kernel, or minus its key if it is not loaded."""
    kernels = the_kernels()
    for i in range(kernels.count):
        if kernels.keys[i] == key:
            return kernels.addresses[i]
    return -key


@compiled
def schedule(job: Job) -> int:
    """Fill in the job and the forms' kernels. Returns 0, or the key of a kernel that is not loaded."""
    table, tile = job.table, job.tile
    rank, axis, whole = table.rank, table.axis, table.whole.dims
    width = table.whole.element & WIDTH_MASK
    elements = 1
    for d in range(rank + 1):
        elements *= whole[d].size
        tile[d] = 1
    job.bytes, job.woven = elements * width, 0
    budget = quotient(most(least(job.bytes >> 3, LARGE_TILE_BYTES), SMALL_TILE_BYTES), width)
    run, missing = job.bytes, 0
    job.frugal &= job.bytes + table.count * INPUT_BYTES < TINY_BYTES

    at = table.forms
    while at < table.forms_end:
        form = as_form(at)
        at += table.form_bytes
        dims, source_width = form.dims, form.element & WIDTH_MASK
        target, source = (dims, whole) if table.cut else (whole, dims)
        # Columns follow the target's fastest axis. Rows follow the source's, if that is another, and
        # otherwise the next axis that is long enough to loop over.
        cols = rows = rank
        for d in range(rank):
            if dims[d].size > 1 and (cols == rank or abs(target[d].stride) < abs(target[cols].stride)):
                cols = d
        fastest = cols
        for d in range(rank):
            if dims[d].size > 1 and d != cols:
                if dims[d].size >= least(dims[rows].size, 16):
                    rows = d
                if source[d].stride != 0 and abs(source[d].stride) < abs(source[fastest].stride):
                    fastest = d
        if fastest != cols:
            rows = fastest
            tile[rows] = tile[cols] = quotient(THICK_BYTES, width)
        form.rows, form.cols, form.gather, form.scatter = rows, cols, 0, 0
        height, breadth = dims[rows].size, dims[cols].size
        target_row, target_col = target[rows].stride, target[cols].stride
        source_row, source_col = source[rows].stride, source[cols].stride
        contiguous = target_col == width and source_col == source_width

        if form.element != table.whole.element:
            kind, target_kind = form.element >> KIND_SHIFT, table.whole.element >> KIND_SHIFT
            key = CONVERT + (kind & KIND_MASK) * FIRST + (target_kind & KIND_MASK) * SECOND
            if not contiguous or (breadth < LANES and rows != rank):
                # Staged: gathered into contiguous scratch, cast there, and scattered.
                dense = breadth * source_width
                gather = move_key(
                    TRANSPOSE, source_width, height, breadth, dense, source_width, source_row, source_col
                )
                form.gather, form.scatter = kernel_at(gather), kernel_at(RUNS)
                missing = least(missing, form.gather)
                budget = least(budget, STAGED_ELEMENTS)
        else:
            key = move_key(TRANSPOSE, width, height, breadth, target_row, target_col, source_row, source_col)
            if job.frugal and kernel_at(key) < 0:
                key = RUNS
            if (
                table.forms + table.form_bytes == table.forms_end
                and table.count == whole[axis].size
                and axis == rank - 1
                and axis
            ):
                # Like pieces, each one element of the last axis, are the lines of one transposition.
                line, step, across = axis - 1, whole[axis - 1].stride, whole[axis].stride
                if table.cut:
                    woven = move_key(
                        UNWEAVE, width, table.count, dims[line].size, 0, dims[line].stride, across, step
                    )
                else:
                    woven = move_key(
                        WEAVE, width, dims[line].size, table.count, step, across, dims[line].stride, width
                    )
                if woven & FAMILY_MASK >= WEAVE and not (job.frugal and kernel_at(woven) < 0):
                    key, job.woven = woven, 1
                    form.rows, form.cols = (axis, line) if table.cut else (line, axis)
                    tile[line] = tile[axis] = quotient(THICK_BYTES, width)
        form.kernel = kernel_at(key)
        missing = least(missing, form.kernel)
        if breadth:
            run = least(run, breadth * width if contiguous else width if key == RUNS else RUN_COST)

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
            job.tiles *= ceiling(whole[d].size, tile[d])
        size *= tile[d]
        if d < axis:
            piece_run *= tile[d]

    work = job.bytes + quotient(job.bytes, run) * RUN_COST + table.count * INPUT_BYTES
    job.threads = most(quotient(work, THREAD_BYTES), 1)
    job.stream = job.bytes >= STREAM_BYTES
    job.ahead, job.fetched = 0, piece_run
    if piece_run <= 2 * VISIT_BYTES and job.bytes > PREFETCH_BYTES:
        job.ahead = ceiling(VISIT_BYTES, piece_run)
    return -missing
