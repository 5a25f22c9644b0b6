"""Compiled: takes a table's short innermost axes, a *record*, for one element.

A record that is one run in the source is simply a wider element. Any other, such as a row with a few numbers
from each piece, gets a plan: a *group* of records nearly fills a few vectors, each of which is shuffled
together from *windows* of the pieces. All groups are shuffled alike.
"""

from ctypes import c_int64
from typing import Any

from halfcat.core.build import as_layout, has_one_layout, new_axes
from halfcat.core.table import WIDTH_MASK, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import on_stack
from halfcat.jit.system import ceil_div, imax, imin, memset, udiv
from halfcat.kernels.cpu.choice import is_lane, kernel_at
from halfcat.kernels.cpu.copy.permutes import is_permuted
from halfcat.kernels.cpu.copy.runs import SHORT_RUN
from halfcat.kernels.cpu.state import (
    MAX_RECORD_RUNS,
    MAX_VECTOR_WINDOWS,
    MAX_VECTORS,
    SHUFFLE,
    UNPICKED,
    VECTOR_BYTES,
    WINDOW_BYTES,
    RecordPlan,
    Window,
)

#: Fewer records in a row are not worth a plan, since the last few are copied run by run.
ENOUGH_RECORDS = 256
#: Planning one byte of a record takes the time that the plan saves on this many records.
PLAN_COST = 4
#: A piece's records lie at most this far apart, so a window never reaches a page that the piece skips.
MAX_STEP = 1024
#: Records whose runs are shorter than this on average are shuffled.
SHUFFLED_RUN = 24
TAKEN = 2**63 - 1

new_lanes = on_stack(c_int64, VECTOR_BYTES)


@compiled
def widen_elements(table: Table) -> None:
    """Take each short row of a table without casts for one element, if it is a run on both sides.

    That leaves the kernels' two loops to other axes, and makes narrow pieces the lines of an interleave.
    """
    last, whole, width = table.rank - 1, table.whole, table.whole.dtype_code & WIDTH_MASK
    across = table.axis == last
    size = table.pieces[0].extent if across else whole.dims[last].size
    if across:
        is_long = last > 0 and whole.dims[last - 1].size >= ENOUGH_RECORDS
        pays = is_long and table.count > 1 and has_one_layout(table) and is_lane(size * width)
    else:
        pays = last > 1 and size * width <= SHORT_RUN
    if not pays or whole.dims[last].stride != width:
        return
    for at in range(table.layouts, table.layouts_end, table.layout_bytes):
        if as_layout(at).dims[last].stride != width:
            return
    for i in range(table.count if across else 0):
        if table.pieces[i].extent != size:
            return
    for at in range(table.layouts, table.layouts_end, table.layout_bytes):
        layout = as_layout(at)
        layout.dtype_code, layout.dims[last].size, layout.dims[last].stride = size * width, 1, 0
    whole.dtype_code, row = size * width, whole.dims[last]
    if across:
        row.size, row.stride = table.count, size * width
        for i in range(table.count):
            table.pieces[i].start, table.pieces[i].extent = i, 1
    else:
        row.size, row.stride, table.rank = 1, 0, last


@compiled
def record_axis(table: Table) -> int:
    """The axis along which records follow each other in the whole, or -1 if there are none."""
    whole, lead, nbytes = table.whole.dims, table.rank - 1, table.whole.dtype_code & WIDTH_MASK
    while lead > 0 and whole[lead].stride == nbytes and nbytes * whole[lead].size <= WIDTH_MASK:
        nbytes, lead = nbytes * whole[lead].size, lead - 1
    if lead == table.rank - 1 or whole[lead].stride != nbytes:
        return -1
    # Either each record takes from all of the pieces, or all pieces follow one plan.
    one_plan = lead == 0 if table.axis > lead else has_one_layout(table)
    records = udiv(whole[lead].size, table.count if table.axis == lead else 1)
    return lead if one_plan and records >= imax(ENOUGH_RECORDS, PLAN_COST * nbytes) else -1


@compiled
def list_runs(table: Table, lead: int, plan: RecordPlan) -> bool:
    """Find where each part of the first record comes from. False if the kernel cannot follow that."""
    whole, axis, width = table.whole.dims, table.axis, table.whole.dtype_code & WIDTH_MASK
    index, across, count, number = new_axes(), axis > lead, 0, 0
    for d in range(table.rank):
        index[d] = 0
    for _ in range(udiv(whole[lead].stride, width)):
        if across:
            number = 0 if index[axis] == 0 else number
            number += index[axis] >= table.pieces[number].start + table.pieces[number].extent
        piece = table.pieces[number]
        dims, start = piece.layout.dims, piece.address if across else 0
        for d in range(lead + 1, table.rank):
            start += (index[d] - (piece.start if d == axis else 0)) * dims[d].stride
        step, last = dims[lead].stride, plan.runs[imax(count - 1, 0)]
        if not 0 < step <= MAX_STEP or count == MAX_RECORD_RUNS:
            return False
        continues = count > 0 and last.start + last.nbytes == start and last.step == step
        if continues and last.nbytes + width <= SHORT_RUN:
            last.nbytes += width
        else:
            run, count = plan.runs[count], count + 1
            run.start, run.step, run.scale, run.nbytes = start, step, step if across else 1, width
        d = table.rank - 1
        while d > lead and index[d] + 1 == whole[d].size:
            index[d], d = 0, d - 1
        index[d] += 1
    plan.run_count = count
    return True


@compiled
def is_worth_shuffling(table: Table, lead: int, plan: RecordPlan) -> bool:
    """Long runs are better moved whole, dense columns of one width transposed, and one row permuted."""
    nbytes = table.whole.dims[lead].stride
    if table.axis <= lead == table.rank - 2 and is_permuted(nbytes, plan.runs[0].step):
        return False
    width = plan.runs[0].nbytes
    are_columns = is_lane(width)
    for i in range(plan.run_count):
        are_columns &= plan.runs[i].nbytes == plan.runs[i].step == width
    return nbytes < SHUFFLED_RUN * plan.run_count and not are_columns


@compiled
def fill_window(plan: RecordPlan, window: Window, starts: Any, runs: Any, width: int) -> int:
    """Start the window at the lowest of a vector's lanes, and take those that it holds. Returns how many.

    A lane of ``width`` bytes has its place in ``starts``, or TAKEN, and the number of its run in ``runs``.
    """
    lanes, lowest, taken = udiv(VECTOR_BYTES, width), 0, 0
    for lane in range(lanes):
        lowest = lane if starts[lane] < starts[lowest] else lowest
    start, run = starts[lowest], plan.runs[runs[lowest]]
    window.start, window.scale, window.step = start, run.scale, run.step * plan.group
    plan.margin = imax(plan.margin, ceil_div(WINDOW_BYTES, run.step) + 1)
    memset(window.picks, UNPICKED, VECTOR_BYTES)
    for lane in range(lanes):
        if starts[lane] <= start + WINDOW_BYTES - width and plan.runs[runs[lane]].step == run.step:
            for byte in range(width):
                window.picks[lane * width + byte] = starts[lane] - start + byte
            starts[lane], taken = TAKEN, taken + 1
    return taken


@compiled
def plan_windows(plan: RecordPlan, nbytes: int) -> bool:
    """Plan a group of records of ``nbytes``. False if a vector would take too many windows."""
    width = WINDOW_BYTES
    for i in range(plan.run_count):  # the longest lanes that no run ends within
        width = imin(width, plan.runs[i].nbytes & -plan.runs[i].nbytes)
    vectors = ceil_div(nbytes, VECTOR_BYTES)  # and more, until at most a quarter of them is left over
    while vectors < MAX_VECTORS and 4 * (vectors * VECTOR_BYTES % nbytes) > vectors * VECTOR_BYTES:
        vectors += 1
    plan.vectors, plan.group, plan.margin = vectors, udiv(vectors * VECTOR_BYTES, nbytes), 0
    starts, runs, lanes = new_lanes(), new_lanes(), udiv(VECTOR_BYTES, width)
    record = number = within = total = 0
    for vector in range(vectors):
        plan.counts[vector] = 0
        for lane in range(lanes):  # the last vector goes on into the next group
            run = plan.runs[number]
            starts[lane], runs[lane] = run.start + record * run.step + within, number
            within += width
            if within == run.nbytes:
                within, number = 0, number + 1
                if number == plan.run_count:
                    number, record = 0, record + 1
        left = lanes
        while left:
            if plan.counts[vector] == MAX_VECTOR_WINDOWS:
                return False
            left -= fill_window(plan, plan.windows[total], starts, runs, width)
            plan.counts[vector], total = plan.counts[vector] + 1, total + 1
    return True


@compiled
def plan_records(table: Table, plan: RecordPlan) -> bool:
    """Whether a join without casts is best copied in records. If so, the plan and the table are ready."""
    lead = record_axis(table)
    if lead < 0 or not list_runs(table, lead, plan):
        return False
    nbytes = table.whole.dims[lead].stride
    if not (is_worth_shuffling(table, lead, plan) and plan_windows(plan, nbytes)):
        return False
    layout, piece, whole = as_layout(table.layouts), table.pieces[0], table.whole
    if table.axis > lead:  # one piece stands for all. Its addresses are the records' numbers
        table.axis, table.count, table.layouts_end = 0, 1, table.layouts + table.layout_bytes
        piece.address, piece.start, piece.extent, piece.layout = 0, 0, whole.dims[0].size, layout
        layout.dims[0].stride = 1
    table.rank, layout.rows, layout.cols = lead + 1, lead + 1, lead
    layout.kernel, layout.gather = kernel_at(SHUFFLE), 0
    for box in (layout, whole):
        box.dtype_code, box.dims[lead + 1].size, box.dims[lead + 1].stride = nbytes, 1, 0
    return True
