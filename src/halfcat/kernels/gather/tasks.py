"""Compiled: fills the rows of one ``Task``, on any thread."""

import mmap
from ctypes import c_int64, c_uint8, c_uint16, c_uint32, sizeof
from typing import Any

from llvmlite import ir

from halfcat.core.table import WIDTH_MASK
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import ceil_div, extern, imin, memcpy, select, udiv
from halfcat.kernels.cpu.copy.streams import move_line
from halfcat.kernels.gather.items import (
    SMALL_ELEMENTS,
    ItemCopy,
    convert,
    copy_item,
    copy_items,
    fetch_ahead,
    has_small_items,
    locate,
    new_item_copy,
    plan_item,
    source_bytes,
    target_bytes,
)
from halfcat.kernels.gather.state import FILL_BYTES, LABELS, MASK, POSITIONS, ROWS, Source, Span, Task
from halfcat.kernels.math.gather_scatter import (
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

#: Rows up to the first size are gathered into scratch of the second, and cast from there in one call.
STAGED_ROW_BYTES, STAGE_BYTES = 512, 8 * 1024
#: How far ahead other rows are fetched. Trades hiding the wait for memory against room in the first cache.
AHEAD_BYTES = 4096
ANY_ADDRESS = 2**63 - 1
PAGE, WILL_NEED, WORD_LANES = mmap.PAGESIZE, mmap.MADV_WILLNEED, 8

as_task, as_span = pointer_to(Task), pointer_to(Span)
new_stage, new_offsets = on_stack(c_uint8, STAGE_BYTES), on_stack(c_int64, SMALL_ELEMENTS)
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
def find_runs(task: Task, copy: ItemCopy) -> None:
    """List where each row starts, and its bytes if they are adjacent."""
    column, rows = task.column, as_span(task.rows)
    nbytes = 0 if column.source.strided else source_bytes(column)
    copy.count, copy.next, copy.fetched = task.count if reads_values(column.role) else 0, 0, 0
    for i in range(copy.count):
        if column.role == ROWS:
            copy.starts[i], copy.sizes[i] = address_of_row(task, i), nbytes
        else:
            copy.starts[i] = locate(column.source, rows[i].start) if rows[i].length else 0
            copy.sizes[i] = rows[i].length * nbytes


@compiled
def fill_together(task: Task, copy: ItemCopy) -> int:
    column, count, block, flags = task.column, task.count, new_block(), 0
    source, nbytes = column.source, source_bytes(column)
    to, start, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
    start.at, start.jump, index.at = source.origin, source.step, task.rows
    block.extent = block.wrap = source.extent
    if address_of(source.shards):  # the rows' addresses serve as indices into all of memory
        find_runs(task, copy)
        start.at, start.jump, index.at, block.extent, block.wrap = (
            0,
            1,
            address_of(copy.starts),
            ANY_ADDRESS,
            0,
        )
    to.at, to.row, to.jump, start.row, index.row = task.target, nbytes, 0, 0, 8
    stretch = count
    if column.convert:
        to.at, stretch = address_of(new_stage()), udiv(STAGE_BYTES, nbytes)
    for first in range(0, count, stretch):
        block.rows = imin(stretch, count - first)
        move_rows(block, nbytes, count - first)
        if column.convert:
            target = task.target + first * target_bytes(column)
            flags |= convert(column, target, to.at, block.rows * source.elements)
        index.at += 8 * stretch
    return flags


def _element_gatherer(element: Any) -> Any:
    at, width = pointer_to(element), sizeof(element)

    @compiled
    def gather_elements(target: int, starts: Any, count: int, offsets: Any, elements: int) -> None:
        for k in range(elements):
            place, offset = target + k * width, offsets[k]
            for i in range(count):
                at(place + i * elements * width)[0] = at(starts[i] + offset)[0]

    return gather_elements


_gather_1, _gather_2, _gather_4, _gather_8 = map(_element_gatherer, (c_uint8, c_uint16, c_uint32, c_int64))


@compiled
def list_offsets(source: Source, offsets: Any) -> None:
    """Where each element of an item lies, in row-major order."""
    offsets[0], known = 0, 1
    for d in range(source.rank - 1, -1, -1):
        for k in range(known, known * source.sizes[d]):
            offsets[k] = offsets[k - known] + source.strides[d]
        known *= source.sizes[d]


@compiled
def fill_by_elements(task: Task, copy: ItemCopy) -> int:
    """For strided items that are too small to be worth a job each."""
    column, offsets, stage, flags = task.column, new_offsets(), address_of(new_stage()), 0
    elements, width = column.source.elements, column.source.dtype_code & WIDTH_MASK
    stretch = udiv(STAGE_BYTES, elements * width)
    list_offsets(column.source, offsets)
    low, reach = imin(offsets[elements - 1], 0), abs(offsets[elements - 1]) + width
    for first in range(0, task.count, stretch):
        count, target = imin(stretch, task.count - first), task.target + first * target_bytes(column)
        to, starts = stage if column.convert else target, words_at(address_of(copy.starts) + 8 * first)
        for i in range(count if reach <= STAGED_ROW_BYTES else 0):
            fetch(starts[i] + low, reach)
        if width == 1:
            _gather_1(to, starts, count, offsets, elements)
        elif width == 2:
            _gather_2(to, starts, count, offsets, elements)
        elif width == 4:
            _gather_4(to, starts, count, offsets, elements)
        else:
            _gather_8(to, starts, count, offsets, elements)
        if column.convert:
            flags |= convert(column, target, stage, count * elements)
    return flags


@compiled
def fill_one_by_one(task: Task, copy: ItemCopy) -> int:
    flags = 0
    for i in range(task.count):
        flags |= copy_item(task.column, copy, task.target + i * target_bytes(task.column), copy.starts[i])
    return flags


@compiled
def fill_part(task: Task) -> int:
    """One of the equal parts of a row-major row."""
    column, elements = task.column, task.column.source.elements
    size, width = ceil_div(elements, task.parts), column.source.dtype_code & WIDTH_MASK
    first = imin(task.part * size, elements)
    target, start = task.target + first * (column.dtype_code & WIDTH_MASK), address_of_row(task, 0)
    if column.convert:
        return convert(column, target, start + first * width, imin(size, elements - first))
    memcpy(target, start + first * width, imin(size, elements - first) * width)
    return 0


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
            flags |= copy_items(column, copy, values, rows[i].start, length)
        if role == LABELS and length:
            words_at(values)[0] = words_at(fill)[0]
        if gap:
            pad(target + length * step * (1 - column.left), gap, fill)
        target += length * step + gap
    return flags


@compiled
def gather_task(tasks: int, number: int) -> int:
    task, copy = as_task(tasks)[number], new_item_copy()
    column = task.column
    if task.parts > 1:
        task.flags = fill_part(task)
        return 0
    if has_small_items(column):
        find_runs(task, copy)
        task.flags = fill_by_elements(task, copy)
        return 0
    if column.source.strided:
        plan_item(column, copy)
    elif column.role == ROWS and (not column.convert or source_bytes(column) <= STAGED_ROW_BYTES):
        task.flags = fill_together(task, copy)
        return 0
    find_runs(task, copy)
    fetch_ahead(copy, AHEAD_BYTES)
    task.flags = fill_one_by_one(task, copy) if column.role == ROWS else fill_ragged(task, copy)
    return 0


@compiled
def request_pages(tasks: int, number: int) -> int:
    """Have the system start reading the task's rows from their files, all at once and no more than them."""
    task, copy = as_task(tasks)[number], new_item_copy()
    find_runs(task, copy)
    for i in range(0 if task.part else copy.count):
        if copy.sizes[i]:
            advise(copy.starts[i] & -PAGE, copy.sizes[i] + (copy.starts[i] & PAGE - 1), WILL_NEED)
    return 0


def tasks_unit() -> list[Any]:
    return [gather_task, request_pages]
