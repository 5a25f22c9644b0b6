"""Compiled: the builtin for elementwise operations, whose arguments are ``(a, b[, c])``."""

from typing import Any

from halfcat.cpu.schedule import STREAM_BYTES
from halfcat.jit.compiler import compiled
from halfcat.jit.system import least, most, none
from halfcat.math.native.call import (
    NUMBER,
    Call,
    as_builtin,
    bind,
    double_bits,
    is_in,
    is_number,
    is_out,
    make_target,
    meets_out,
    need,
    open_nest,
    read_halves,
    read_number,
)
from halfcat.math.native.estimates import has_shortcut
from halfcat.math.native.nest import (
    EVERY,
    OPERANDS,
    SHORT,
    STAGED_ELEMENTS,
    TARGET,
    TASK_ELEMENTS,
    Nest,
    bring,
    choose_movers,
    new_nest,
    run,
    simplify,
    swap,
    tile,
)
from halfcat.math.native.state import ADD_SCALED, CLAMP, EQ, SHORTCUT, SLOW
from halfcat.plan.build import new_axes
from halfcat.plan.table import WIDTH_MASK
from halfcat.plan.verdicts import ACCEPTED, ELEMENT, MISFIT, OVERLAP

#: Columns in a block with a transposed input. Both sides then use whole cache lines.
CROSSED_COLS = 128
#: Shorter rows leave too much of a vector empty, so they are staged end to end.
NARROW = 16
#: How many additions an element costs when it is staged, divided or widened to float64.
SLOW_COST = 4
#: Elements that repay the search for a shortcut, and its kernel.
SHORTCUT_ELEMENTS = 4096


@compiled
def run_formula(nest: Nest, kernel: int, cost: int) -> int:
    """Run an elementwise kernel on a nest whose operands are bound, staging those that it cannot read."""
    simplify(nest, TARGET)
    bring(nest, 0, EVERY, 1)
    bring(nest, 1, EVERY, SHORT)
    across, down, cols = nest.axes[0], nest.axes[1], STAGED_ELEMENTS
    nest.staged = across.steps[TARGET] != nest.width
    nest.flat = across.size < NARROW and not nest.staged and down.steps[TARGET] == across.size * nest.width
    for slot in range(1, OPERANDS):
        if nest.flat:
            chains = down.steps[slot] == across.size * across.steps[slot] and across.steps[slot] & ~2 == 0
            nest.staged |= (not chains) << slot
        elif across.steps[slot] != 2 and across.steps[slot] != 0:
            nest.staged |= 1 << slot
            for k in range(1, nest.rank):
                if 0 < abs(nest.axes[k].steps[slot]) < abs(across.steps[slot]):
                    swap(nest, 1, k)
                    cols = CROSSED_COLS
                    break
    if nest.staged == 0:
        in_place = nest.origin.operands[1].at == nest.origin.operands[TARGET].at
        nest.origin.stream = 4 * nest.elements >= STREAM_BYTES and not in_place  # counting one input
        tile(nest, TASK_ELEMENTS, TASK_ELEMENTS)
        return run(nest, kernel, cost)
    tile(nest, cols, STAGED_ELEMENTS)
    missing = choose_movers(nest)
    return missing if missing else run(nest, kernel, SLOW_COST)


@compiled
def arrange(nest: Nest, order: Any) -> None:
    """The result's axes, innermost first: of any two, the first input that moves on both decides."""
    last = nest.rank - 1
    for k in range(nest.rank):
        place = k
        for j in range(k - 1, -1, -1):
            lead = 0
            for slot in range(1, OPERANDS):
                mine, other = abs(nest.axes[k].steps[slot]), abs(nest.axes[last - order[j]].steps[slot])
                if lead == 0 and least(mine, other):
                    lead = other - mine
            if lead < 0:
                break
            if lead > 0:
                place = j
        for j in range(k, place, -1):
            order[j] = order[j - 1]
        order[place] = last - k


@compiled
def read_inputs(job: Call, args: Any, count: int) -> int:
    numbers = 0
    for i in range(count):
        numbers |= (is_number(args[i]) or (job.operation == CLAMP and i > 0 and args[i] == none())) << i
        verdict = ACCEPTED if numbers >> i & 1 else read_halves(job, job.views[i + 1], args[i])
        if verdict != ACCEPTED:
            return verdict
    for i in range(count if job.element else 0):
        verdict = read_number(job, i + 1, args[i]) if numbers >> i & 1 else ACCEPTED
        if verdict != ACCEPTED:
            return verdict
    return ACCEPTED if job.element else ELEMENT


@compiled
def pointwise(job: Call, args: Any, count: int) -> int:
    verdict = read_inputs(job, args, count)
    if verdict != ACCEPTED:
        return verdict
    if job.operation == ADD_SCALED and job.views[3].element != NUMBER:
        return ELEMENT
    nest, sizes, order, operation = new_nest(), new_axes(), new_axes(), job.operation
    rank, wide_input, elements = 0, 0, 1.0
    for slot in range(1, count + 1):
        rank = most(rank, job.views[slot].rank)
    for d in range(rank):
        sizes[d] = 1
    for slot in range(1, count + 1):
        view = job.views[slot]
        for d in range(view.rank):
            size, at = view.sizes[d], d + rank - view.rank
            if size != 1 and sizes[at] != 1 and size != sizes[at]:
                return MISFIT
            sizes[at] = most(size, sizes[at])
        in_arithmetic = view.element == NUMBER and operation <= ADD_SCALED and slot <= 2
        if in_arithmetic and double_bits(job.halves[slot], job.kind) != job.numbers[slot]:
            wide_input = slot
    for d in range(rank):
        elements *= sizes[d]
    has_number = wide_input == 0 if operation == ADD_SCALED else wide_input != 0
    number = job.numbers[wide_input if wide_input else 3]
    shortcut = has_number and elements >= SHORTCUT_ELEMENTS and has_shortcut(operation, number, job.kind)
    verdict = need(job, operation, wide_input + SHORTCUT * shortcut)
    if verdict != ACCEPTED:
        return verdict

    open_nest(nest, rank, sizes)
    for slot in range(1, count + 1):
        bind(nest, slot, job.views[slot])
    arrange(nest, order)
    element = job.host.bool if operation >= EQ else job.element
    verdict = make_target(job, element, rank, sizes, order)
    if verdict != ACCEPTED:
        return verdict
    for slot in range(1, count + 1):
        if meets_out(job, job.views[slot]) and not is_out(job, job.views[slot]):
            return OVERLAP
    bind(nest, TARGET, job.views[TARGET])
    nest.width = element & WIDTH_MASK
    nest.origin.scalar, nest.origin.alpha = job.numbers[wide_input], job.numbers[3]
    return run_formula(
        nest, job.kernel.main, SLOW_COST if (wide_input or is_in(operation, SLOW)) and not shortcut else 1
    )


def pointwise_unit() -> list[Any]:
    return [as_builtin(pointwise)]
