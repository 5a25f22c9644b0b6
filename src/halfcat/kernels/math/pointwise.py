"""Compiled: the builtin for elementwise operations, whose arguments are ``(a[, b[, c]])``."""

from typing import Any

from halfcat.core.build import broadcasts, kind_of, new_axes
from halfcat.core.modes import CUT
from halfcat.core.status import OK, OVERLAP, SHAPE_MISMATCH, UNSUPPORTED_DTYPE
from halfcat.core.table import FLOAT32, FLOAT64, WIDTH_MASK
from halfcat.jit.compiler import compiled
from halfcat.jit.system import call, imax, imin, none, udiv
from halfcat.kernels.cpu.schedule import STREAM_BYTES
from halfcat.kernels.math.call import (
    NUMBER,
    Call,
    as_builtin,
    bind,
    double_bits,
    is_number,
    is_out,
    make_target,
    meets_out,
    need,
    open_iterator,
    read_halves,
    read_number,
)
from halfcat.kernels.math.estimates import find_shortcut
from halfcat.kernels.math.iterator import (
    EVERY,
    OPERANDS,
    SHORT,
    STAGE_BYTES,
    TARGET,
    TASK_ELEMENTS,
    TensorIterator,
    bring,
    choose_movers,
    new_iterator,
    run,
    simplify,
    swap,
    tile,
)
from halfcat.kernels.math.state import (
    BOOLEAN,
    BOUNDS,
    EXACT_NUMBERS,
    FLOAT32_TO_FLOAT32,
    FLOAT32_TO_HALF,
    FLOAT64_TO_HALF,
    HALF_RESULT,
    SCALED,
    SHORTCUT,
    SLOW,
)

#: Columns in a block with a transposed input. Both sides then use whole cache lines.
CROSSED_COLS = 128
#: Shorter rows leave too much of a vector empty, so they are staged end to end.
NARROW = 16
#: How many additions an element costs when it is staged, divided or widened to float64.
SLOW_COST = 4
#: Fewer elements than this are not worth the test for a shortcut.
SHORTCUT_ELEMENTS = 8192


@compiled
def run_formula(iterator: TensorIterator, kernel: int, cost: int) -> int:
    """Run an elementwise kernel on bound operands, staging those that it cannot read."""
    simplify(iterator, TARGET)
    bring(iterator, 0, EVERY, 1)
    bring(iterator, 1, EVERY, SHORT)
    across, down, widths = iterator.axes[0], iterator.axes[1], iterator.widths
    cols = staged_elements = udiv(STAGE_BYTES, imax(widths[1], widths[2]))
    iterator.staged = across.steps[TARGET] != iterator.width
    iterator.flat = (
        across.size < NARROW and not iterator.staged and down.steps[TARGET] == across.size * iterator.width
    )
    for slot in range(1, OPERANDS):
        is_readable = across.steps[slot] == widths[slot] or across.steps[slot] == 0
        if iterator.flat:
            is_flat = is_readable and down.steps[slot] == across.size * across.steps[slot]
            iterator.staged |= (not is_flat) << slot
        elif not is_readable:
            iterator.staged |= 1 << slot
            for k in range(1, iterator.rank):
                if 0 < abs(iterator.axes[k].steps[slot]) < abs(across.steps[slot]):
                    swap(iterator, 1, k)
                    cols = CROSSED_COLS
                    break
    if iterator.staged == 0:
        in_place = iterator.origin.operands[1].at == iterator.origin.operands[TARGET].at
        iterator.origin.stream = 4 * iterator.elements >= STREAM_BYTES and not in_place  # counting one input
        tile(iterator, TASK_ELEMENTS, TASK_ELEMENTS)
        return run(iterator, kernel, cost)
    tile(iterator, cols, staged_elements)
    missing = choose_movers(iterator)
    return missing if missing else run(iterator, kernel, SLOW_COST)


@compiled
def arrange(iterator: TensorIterator, order: Any) -> None:
    """The result's axes, innermost first: of any two, the first input with a stride on both decides."""
    last = iterator.rank - 1
    for k in range(iterator.rank):
        place = k
        for j in range(k - 1, -1, -1):
            lead = 0
            for slot in range(1, OPERANDS):
                mine, other = (
                    abs(iterator.axes[k].steps[slot]),
                    abs(iterator.axes[last - order[j]].steps[slot]),
                )
                if lead == 0 and imin(mine, other):
                    lead = other - mine
            if lead < 0:
                break
            if lead > 0:
                place = j
        for j in range(k, place, -1):
            order[j] = order[j - 1]
        order[place] = last - k


@compiled
def is_wide_array(job: Call, slot: int) -> bool:
    """Whether an input that is not a half may be the one wide operand of arithmetic."""
    kind, wanted = kind_of(job.views[slot].dtype_code), FLOAT64 if job.flags & HALF_RESULT else FLOAT32
    return job.flags & EXACT_NUMBERS != 0 and slot <= 2 and kind == wanted


@compiled
def read_inputs(job: Call, args: Any, count: int) -> int:
    """At least one input is a half array. The others are of its dtype, are numbers, or are wide arrays."""
    numbers = wide = 0
    for i in range(count):
        numbers |= (is_number(args[i]) or (job.flags & BOUNDS != 0 and i > 0 and args[i] == none())) << i
        job.views[i + 1].dtype_code = NUMBER
        status = OK if numbers >> i & 1 else read_halves(job, job.views[i + 1], args[i])
        if status == UNSUPPORTED_DTYPE and is_wide_array(job, i + 1):
            wide = i + 1
        elif status != OK:
            return status
    if job.dtype_code == 0:
        return UNSUPPORTED_DTYPE
    # In torch, an operand of rank 0 does not promote one of a higher rank, and so counts as a number.
    if wide and not job.backend.has_scalars and job.views[wide].rank == 0 < job.views[3 - wide].rank:
        numbers |= 1 << wide - 1
    for i in range(count):
        status = read_number(job, i + 1, args[i]) if numbers >> i & 1 else OK
        if status != OK:
            return status
    return OK


@compiled
def mixed_variant(job: Call) -> int:
    """For a wide array. A half ``out`` gets the float32 result cast, which float64 arithmetic is not."""
    if job.flags & HALF_RESULT:
        return FLOAT64_TO_HALF
    out = job.views[TARGET]
    if job.out and not job.flags & SCALED and call(job.backend.describe, job.out, out, CUT) == OK:
        return FLOAT32_TO_HALF if out.dtype_code == job.dtype_code else FLOAT32_TO_FLOAT32
    return FLOAT32_TO_FLOAT32


@compiled
def pointwise(job: Call, args: Any, count: int) -> int:
    status = read_inputs(job, args, count)
    if status != OK:
        return status
    if job.flags & SCALED and job.views[3].dtype_code != NUMBER:
        return UNSUPPORTED_DTYPE
    iterator, sizes, order, flags = new_iterator(), new_axes(), new_axes(), job.flags
    rank, wide_input, wide_array, elements = 0, 0, 0, 1.0
    for slot in range(1, count + 1):
        rank = imax(rank, job.views[slot].rank)
    for d in range(rank):
        sizes[d] = 1
    for slot in range(1, count + 1):
        view = job.views[slot]
        for d in range(view.rank):
            size, at = view.sizes[d], d + rank - view.rank
            if not broadcasts(size, sizes[at]):
                return SHAPE_MISMATCH
            sizes[at] = imax(size, sizes[at])
        in_arithmetic = view.dtype_code == NUMBER and flags & EXACT_NUMBERS != 0 and slot <= 2
        if in_arithmetic and double_bits(job.halves[slot], job.kind) != job.numbers[slot]:
            wide_input = slot
        elif view.dtype_code != NUMBER and view.dtype_code != job.dtype_code:
            wide_array = slot
    for d in range(rank):
        elements *= sizes[d]
    has_number = wide_input == 0 if flags & SCALED else wide_input != 0
    number = job.numbers[wide_input if wide_input else 3]
    is_tested = has_number and elements >= SHORTCUT_ELEMENTS
    shortcut = find_shortcut(flags, number, job.kind, wide_input == 1) if is_tested else 0
    variant = mixed_variant(job) if wide_array else SHORTCUT * (shortcut != 0)
    status = need(job, wide_input + wide_array + variant)
    if status != OK:
        return status

    open_iterator(iterator, rank, sizes)
    for slot in range(1, count + 1):
        bind(iterator, slot, job.views[slot])
    arrange(iterator, order)
    dtype_code = job.backend.bool if flags & BOOLEAN else job.dtype_code
    if variant == FLOAT32_TO_FLOAT32:
        dtype_code = job.views[wide_array].dtype_code
    status = make_target(job, dtype_code, rank, sizes, order)
    if status != OK:
        return status
    for slot in range(1, count + 1):
        if meets_out(job, job.views[slot]) and not is_out(job, job.views[slot]):
            return OVERLAP
    bind(iterator, TARGET, job.views[TARGET])
    iterator.width = dtype_code & WIDTH_MASK
    iterator.origin.scalar, iterator.origin.alpha = job.numbers[wide_input], job.numbers[3]
    if variant == SHORTCUT:
        iterator.origin.scalar, iterator.origin.alpha = (
            (shortcut, number) if flags & SCALED else (number, shortcut)
        )
    is_slow = wide_input | flags & SLOW and variant != SHORTCUT
    return run_formula(iterator, job.kernel.main, SLOW_COST if is_slow else 2 if wide_array else 1)


def pointwise_unit() -> list[Any]:
    return [as_builtin(pointwise)]
