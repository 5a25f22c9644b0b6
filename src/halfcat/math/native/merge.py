"""Compiled: the builtin that merges the entries of one or two sparse tensors.

Its arguments are ``(shape, alpha, indices, values[, indices, values])``, and it returns
sorted, distinct indices and their values. ``alpha`` scales the first pair, whose terms are added last.
"""

from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, words_at
from halfcat.jit.system import as_tuple, least, new_tuple, unbox
from halfcat.math.native.call import (
    Call,
    as_builtin,
    create,
    need,
    open_nest,
    read_halves,
    read_indices,
    read_number,
    row_major,
    step_of,
)
from halfcat.math.native.grouping import Groups, group, new_groups, pack, release
from halfcat.math.native.nest import TARGET, Nest, new_nest
from halfcat.math.native.segments import sum_segments
from halfcat.math.native.state import INTERSECT
from halfcat.plan.build import new_axes, new_view
from halfcat.plan.table import AXES, View
from halfcat.plan.verdicts import ACCEPTED, MISFIT, NO_MEMORY, UNSEEN


@compiled
def read_list(job: Call, nest: Nest, groups: Groups, slot: int, shape: Any, pair: Any) -> int:
    """Describe one tensor's indices and its values, whose rows must be contiguous."""
    indices, values, given = new_view(), job.views[slot], groups.lists[2 - slot]
    verdict = read_indices(job, indices, pair[0])
    verdict = verdict if verdict else read_halves(job, values, pair[1])
    if verdict != ACCEPTED:
        return verdict
    if indices.rank != 2 or values.rank == 0 or indices.sizes[1] != values.sizes[0]:
        return MISFIT
    rank, cols = indices.sizes[0], 1
    if rank + values.rank - 1 != shape.size or (slot == 2 and rank != groups.rank):
        return MISFIT
    for d in range(values.rank - 1, 0, -1):
        if values.sizes[d] != unbox(shape.items[rank + d - 1]):
            return MISFIT
        if values.sizes[d] > 1 and step_of(values, d) != 2 * cols:
            return UNSEEN
        cols *= values.sizes[d]
    groups.rank, nest.axes[0].size = rank, cols
    given.address, given.count = indices.address, values.sizes[0]
    given.axis_step, given.entry_step = step_of(indices, 0), step_of(indices, 1)
    operand = nest.origin.operands[slot]
    operand.at, operand.jump, nest.axes[0].steps[slot] = values.address, step_of(values, 0), 2
    return ACCEPTED


@compiled
def new_integers(job: Call, view: View, rows: int, count: int) -> int:
    """An int64 matrix, or with no rows a vector."""
    sizes, rank = new_axes(), 2 if rows else 1
    sizes[0] = rows
    sizes[rank - 1] = count
    return create(job, view, job.host.int64, rank, sizes, row_major(new_axes(), rank))


@compiled
def read_shape(groups: Groups, shape: Any) -> bool:
    for d in range(least(groups.rank, least(shape.size, AXES))):
        groups.sizes[d] = unbox(shape.items[d])
    return groups.rank <= least(shape.size, AXES)


@compiled
def write_indices(groups: Groups, address: int) -> None:
    entries, starts, count, above = groups.entries, groups.starts, groups.count, 63
    for d in range(groups.rank):
        row, shift = words_at(address + 8 * d * count), groups.shifts[d]
        mask, above = (1 << above - shift) - 1, shift
        for segment in range(count):
            row[segment] = entries[starts[segment]] >> shift & mask


@compiled
def write_result(job: Call, nest: Nest, groups: Groups) -> int:
    indices, values, sizes, order = new_view(), job.views[TARGET], new_axes(), new_axes()
    job.result = new_tuple(2)
    if job.result == 0:
        return NO_MEMORY
    made, rank = as_tuple(job.result).items, job.views[1].rank
    made[0] = new_integers(job, indices, groups.rank, groups.count)
    for d in range(rank):
        sizes[d] = job.views[1].sizes[d] if d else groups.count
    made[1] = create(job, values, job.element, rank, sizes, row_major(order, rank)) if made[0] else 0
    if made[1] == 0:
        return NO_MEMORY
    write_indices(groups, indices.address)
    target = nest.origin.operands[TARGET]
    target.at, target.row = values.address, 2 * nest.axes[0].size
    target.jump, nest.axes[0].steps[TARGET] = 0, 2
    return sum_segments(nest, groups, job.kernel.main)


@compiled
def merge(job: Call, args: Any, count: int) -> int:
    nest, groups, shape, ones = new_nest(), new_groups(), as_tuple(args[0]), new_axes()
    ones[0] = ones[1] = 1
    open_nest(nest, 2, ones)
    groups.wrap = groups.lists[0].count = 0
    for slot in range(1, count >> 1):
        verdict = read_list(job, nest, groups, slot, shape, words_at(address_of(args) + 16 * slot))
        if verdict != ACCEPTED:
            return verdict
    verdict = read_number(job, TARGET, args[1]) if read_shape(groups, shape) and pack(groups) else UNSEEN
    verdict = verdict if verdict else need(job, job.operation, nest.axes[0].size == 1)
    if verdict != ACCEPTED:
        return verdict
    nest.origin.alpha = job.numbers[TARGET]
    verdict = group(groups, job.operation == INTERSECT)
    verdict = verdict if verdict else write_result(job, nest, groups)
    release(groups)
    return verdict


def merge_unit() -> list[Any]:
    return [as_builtin(merge)]
