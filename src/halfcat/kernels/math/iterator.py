"""Compiled: nested loops over up to four strided operands, cut into blocks for a kernel.

Axes are listed from the innermost out, and steps are in bytes. Axes 0 and 1 are a block's columns and
rows. An axis on which the target has step 0 is *reduced*: many elements along it meet in one of the target.
"""

from ctypes import Structure, c_int64, c_uint8, sizeof

from halfcat.core.status import FAILED, OK
from halfcat.core.table import AXES, words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to, words_at
from halfcat.jit.system import atomic_or, call, ceil_div, extern, free, imax, imin, malloc, symbol, udiv
from halfcat.kernels.cpu import state as copies
from halfcat.kernels.cpu.choice import kernel_at, move_key, the_kernels, use_generic_kernel
from halfcat.kernels.cpu.state import RUNS, TRANSPOSE
from halfcat.runtime.state import POOLED_BYTES, Atomic

TARGET, OPERANDS = 0, 4
#: Elements in a task. Trades the cost of starting one against sharing out evenly.
TASK_ELEMENTS = 64 * 1024
#: Halves in a block whose operands are staged, which bounds the stack space that staging takes.
STAGED_ELEMENTS = 8 * 1024
#: Work, counted in additions, that is worth one more thread. Less than this also keeps the GIL.
THREAD_WORK = 96 * 1024
#: An axis shorter than this is a poor inner loop: the kernel's call would cost more than its work.
SHORT = 8
#: Elements of the target that are closer than this are likely to share a cache line or its neighbour.
SHARING_BYTES = 128
#: Selects axes: all, those on which the target moves, or those on which it does not.
EVERY, KEPT, REDUCED = range(3)


class Axis(Structure):
    _fields_ = (*words("size", "tile"), ("steps", c_int64 * OPERANDS))


class Operand(Structure):
    """An element lies at ``at + row * r + col * c``, plus ``jump`` times its index where there is one."""

    _fields_ = words("at", "row", "col", "jump")


class LoopBlock(Structure):
    """One call of a kernel. ``scalar`` and ``alpha`` are the bits of float64 values."""

    _fields_ = (
        *words("rows", "cols", "scalar", "alpha"),
        *words("stream"),  # 1 if an elementwise result should bypass the cache
        *words("extent", "wrap"),  # indices lie below `extent`, once `wrap` is added to negative ones
        *words("helpers"),  # for the only block of a `scatter_add`: the Kernel whose tasks it may share out
        ("operands", Operand * OPERANDS),
    )


class TensorIterator(Structure):
    _fields_ = (
        *words("rank", "elements", "kernel"),
        *words("staged"),  # a bit for each operand that the kernel gets as a contiguous copy
        ("movers", c_int64 * OPERANDS),  # the kernels that make those copies
        *words("flat"),  # nonzero if, once staged, the rows of every operand follow one another
        *words("width"),  # of the target's elements
        ("widths", c_int64 * OPERANDS),  # of the inputs' elements
        *words("nested"),  # how many axes after the first two are walked before those two
        *words("cells", "batch"),  # blocks in all, and in a task
        ("status", Atomic),
        ("origin", LoopBlock),
        ("axes", Axis * AXES),
    )


as_iterator, as_block = pointer_to(TensorIterator), pointer_to(LoopBlock)
new_iterator, new_block, new_copy = on_stack(TensorIterator), on_stack(LoopBlock), on_stack(copies.CopyBlock)
new_stage, STAGE_BYTES = on_stack(c_uint8, 2 * STAGED_ELEMENTS * OPERANDS), 2 * STAGED_ELEMENTS
run_tasks, take, give = extern("halfcat_run_tasks"), extern("halfcat_take"), extern("halfcat_give")
AXIS_WORDS = sizeof(Axis) // 8


@compiled
def allocate_scratch(nbytes: int) -> int:
    """Scratch memory, or 0."""
    return take(nbytes) if nbytes >= POOLED_BYTES else malloc(nbytes)


@compiled
def free_scratch(address: int, nbytes: int) -> int:
    return give(address) if address and nbytes >= POOLED_BYTES else free(address)


@compiled
def run_parallel(function: int, context: int, tasks: int, work: int) -> int:
    """Call ``function(context, task)`` for each task, on as many threads as ``work`` is worth."""
    if work >= THREAD_WORK:
        return FAILED if run_tasks(function, context, tasks, udiv(work, THREAD_WORK)) else OK
    for task in range(tasks):
        call(function, context, task)
    return OK


@compiled
def append(iterator: TensorIterator, size: int) -> int:
    """Add an outermost axis with all steps 0, and return its number."""
    axis = iterator.axes[iterator.rank]
    axis.size, axis.tile = size, 1
    for slot in range(OPERANDS):
        axis.steps[slot] = 0
    iterator.rank += 1
    return iterator.rank - 1


@compiled
def swap(iterator: TensorIterator, j: int, k: int) -> None:
    first, second = words_at(iterator.axes[j]), words_at(iterator.axes[k])
    for i in range(AXIS_WORDS):
        first[i], second[i] = second[i], first[i]


@compiled
def simplify(iterator: TensorIterator, lead: int) -> None:
    """Drop the axes of size 1, put the rest in one operand's memory order, and coalesce the contiguous."""
    axes, kept, iterator.elements = iterator.axes, 0, 1
    for k in range(iterator.rank):
        iterator.elements *= axes[k].size
        if axes[k].size > 1:
            swap(iterator, kept, k)
            j = kept
            while j and 0 < abs(axes[j].steps[lead]) < abs(axes[j - 1].steps[lead]):
                swap(iterator, j - 1, j)
                j -= 1
            kept += 1
    iterator.rank = imin(kept, 1)
    for k in range(1, kept):
        inner, joins = axes[iterator.rank - 1], True
        for slot in range(OPERANDS):
            joins &= axes[k].steps[slot] == inner.steps[slot] * inner.size
        if joins:
            inner.size *= axes[k].size
        else:
            swap(iterator, iterator.rank, k)
            iterator.rank += 1


@compiled
def is_among(axis: Axis, which: int) -> bool:
    return which == EVERY or (axis.steps[TARGET] == 0) == (which == REDUCED)


@compiled
def bring(iterator: TensorIterator, place: int, which: int, enough: int) -> None:
    """Move to ``place`` the innermost later axis of ``enough`` elements, else the longest, else a new one."""
    best = -1
    for k in range(place, iterator.rank):
        better = best < 0 or iterator.axes[best].size < imin(enough, iterator.axes[k].size)
        if better and is_among(iterator.axes[k], which):
            best = k
    if best < 0:
        best = append(iterator, 1)
        iterator.axes[best].steps[TARGET] = 0 if which == REDUCED else iterator.width
    for k in range(best, place, -1):  # the others keep their order
        swap(iterator, k - 1, k)


@compiled
def tile(iterator: TensorIterator, cols: int, elements: int) -> None:
    """Cut the iterator into blocks of at most ``cols`` columns and about ``elements`` elements."""
    across, down = iterator.axes[0], iterator.axes[1]
    across.tile = imin(across.size, cols)
    down.tile = imin(down.size, imax(udiv(elements, across.tile), 1))
    iterator.batch = imax(udiv(TASK_ELEMENTS, across.tile * down.tile), 1)


@compiled
def count_cells(iterator: TensorIterator, which: int) -> int:
    cells = 1
    for k in range(iterator.rank):
        axis = iterator.axes[k]
        if axis.size > axis.tile and is_among(axis, which):
            cells *= ceil_div(axis.size, axis.tile)
    return cells


@compiled
def locate(iterator: TensorIterator, start: LoopBlock, block: LoopBlock, cell: int, which: int) -> None:
    """Make ``block`` the one that lies ``cell`` blocks on from ``start``, counting on some of the axes."""
    block.rows, block.cols, block.scalar, block.alpha = start.rows, start.cols, start.scalar, start.alpha
    block.extent, block.wrap, block.stream = start.extent, start.wrap, start.stream
    block.helpers = start.helpers
    for slot in range(OPERANDS):
        operand = block.operands[slot]
        operand.at, operand.jump = start.operands[slot].at, start.operands[slot].jump
        operand.col, operand.row = iterator.axes[0].steps[slot], iterator.axes[1].steps[slot]
    nested = iterator.nested
    for turn in range(iterator.rank):
        k = turn + 2 if turn < nested else turn - nested if turn < nested + 2 else turn
        axis, first = iterator.axes[k], 0
        if is_among(axis, which):
            if cell:
                cells = ceil_div(axis.size, axis.tile)
                first, cell = (cell - udiv(cell, cells) * cells) * axis.tile, udiv(cell, cells)
                for slot in range(OPERANDS):
                    block.operands[slot].at += first * axis.steps[slot]
            if k == 0:
                block.cols = imin(axis.tile, axis.size - first)
            elif k == 1:
                block.rows = imin(axis.tile, axis.size - first)


@compiled
def choose_movers(iterator: TensorIterator) -> int:
    """Find a copy kernel for each staged input, after tiling. Returns 0, or the key of a missing one."""
    across, down = iterator.axes[0], iterator.axes[1]
    for slot in range(1, OPERANDS):
        if iterator.staged >> slot & 1:
            row, col, width = down.steps[slot], across.steps[slot], iterator.widths[slot]
            key = move_key(TRANSPOSE, width, down.tile, across.tile, width * across.tile, width, row, col)
            iterator.movers[slot] = kernel_at(key)
            if iterator.movers[slot] < 0:
                if not use_generic_kernel(width * iterator.elements):
                    return key
                iterator.movers[slot] = kernel_at(RUNS)
    return OK


@compiled
def sized_copy(move: copies.CopyBlock, rows: int, cols: int, width: int) -> copies.CopyBlock:
    move.rows, move.cols, move.width, move.stream, move.distant = rows, cols, width, 0, 0
    return move


@compiled
def stage(iterator: TensorIterator, block: LoopBlock, room: int) -> None:
    """Replace the staged inputs of a block by contiguous copies in ``room``."""
    for slot in range(1, OPERANDS):
        if iterator.staged >> slot & 1:
            operand, copy, width = block.operands[slot], room + slot * STAGE_BYTES, iterator.widths[slot]
            move = sized_copy(new_copy(), block.rows, block.cols, width)
            move.source, move.source_row, move.source_col = operand.at, operand.row, operand.col
            move.target, move.target_row, move.target_col = copy, width * block.cols, width
            call(iterator.movers[slot], move)
            operand.at, operand.row, operand.col = copy, width * block.cols, width


@compiled
def unstage(source: int, rows: int, cols: int, width: int, target: int, row: int, col: int) -> None:
    """Copy contiguous results to their places."""
    move = sized_copy(new_copy(), rows, cols, width)
    move.source, move.source_row, move.source_col = source, width * cols, width
    move.target, move.target_row, move.target_col = target, row, col
    call(the_kernels().addresses[0], move)


@compiled
def copy_elements(
    target: int, source: int, count: int, target_step: int, source_step: int, width: int
) -> None:
    move = sized_copy(new_copy(), 1, count, width)
    move.source, move.source_row, move.source_col = source, 0, source_step
    move.target, move.target_row, move.target_col = target, 0, target_step
    call(the_kernels().addresses[0], move)


@compiled
def copy_strided(target: int, source: int, count: int, target_step: int, source_step: int) -> None:
    copy_elements(target, source, count, target_step, source_step, 2)


@compiled
def walk(address: int, task: int) -> int:
    """Call the kernel on each block of one task, and note the statuses that it returns."""
    iterator, block, room = as_iterator(address), new_block(), address_of(new_stage())
    for cell in range(task * iterator.batch, imin((task + 1) * iterator.batch, iterator.cells)):
        locate(iterator, iterator.origin, block, cell, EVERY)
        target = block.operands[TARGET]
        at, row, col = target.at, target.row, target.col
        if iterator.staged:
            stage(iterator, block, room)
        if iterator.staged & 1:
            target.at, target.row = room, iterator.width * block.cols
        if iterator.flat:
            block.rows, block.cols = 1, block.rows * block.cols
        status = call(iterator.kernel, block)
        if status:
            atomic_or(iterator.status, status)
        if iterator.staged & 1:
            unstage(room, block.rows, block.cols, iterator.width, at, row, col)
    return 0


the_walk = symbol("halfcat_walk")


@compiled
def run(iterator: TensorIterator, kernel: int, cost: int) -> int:
    """Run a kernel, which takes ``cost`` times as long as an addition, on every block of a tiled iterator."""
    iterator.kernel, iterator.cells, iterator.status[0] = kernel, count_cells(iterator, EVERY), OK
    # Blocks that share the target's cache lines follow one another, on one thread and while those are cached.
    k = 2
    while k < iterator.rank and abs(iterator.axes[k].steps[TARGET]) < SHARING_BYTES:
        k += 1
    iterator.nested = k - 2
    failed = run_parallel(
        the_walk(), address_of(iterator), ceil_div(iterator.cells, iterator.batch), iterator.elements * cost
    )
    return failed if failed else iterator.status[0]


def walk_unit() -> list[object]:
    return [walk]
