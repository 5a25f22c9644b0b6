"""Compiled: fills the rows of one ``Task``, on any thread."""

import mmap
from ctypes import c_int64, c_uint8
from typing import Any

from llvmlite import ir

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import extern, imin, memcpy, select, udiv
from halfcat.kernels.cpu.copy.runs import move_line
from halfcat.kernels.gather.items import (
    ItemCopy,
    copy_item,
    copy_items,
    copy_run,
    locate,
    new_item_copy,
    plan_item,
    source_bytes,
    target_bytes,
)
from halfcat.kernels.gather.state import FILL_BYTES, LABELS, MASK, POSITIONS, ROWS, Span, Task
from halfcat.kernels.math.gather_scatter import (
    FETCHED_BYTES,
    INDEX,
    SOURCE,
    fetch,
    index_at,
    is_below,
    move_rows,
)
from halfcat.kernels.math.iterator import TARGET, new_block
from halfcat.kernels.simd.lanes import spans
from halfcat.kernels.simd.vectors import integers, repeated

#: The most rows in a task, whose addresses are kept on the stack.
TASK_ROWS = 1024
#: Rows up to the first size are gathered into scratch of the second, and cast from there in one call.
STAGED_ROW_BYTES, STAGE_BYTES = 512, 8 * 1024
#: Of a row that is copied by a call of its own: how many rows ahead it is fetched.
ROWS_AHEAD = 2
ANY_ADDRESS = 2**63 - 1
PAGE, WILL_NEED, WORD_LANES = mmap.PAGESIZE, mmap.MADV_WILLNEED, 8

as_task, as_span = pointer_to(Task), pointer_to(Span)
new_addresses, new_stage = on_stack(c_int64, TASK_ROWS), on_stack(c_uint8, STAGE_BYTES)
advise = extern("madvise")


@primitive
def count_up(
    builder: ir.IRBuilder, target: ir.Value, count: ir.Value, first: ir.Value, step: ir.Value
) -> None:
    """Store ``count`` int64 values from ``first`` on, ``step`` apart."""
    lanes = ir.Constant(integers(8, WORD_LANES), list(range(WORD_LANES)))
    steps = builder.mul(lanes, repeated(builder, step, WORD_LANES))
    for span in spans(builder, count, WORD_LANES):
        start = builder.add(first, builder.mul(span.start, step))
        span.store(target, builder.add(repeated(builder, start, WORD_LANES), steps))


@compiled
def reads_values(role: int) -> bool:
    return role != MASK and role < POSITIONS


@compiled
def pad(target: int, nbytes: int, fill: int) -> None:
    if nbytes < FILL_BYTES:
        memcpy(target, fill, nbytes)
        return
    for at in range(0, nbytes - FILL_BYTES, FILL_BYTES):
        move_line(target + at, fill)
    move_line(target + nbytes - FILL_BYTES, fill)


@compiled
def address_of_row(task: Task, i: int) -> int:
    """The indices have been checked, and one that another thread has changed since is not followed."""
    source = task.column.source
    row = index_at(task.rows + 8 * i, source.extent)
    return locate(source, select(is_below(row, source.extent), row, 0))


@compiled
def fill_rows(task: Task, copy: ItemCopy) -> int:
    column, count, block, addresses, flags = task.column, task.count, new_block(), new_addresses(), 0
    source, nbytes, target_step = column.source, source_bytes(column), target_bytes(column)
    one_by_one = source.strided or (column.convert != 0 and nbytes > STAGED_ROW_BYTES)
    to, start, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
    start.at, start.jump, index.at, block.extent, block.wrap = 0, 1, address_of(addresses), ANY_ADDRESS, 0
    if one_by_one or address_of(source.shards):
        for i in range(count):
            addresses[i] = address_of_row(task, i)
    else:
        start.at, start.jump, index.at = source.origin, source.step, task.rows
        block.extent = block.wrap = source.extent
    if one_by_one:
        for i in range(count):
            if i + ROWS_AHEAD < count:
                fetch(addresses[i + ROWS_AHEAD], imin(nbytes, FETCHED_BYTES))
            flags |= copy_item(column, copy, task.target + i * target_step, addresses[i])
        return flags

    to.at, to.row, to.jump, start.row, index.row = task.target, nbytes, 0, 0, 8
    stretch, stage = count, address_of(new_stage())
    if column.convert:
        to.at, stretch = stage, udiv(STAGE_BYTES, nbytes)
    for first in range(0, count, stretch):
        block.rows = imin(stretch, count - first)
        move_rows(block, nbytes, count - first)
        if column.convert:
            flags |= copy_run(column, task.target + first * target_step, stage, block.rows)
        index.at += 8 * stretch
    return flags


@compiled
def fill_ragged(task: Task, copy: ItemCopy) -> int:
    column, rows, target, flags = task.column, as_span(task.rows), task.target, 0
    role, step, fill = column.role, target_bytes(column), address_of(column.fill)
    for i in range(task.count):
        length = rows[i].length
        gap = (task.length - length) * step if role <= MASK else 0
        values = target + gap * column.left
        if not reads_values(role):
            count_up(values, length, role == MASK, role == POSITIONS)
        else:
            later = rows[imin(i + ROWS_AHEAD, task.count - 1)]
            if later.length:
                nbytes = imin(later.length * source_bytes(column), FETCHED_BYTES)
                fetch(locate(column.source, later.start), nbytes)
            flags |= copy_items(column, copy, values, rows[i].start, length)
        if role == LABELS and length:
            pad(values, step, fill)
        if gap:
            pad(target + length * step * (1 - column.left), gap, fill)
        target += length * step + gap
    return flags


@compiled
def gather_task(tasks: int, number: int) -> int:
    task, copy = as_task(tasks)[number], new_item_copy()
    if task.column.source.strided:
        plan_item(task.column, copy)
    task.flags = fill_rows(task, copy) if task.column.role == ROWS else fill_ragged(task, copy)
    return 0


@compiled
def request_pages(tasks: int, number: int) -> int:
    """Have the system start reading the task's rows from their files, all at once and no more than them."""
    task = as_task(tasks)[number]
    column = task.column
    for i in range(0 if column.source.strided or not reads_values(column.role) else task.count):
        start, nbytes = 0, source_bytes(column)
        if column.role == ROWS:
            start = address_of_row(task, i)
        elif as_span(task.rows)[i].length:
            row = as_span(task.rows)[i]
            start, nbytes = locate(column.source, row.start), nbytes * row.length
        if start:
            advise(start & -PAGE, nbytes + (start & PAGE - 1), WILL_NEED)
    return 0


def tasks_unit() -> list[Any]:
    return [gather_task, request_pages]
