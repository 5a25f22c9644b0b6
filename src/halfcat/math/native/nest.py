"""Compiled: a nest of loops over up to four strided operands, cut into blocks for a kernel.

Axes are listed from the innermost out, and steps are in bytes. Axes 0 and 1 are a block's columns and
rows. An axis on which the target has step 0 is *folded*: many elements along it meet in one of the target.
"""

from ctypes import Structure, c_int64, c_uint8, sizeof

from halfcat.cpu import state as copies
from halfcat.cpu.choice import goes_without, kernel_at, move_key, the_kernels
from halfcat.cpu.state import POOLED_BYTES, RUNS, TRANSPOSE, Atomic
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import atomic_or, call, ceiling, extern, free, least, malloc, most, quotient, symbol
from halfcat.plan.table import AXES, words
from halfcat.plan.verdicts import ACCEPTED, FAILED

TARGET, OPERANDS = 0, 4
#: Elements in a task. Trades the cost of starting one against sharing out evenly.
TASK_ELEMENTS = 64 * 1024
#: Elements in a block whose operands are staged, which bounds the stack space that staging takes.
STAGED_ELEMENTS = 8 * 1024
#: Work, counted in elements added, that repays one more thread. Less than this also keeps the GIL.
THREAD_WORK = 96 * 1024
#: An axis shorter than this makes too little of a block to repay the call of a kernel.
SHORT = 8
EVERY, KEPT, FOLDED = range(3)


class Axis(Structure):
    _fields_ = (*words("size", "tile"), ("steps", c_int64 * OPERANDS))


class Operand(Structure):
    """An element lies at ``at + row * r + col * c``, plus ``jump`` times its index where there is one."""

    _fields_ = words("at", "row", "col", "jump")


class Block(Structure):
    """One call of a kernel. ``scalar`` and ``alpha`` are the bits of float64 values."""

    _fields_ = (
        *words("rows", "cols", "scalar", "alpha"),
        *words("stream"),  # 1 if an elementwise result should bypass the cache
        *words("extent", "wrap"),  # indices lie below `extent`, once `wrap` is added to negative ones
        ("operands", Operand * OPERANDS),
    )


class Nest(Structure):
    _fields_ = (
        *words("rank", "elements", "kernel"),
        *words("staged"),  # a bit for each operand that the kernel gets as a contiguous copy
        ("movers", c_int64 * OPERANDS),  # the kernels that make those copies
        *words("flat"),  # nonzero if, once staged, the rows of every operand follow one another
        *words("width"),  # of the target's elements
        *words("cells", "batch"),  # blocks in all, and in a task
        ("verdict", Atomic),
        ("origin", Block),
        ("axes", Axis * AXES),
    )


as_nest, as_block = pointer_to(Nest), pointer_to(Block)
new_nest, new_block, new_copy = on_stack(Nest), on_stack(Block), on_stack(copies.Block)
new_stage, STAGE_BYTES = on_stack(c_uint8, 2 * STAGED_ELEMENTS * OPERANDS), 2 * STAGED_ELEMENTS
run_tasks, take, give = extern("halfcat_run_tasks"), extern("halfcat_take"), extern("halfcat_give")
AXIS_WORDS = sizeof(Axis) // 8


@compiled
def borrow(nbytes: int) -> int:
    """Scratch memory, or 0."""
    return take(nbytes) if nbytes >= POOLED_BYTES else malloc(nbytes)


@compiled
def repay(address: int, nbytes: int) -> int:
    return give(address) if address and nbytes >= POOLED_BYTES else free(address)


@compiled
def spread(function: int, context: int, tasks: int, work: int) -> int:
    """Call ``function(context, task)`` for each task, on as many threads as ``work`` repays."""
    if work >= THREAD_WORK:
        return FAILED if run_tasks(function, context, tasks, quotient(work, THREAD_WORK)) else ACCEPTED
    for task in range(tasks):
        call(function, context, task)
    return ACCEPTED


@compiled
def append(nest: Nest, size: int) -> int:
    """Add an outermost axis on which nothing moves yet, and return its number."""
    axis = nest.axes[nest.rank]
    axis.size, axis.tile = size, 1
    for slot in range(OPERANDS):
        axis.steps[slot] = 0
    nest.rank += 1
    return nest.rank - 1


@compiled
def swap(nest: Nest, j: int, k: int) -> None:
    first, second = words_at(nest.axes[j]), words_at(nest.axes[k])
    for i in range(AXIS_WORDS):
        first[i], second[i] = second[i], first[i]


@compiled
def simplify(nest: Nest, lead: int) -> None:
    """Drop the axes of size 1, put the rest in one operand's memory order, and merge those that chain."""
    axes, kept, nest.elements = nest.axes, 0, 1
    for k in range(nest.rank):
        nest.elements *= axes[k].size
        if axes[k].size > 1:
            swap(nest, kept, k)
            j = kept
            while j and 0 < abs(axes[j].steps[lead]) < abs(axes[j - 1].steps[lead]):
                swap(nest, j - 1, j)
                j -= 1
            kept += 1
    nest.rank = least(kept, 1)
    for k in range(1, kept):
        inner, joins = axes[nest.rank - 1], True
        for slot in range(OPERANDS):
            joins &= axes[k].steps[slot] == inner.steps[slot] * inner.size
        if joins:
            inner.size *= axes[k].size
        else:
            swap(nest, nest.rank, k)
            nest.rank += 1


@compiled
def is_among(axis: Axis, which: int) -> bool:
    return which == EVERY or (axis.steps[TARGET] == 0) == (which == FOLDED)


@compiled
def bring(nest: Nest, place: int, which: int, enough: int) -> None:
    """Move to ``place`` the innermost later axis of ``enough`` elements, else the longest, else a new one."""
    best = -1
    for k in range(place, nest.rank):
        better = best < 0 or nest.axes[best].size < least(enough, nest.axes[k].size)
        if better and is_among(nest.axes[k], which):
            best = k
    if best < 0:
        best = append(nest, 1)
        nest.axes[best].steps[TARGET] = 0 if which == FOLDED else nest.width
    for k in range(best, place, -1):  # the others keep their order
        swap(nest, k - 1, k)


@compiled
def tile(nest: Nest, cols: int, elements: int) -> None:
    """Cut the nest into blocks of at most ``cols`` columns and about ``elements`` elements."""
    across, down = nest.axes[0], nest.axes[1]
    across.tile = least(across.size, cols)
    down.tile = least(down.size, most(quotient(elements, across.tile), 1))
    nest.batch = most(quotient(TASK_ELEMENTS, across.tile * down.tile), 1)


@compiled
def count_cells(nest: Nest, which: int) -> int:
    cells = 1
    for k in range(nest.rank):
        axis = nest.axes[k]
        if axis.size > axis.tile and is_among(axis, which):
            cells *= ceiling(axis.size, axis.tile)
    return cells


@compiled
def locate(nest: Nest, start: Block, block: Block, cell: int, which: int) -> None:
    """Make ``block`` the one that lies ``cell`` blocks on from ``start``, counting on some of the axes."""
    block.rows, block.cols, block.scalar, block.alpha = start.rows, start.cols, start.scalar, start.alpha
    block.extent, block.wrap, block.stream = start.extent, start.wrap, start.stream
    for slot in range(OPERANDS):
        operand = block.operands[slot]
        operand.at, operand.jump = start.operands[slot].at, start.operands[slot].jump
        operand.col, operand.row = nest.axes[0].steps[slot], nest.axes[1].steps[slot]
    for k in range(nest.rank):
        axis, first = nest.axes[k], 0
        if is_among(axis, which):
            if cell:
                cells = ceiling(axis.size, axis.tile)
                first, cell = (cell - quotient(cell, cells) * cells) * axis.tile, quotient(cell, cells)
                for slot in range(OPERANDS):
                    block.operands[slot].at += first * axis.steps[slot]
            if k == 0:
                block.cols = least(axis.tile, axis.size - first)
            elif k == 1:
                block.rows = least(axis.tile, axis.size - first)


@compiled
def choose_movers(nest: Nest) -> int:
    """Find a copy kernel for each staged input of a tiled nest. Returns 0, or the key of a missing one."""
    across, down = nest.axes[0], nest.axes[1]
    for slot in range(1, OPERANDS):
        if nest.staged >> slot & 1:
            row, col = down.steps[slot], across.steps[slot]
            key = move_key(TRANSPOSE, 2, down.tile, across.tile, 2 * across.tile, 2, row, col)
            nest.movers[slot] = kernel_at(key)
            if nest.movers[slot] < 0:
                if not goes_without(2 * nest.elements):
                    return key
                nest.movers[slot] = kernel_at(RUNS)
    return ACCEPTED


@compiled
def outlined(move: copies.Block, rows: int, cols: int, width: int) -> copies.Block:
    move.rows, move.cols, move.width, move.stream, move.distant = rows, cols, width, 0, 0
    return move


@compiled
def stage(nest: Nest, block: Block, room: int) -> None:
    """Replace the staged inputs of a block by contiguous copies in ``room``."""
    move = outlined(new_copy(), block.rows, block.cols, 2)
    for slot in range(1, OPERANDS):
        if nest.staged >> slot & 1:
            operand, copy = block.operands[slot], room + slot * STAGE_BYTES
            move.source, move.source_row, move.source_col = operand.at, operand.row, operand.col
            move.target, move.target_row, move.target_col = copy, 2 * block.cols, 2
            call(nest.movers[slot], move)
            operand.at, operand.row, operand.col = copy, 2 * block.cols, 2


@compiled
def unstage(source: int, rows: int, cols: int, width: int, target: int, row: int, col: int) -> None:
    """Copy contiguous results to their places."""
    move = outlined(new_copy(), rows, cols, width)
    move.source, move.source_row, move.source_col = source, width * cols, width
    move.target, move.target_row, move.target_col = target, row, col
    call(the_kernels().addresses[0], move)


@compiled
def copy_strided(target: int, source: int, count: int, target_step: int, source_step: int) -> None:
    move = outlined(new_copy(), 1, count, 2)
    move.source, move.source_row, move.source_col = source, 0, source_step
    move.target, move.target_row, move.target_col = target, 0, target_step
    call(the_kernels().addresses[0], move)


@compiled
def walk(address: int, task: int) -> int:
    """Call the kernel on each block of one task, and note the verdicts that it returns."""
    nest, block, room = as_nest(address), new_block(), address_of(new_stage())
    for cell in range(task * nest.batch, least((task + 1) * nest.batch, nest.cells)):
        locate(nest, nest.origin, block, cell, EVERY)
        target = block.operands[TARGET]
        at, row, col = target.at, target.row, target.col
        if nest.staged:
            stage(nest, block, room)
        if nest.staged & 1:
            target.at, target.row = room, nest.width * block.cols
        if nest.flat:
            block.rows, block.cols = 1, block.rows * block.cols
        verdict = call(nest.kernel, block)
        if verdict:
            atomic_or(nest.verdict, verdict)
        if nest.staged & 1:
            unstage(room, block.rows, block.cols, nest.width, at, row, col)
    return 0


the_walk = symbol("halfcat_math_walk")


@compiled
def run(nest: Nest, kernel: int, cost: int) -> int:
    """Run a kernel, which takes ``cost`` times as long as an addition, on every block of a tiled nest."""
    nest.kernel, nest.cells, nest.verdict[0] = kernel, count_cells(nest, EVERY), ACCEPTED
    failed = spread(the_walk(), address_of(nest), ceiling(nest.cells, nest.batch), nest.elements * cost)
    return failed if failed else nest.verdict[0]


def walk_unit() -> list[object]:
    return [walk]
