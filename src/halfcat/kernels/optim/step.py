"""Compiled: the builtin that carries out an optimizer's step. Its arguments are ``Update`` tuples.

It sorts every sparse gradient, which checks the rows, before it writes anything. It returns a tuple with an
item for each update: None, or all the rows that were updated if it had ``moving`` ones.
"""

from ctypes import POINTER, Structure, sizeof
from typing import Any

from llvmlite import ir

from halfcat.core.build import kind_of, new_view
from halfcat.core.modes import CUT, DETACHED
from halfcat.core.status import FAILED, NO_MEMORY, OK, OVERLAP, UNSUPPORTED
from halfcat.core.table import FLOAT32, INT64, View, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import (
    as_tuple,
    call,
    ceil_div,
    error_is_set,
    extern,
    free,
    imax,
    imin,
    incref,
    new_tuple,
    none,
    symbol,
    udiv,
    unbox,
)
from halfcat.kernels.math.call import Call, as_builtin, float_bits
from halfcat.kernels.math.grouping import (
    SORT_COST,
    Coordinates,
    find_segments,
    pack,
    release,
    reserve,
    the_sort,
)
from halfcat.kernels.math.iterator import run_parallel
from halfcat.kernels.math.merge import new_integers, write_indices
from halfcat.kernels.optim.rows import MAX_COLS, Parameter
from halfcat.kernels.optim.rules import Coefficients
from halfcat.kernels.optim.state import Update

KERNEL, _, COEFFICIENTS, KEY, WEIGHT, VALUES, ROWS, MOVING, FIRST, SECOND = range(len(Update._fields))
NUMBERS, PARAMETER_BYTES = len(Coefficients._fields), sizeof(Parameter)
#: The length of the rows that a dense parameter is cut into, unless its own rows matter.
DENSE_COLS = 1024
#: What updating a row costs, in entries summed. What an entry costs besides its elements, in additions.
ROW_COST, ENTRY_COST = 6, 32
#: The work in a task. Each starts with no rows on their way from memory.
TASK_WORK = 256 * 1024


class Step(Structure):
    _fields_ = (("parameters", POINTER(Parameter)), *words("count"))


new_step, as_step, calloc = on_stack(Step), pointer_to(Step), extern("calloc")
the_sort_task, the_update_task = symbol("halfcat_sort_gradient"), symbol("halfcat_update_rows")


@primitive
def to_float32(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    single = builder.fptrunc(builder.bitcast(bits, ir.DoubleType()), ir.FloatType())
    return builder.zext(builder.bitcast(single, ir.IntType(32)), WORD)


@compiled
def read_tensor(job: Call, view: View, tensor: int, kind: int, mode: int) -> int:
    """The number of elements of a plain, contiguous tensor of ``kind``, or else -1."""
    if call(job.backend.describe, tensor, view, mode | DETACHED) or kind_of(view.dtype_code) != kind:
        return -1
    elements = 1
    for d in range(view.rank - 1, -1, -1):
        if view.sizes[d] > 1 and view.strides[d] != elements and elements:
            return -1
        elements *= view.sizes[d]
    return elements


@compiled
def read_rows(job: Call, rows: Coordinates, tensor: int) -> bool:
    view = new_view()
    rows.count = read_tensor(job, view, tensor, INT64, 0)
    rows.address, rows.entry_step = view.address, 8
    return rows.count >= 0


@compiled
def read_gradient(job: Call, p: Parameter, update: Any, row_cols: int) -> bool:
    """``row_cols`` is the length of a row if each has one second moment, and otherwise 0."""
    view, groups = new_view(), p.groups
    elements = read_tensor(job, view, update[VALUES], p.kernel.grad_kind, 0)
    p.values, p.is_dense, p.cols = view.address, update[ROWS] == none(), row_cols if row_cols else DENSE_COLS
    if p.is_dense:
        groups.count = ceil_div(p.elements, p.cols)
        return elements == p.elements
    if elements < 0 or not read_rows(job, groups.lists[1], update[ROWS]):
        return False
    p.cols = 1
    for d in range(1, view.rank):
        p.cols *= view.sizes[d]
    if p.cols == 0 or elements != groups.lists[1].count * p.cols or (row_cols and row_cols != p.cols):
        return False
    groups.rank, groups.sizes[0] = 1, udiv(p.elements, p.cols)
    return (update[MOVING] == none() or read_rows(job, groups.lists[0], update[MOVING])) and pack(groups)


@compiled
def read_update(job: Call, p: Parameter, update: Any) -> int:
    view, p.kernel, p.key = new_view(), unbox(update[KERNEL]), unbox(update[KEY])
    for i in range(NUMBERS):
        p.coefficients[i] = to_float32(float_bits(as_tuple(update[COEFFICIENTS]).items[i]))
    if error_is_set():
        return FAILED
    p.elements = read_tensor(job, view, update[WEIGHT], p.kernel.kind, CUT)
    if p.elements <= 0:
        return UNSUPPORTED
    p.weight, p.weight_end = view.address, view.address + p.elements * view.unit
    seconds = view.sizes[0] if p.kernel.rowwise else p.elements
    if not read_gradient(job, p, update, udiv(p.elements, seconds) if p.kernel.rowwise else 0):
        return UNSUPPORTED
    if p.kernel.has_first and read_tensor(job, view, update[FIRST], FLOAT32, CUT) != p.elements:
        return UNSUPPORTED
    p.first = view.address
    if p.kernel.has_second and read_tensor(job, view, update[SECOND], FLOAT32, CUT) != seconds:
        return UNSUPPORTED
    p.second = view.address
    return UNSUPPORTED if p.cols > MAX_COLS else OK if p.kernel.address else ~p.kernel.slot


@compiled
def sort_gradient(address: int, which: int) -> int:
    p = as_step(address).parameters[which]
    if not p.is_dense:
        call(the_sort(), p.groups, 0)
        call(the_sort(), p.groups, 1)
        if p.groups.status[0] == OK:
            find_segments(p.groups, 0)
    return 0


@compiled
def cost_before(p: Parameter, segment: int) -> int:
    """The cost of the rows before one, in entries summed."""
    return ROW_COST * segment + (segment if p.is_dense else p.groups.starts[segment])


@compiled
def first_segment(p: Parameter, task: int) -> int:
    """Where one of a parameter's tasks starts. They cost the same, however skewed the rows are."""
    low, high, cost = 0, p.groups.count, ceil_div(cost_before(p, p.groups.count), p.tasks) * task
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if cost_before(p, middle) < cost else (low, middle)
    return low


@compiled
def update_rows(address: int, task: int) -> int:
    step, which = as_step(address), 0
    while step.parameters[which].first_task + step.parameters[which].tasks <= task:
        which += 1
    p = step.parameters[which]
    part = task - p.first_task
    return call(p.kernel.address, p, first_segment(p, part), first_segment(p, part + 1))


@compiled
def prepare(job: Call, step: Step, updates: Any) -> int:
    work = 0
    for i in range(step.count):
        p = step.parameters[i]
        status = read_update(job, p, as_tuple(updates[i]).items)
        if status != OK:
            return status
        for j in range(i):
            if p.weight < step.parameters[j].weight_end and step.parameters[j].weight < p.weight_end:
                return OVERLAP
        if not (p.is_dense or reserve(p.groups)):
            return NO_MEMORY
        work += (p.groups.lists[0].count + p.groups.lists[1].count) * SORT_COST
    return run_parallel(the_sort_task(), address_of(step), step.count, work)


@compiled
def carry_out(job: Call, step: Step, updates: Any) -> int:
    tasks = total_work = 0
    job.result, view = new_tuple(step.count), new_view()
    if job.result == 0:
        return NO_MEMORY
    results = as_tuple(job.result).items
    for i in range(step.count):
        p = step.parameters[i]
        if p.groups.status[0] != OK:
            return p.groups.status[0]
        if as_tuple(updates[i]).items[MOVING] == none():
            incref(none())
            results[i] = none()
        else:
            results[i] = new_integers(job, view, 0, p.groups.count)
            if results[i] == 0:
                return NO_MEMORY
            write_indices(p.groups, view.address)
        work = cost_before(p, p.groups.count) * (p.cols + ENTRY_COST)
        p.first_task, p.tasks = tasks, imin(imax(udiv(work, TASK_WORK), 1), p.groups.count)
        tasks, total_work = tasks + p.tasks, total_work + work
    return run_parallel(the_update_task(), address_of(step), tasks, total_work)


@compiled
def optimizer_step(job: Call, updates: Any, count: int) -> int:
    step, memory = new_step(), calloc(count, PARAMETER_BYTES)
    if memory == 0:
        return NO_MEMORY
    step.parameters, step.count = memory, count
    status = prepare(job, step, updates)
    status = status if status else carry_out(job, step, updates)
    for i in range(count):
        release(step.parameters[i].groups)
    free(memory)
    return status


def tasks_unit() -> list[Any]:
    return [sort_gradient, update_rows]


def step_unit() -> list[Any]:
    return [as_builtin(optimizer_step)]
