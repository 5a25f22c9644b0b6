"""Compiled: the builtin that merges the entries of one or two sparse tensors.

Its arguments are ``(shape, alpha, indices, values[, indices, values])``, and it returns
sorted, distinct indices and their values. ``alpha`` scales the first pair, whose terms are added last.
"""

from typing import Any

from halfcat.core.build import new_axes, new_view
from halfcat.core.status import NO_MEMORY, OK, SHAPE_MISMATCH, UNSUPPORTED
from halfcat.core.table import AXES, View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, words_at
from halfcat.jit.system import as_tuple, imin, new_tuple, prefetch, unbox
from halfcat.kernels.math.call import (
    Call,
    as_builtin,
    create,
    need,
    open_iterator,
    read_halves,
    read_indices,
    read_number,
    row_major,
    step_of,
)
from halfcat.kernels.math.grouping import (
    AHEAD,
    Groups,
    coordinate,
    coordinate_address,
    group,
    lay_out,
    new_groups,
    release,
)
from halfcat.kernels.math.iterator import TARGET, TensorIterator, new_iterator
from halfcat.kernels.math.segments import sum_segments
from halfcat.kernels.math.state import PRODUCT, SORTED_COLUMN, SORTED_ROWS


@compiled
def read_list(job: Call, iterator: TensorIterator, groups: Groups, slot: int, shape: Any, pair: Any) -> int:
    """Describe one tensor's indices and its values, whose rows must be contiguous."""
    indices, values, given = new_view(), job.views[slot], groups.lists[2 - slot]
    status = read_indices(job, indices, pair[0])
    status = status if status else read_halves(job, values, pair[1])
    if status != OK:
        return status
    if indices.rank != 2 or values.rank == 0 or indices.sizes[1] != values.sizes[0]:
        return SHAPE_MISMATCH
    rank, cols = indices.sizes[0], 1
    if rank + values.rank - 1 != shape.size or (slot == 2 and rank != groups.rank):
        return SHAPE_MISMATCH
    for d in range(values.rank - 1, 0, -1):
        if values.sizes[d] != unbox(shape.items[rank + d - 1]):
            return SHAPE_MISMATCH
        if values.sizes[d] > 1 and step_of(values, d) != 2 * cols:
            return UNSUPPORTED
        cols *= values.sizes[d]
    groups.rank, iterator.axes[0].size = rank, cols
    given.address, given.count = indices.address, values.sizes[0]
    given.axis_step, given.entry_step = step_of(indices, 0), step_of(indices, 1)
    operand = iterator.origin.operands[slot]
    operand.at, operand.jump, iterator.axes[0].steps[slot] = values.address, step_of(values, 0), 2
    return OK


@compiled
def new_integers(job: Call, view: View, rows: int, count: int) -> int:
    """An int64 matrix, or with no rows a vector."""
    sizes, rank = new_axes(), 2 if rows else 1
    sizes[0] = rows
    sizes[rank - 1] = count
    return create(job, view, job.backend.int64, rank, sizes, row_major(new_axes(), rank))


@compiled
def read_shape(groups: Groups, shape: Any) -> bool:
    for d in range(imin(groups.rank, imin(shape.size, AXES))):
        groups.sizes[d] = unbox(shape.items[d])
    return groups.rank <= imin(shape.size, AXES)


@compiled
def write_indices(groups: Groups, address: int) -> None:
    entries, starts, count, above = groups.entries, groups.starts, groups.count, 63
    for d in range(groups.rank):
        row, shift = words_at(address + 8 * d * count), groups.shifts[d]
        mask, above, cut, is_wide = (1 << above - shift) - 1, shift, groups.cuts[d], groups.is_wide
        for segment in range(count):
            entry = entries[starts[segment]]
            if cut:
                prefetch(coordinate_address(groups, entries[starts[imin(segment + AHEAD, count - 1)]], d))
                row[segment] = coordinate(groups, entry, d)
            else:
                packed = groups.keys[entry >> groups.position_bits] if is_wide else entry
                row[segment] = packed >> shift & mask


@compiled
def write_result(job: Call, iterator: TensorIterator, groups: Groups) -> int:
    indices, values, sizes, order = new_view(), job.views[TARGET], new_axes(), new_axes()
    job.result = new_tuple(2)
    if job.result == 0:
        return NO_MEMORY
    made, rank = as_tuple(job.result).items, job.views[1].rank
    made[0] = new_integers(job, indices, groups.rank, groups.count)
    for d in range(rank):
        sizes[d] = job.views[1].sizes[d] if d else groups.count
    made[1] = create(job, values, job.dtype_code, rank, sizes, row_major(order, rank)) if made[0] else 0
    if made[1] == 0:
        return NO_MEMORY
    write_indices(groups, indices.address)
    target = iterator.origin.operands[TARGET]
    target.at, target.row = values.address, 2 * iterator.axes[0].size
    target.jump, iterator.axes[0].steps[TARGET] = 0, 2
    return sum_segments(iterator, groups, job.kernel.main)


@compiled
def merge(job: Call, args: Any, count: int) -> int:
    iterator, groups, shape, ones = new_iterator(), new_groups(), as_tuple(args[0]), new_axes()
    ones[0] = ones[1] = 1
    open_iterator(iterator, 2, ones)
    groups.wrap = groups.lists[0].count = 0
    for slot in range(1, count >> 1):
        status = read_list(job, iterator, groups, slot, shape, words_at(address_of(args) + 16 * slot))
        if status != OK:
            return status
    if not (read_shape(groups, shape) and lay_out(groups)):
        return UNSUPPORTED
    status = read_number(job, TARGET, args[1])
    status = status if status else need(job, SORTED_COLUMN if iterator.axes[0].size == 1 else SORTED_ROWS)
    if status != OK:
        return status
    iterator.origin.alpha = job.numbers[TARGET]
    status = group(groups, job.flags & PRODUCT != 0)
    status = status if status else write_result(job, iterator, groups)
    release(groups)
    return status


def merge_unit() -> list[Any]:
    return [as_builtin(merge)]
