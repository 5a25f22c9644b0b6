"""Compiled: the kernels that follow an index, element by element.

A block's operands are the target, the source, the int64 index and, for sums, float64 scratch. Each index
is checked as it is read, so that none is followed out of bounds even if another thread changes it.
"""

from typing import Any

from llvmlite import ir

from halfcat.core.status import OK, SHAPE_MISMATCH
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import imin, memcpy, prefetch, udiv
from halfcat.kernels.cpu.copy.runs import LONG_RUN, short_runs
from halfcat.kernels.cpu.copy.streams import move_line
from halfcat.kernels.math.iterator import TARGET, LoopBlock, as_block, copy_strided
from halfcat.kernels.simd.lanes import HALF, spans, whole_spans
from halfcat.kernels.simd.vectors import (
    CACHE_LINE,
    LANES,
    Variable,
    any_lane,
    integers,
    lanewise,
    load,
    offset,
    repeated,
    splat,
    store,
)

SOURCE, INDEX, SUMS = 1, 2, 3
#: Elements ahead that are asked for. Trades hiding the wait for memory against wasted loads.
AHEAD = 16
#: The same for whole rows: the bytes that are on their way at a time, and the most of one row.
IN_FLIGHT_BYTES, FETCHED_BYTES = 12 * 1024, 2048
#: Rows that lie within this many bytes are not asked for.
NEAR_BYTES = 1024 * 1024
#: Places spread over more bytes than this are asked for ahead of time, STRETCH entries at once.
CACHED_BYTES, STRETCH = 8 * 1024 * 1024, 32
#: Elements that are checked and moved in one turn of a loop.
UNROLLED = 8

is_below = primitive(lambda builder, a, b: builder.zext(builder.icmp_unsigned("<", a, b), WORD))


@primitive
def index_at(builder: ir.IRBuilder, address: ir.Value, wrap: ir.Value) -> ir.Value:
    index = load(builder, address, WORD)
    return builder.add(index, builder.and_(wrap, builder.ashr(index, WORD(63))))


@primitive
def any_outside(builder: ir.IRBuilder, row: Any, count: Any, extent: Any, wrap: Any) -> ir.Value:
    highest = Variable(builder, splat(integers(8, LANES), 0))
    for span in spans(builder, count):
        shifted = builder.add(span.load(row, WORD), repeated(builder, wrap))
        highest.set(lanewise(builder, "umax", highest.get(), shifted))
    outside = builder.icmp_unsigned(">=", highest.get(), repeated(builder, builder.add(extent, wrap)))
    return builder.zext(any_lane(builder, outside), WORD)


@primitive
def copy_row(builder: ir.IRBuilder, target: Any, source: Any, count: Any, *steps: Any) -> None:
    for span in spans(builder, count):
        span.store(target, span.load(source))


@primitive
def _fill_row(builder: ir.IRBuilder, target: Any, source: Any, count: Any, *steps: Any) -> None:
    copies = repeated(builder, load(builder, source, HALF))
    for span in spans(builder, count):
        span.store(target, copies)


@compiled
def fetch_places(index: int, step: int, first: int, count: int, base: int, col: int, jump: int) -> None:
    """Start loading the places of a stretch of a row's ``count`` entries. A bad index is harmless."""
    for entry in range(first, imin(first + STRETCH, count)):
        prefetch(base + entry * col + index_at(index + entry * step, 0) * jump)


def unrolled(act: Any, prepare: Any = None, step: int = 2) -> Any:
    """A function for the whole vectors of a row whose index is contiguous, and unindexed side has ``step``.

    It runs ``act(builder, indexed address, unindexed address)``, or, for the latter, a lane of what
    ``prepare(builder, halves, alpha)`` gives. It returns how many it did, and stops short of a bad index.
    """

    @primitive
    def head(
        builder: ir.IRBuilder, count: Any, index: Any, extent: Any, plain: Any, *indexed: Any
    ) -> ir.Value:
        base, col, jump, alpha = indexed
        done, end = Variable(builder, WORD(0)), builder.append_basic_block()

        def sweep(col: ir.Value, jump: ir.Value) -> None:
            for span in whole_spans(builder, count, UNROLLED):
                at, first = span.address(index, WORD), builder.add(base, builder.mul(span.start, col))
                picks = [load(builder, offset(builder, at, k, 8), WORD) for k in range(UNROLLED)]
                for pick in picks:
                    fine = builder.append_basic_block()
                    builder.cbranch(builder.icmp_unsigned("<", pick, extent), fine, end).set_weights(
                        [1000, 1]
                    )
                    builder.position_at_end(fine)
                values = prepare and prepare(builder, span.load(plain), alpha)
                for k, pick in enumerate(picks):
                    place = builder.add(offset(builder, first, k, col), builder.mul(pick, jump))
                    own = offset(builder, offset(builder, plain, step, span.start), k, step)
                    act(builder, place, builder.extract_element(values, WORD(k)) if prepare else own)
                done.set(builder.add(span.start, WORD(UNROLLED)))

        # Indexing the last axis is the commonest case, and constant steps halve its instructions.
        width = WORD(8 if prepare else 2)
        last_axis = builder.and_(
            builder.icmp_signed("==", col, WORD(0)), builder.icmp_signed("==", jump, width)
        )
        with builder.if_else(last_axis) as (constant, general):
            with constant:
                sweep(WORD(0), width)
            with general:
                sweep(col, jump)
        builder.branch(end)
        builder.position_at_end(end)
        return done.get()

    return head


def visitor(act: Any, head: Any = None, plain: int = SOURCE, indexed: int = TARGET, step: int = 2) -> Any:
    """A function that runs ``act(builder, target, source, sum, alpha)`` on the addresses of each element.

    ``head``, from ``unrolled``, starts each row on the operands ``plain`` and ``indexed``, if the
    elements of the first are ``step`` apart.
    """
    action, start_row = primitive(act), head or primitive(lambda *_: None)

    @compiled
    def visit(block: LoopBlock) -> int:
        target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
        sums, stream, jumper = block.operands[SUMS], block.operands[plain], block.operands[indexed]
        # In locals, since any store could be to the block for all that LLVM knows.
        extent, wrap, alpha, cols, index_col = block.extent, block.wrap, block.alpha, block.cols, index.col
        target_col, source_col, sums_col = target.col, source.col, sums.col
        target_jump, source_jump, sums_jump = target.jump, source.jump, sums.jump
        fast = index_col == 8 and stream.col == step and cols >= UNROLLED
        far = cols > AHEAD and extent * imin(abs(jumper.jump), CACHE_LINE) > CACHED_BYTES
        for row in range(block.rows):
            to, start = target.at + row * target.row, source.at + row * source.row
            at, total, first = index.at + row * index.row, sums.at + row * sums.row, 0
            while first < cols:
                end = imin(first + STRETCH, cols) if far else cols
                if far or fast:
                    own, base = stream.at + row * stream.row, jumper.at + row * jumper.row
                    if far:
                        fetch_places(at, index_col, end, cols, base, jumper.col, jumper.jump)
                    at_first, base = at + 8 * first, base + first * jumper.col
                    count = end - first if fast else 0
                    first += start_row(
                        count, at_first, extent, own + step * first, base, jumper.col, jumper.jump, alpha
                    )
                for col in range(first, end):
                    i = index_at(at + col * index_col, wrap)
                    if not is_below(i, extent):
                        return SHAPE_MISMATCH
                    into = to + col * target_col + i * target_jump
                    out_of = start + col * source_col + i * source_jump
                    action(into, out_of, total + col * sums_col + i * sums_jump, alpha)
                first = end
        return OK

    return visit


@compiled
def fetch(address: int, nbytes: int) -> None:
    """Start loading every cache line of a run of bytes. No branch depends on the address."""
    for line in range(0, nbytes - 1, CACHE_LINE):
        prefetch(address + line)
    prefetch(address + nbytes - 1)


def row_visitor(act: Any, is_run: bool = False, size: int = 0) -> Any:
    """A function that runs ``act(target, source, count, target step, source step)`` on each indexed row.

    With ``is_run``, a row is ``count`` adjacent bytes, which ``size`` may fix. The function may look at
    ``known`` indices, which are at least the block's rows.
    """

    @compiled
    def visit(block: LoopBlock, given: int, known: int) -> int:
        target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
        rows, count, wrap = block.rows, size if size else given, block.wrap
        extent, picks, step = block.extent, index.at, index.row
        to, target_row, target_col, target_jump = target.at, target.row, target.col, target.jump
        start, source_row, source_col, source_jump = source.at, source.row, source.col, source.jump
        base, jump = (start, source_jump) if source_jump else (to, target_jump)
        span = imin(count, FETCHED_BYTES) if is_run and not 0 < size <= 16 else 1
        ahead = imin(udiv(IN_FLIGHT_BYTES, span + CACHE_LINE), known)
        is_far = step and extent * abs(jump) > NEAR_BYTES
        for row in range(ahead if is_far else 0):
            fetch(base + index_at(picks + row * step, wrap) * jump, span)
        fetched = known - ahead if is_far else 0
        for row in range(rows):
            i = index_at(picks + row * step, wrap)
            if not is_below(i, extent):
                return SHAPE_MISMATCH
            if row < fetched:
                fetch(base + index_at(picks + (row + ahead) * step, wrap) * jump, span)
            into, out_of = to + row * target_row + i * target_jump, start + row * source_row + i * source_jump
            act(into, out_of, count, target_col, source_col)
        return OK

    return visit


@compiled
def _short_run(target: int, source: int, nbytes: int, target_step: int, source_step: int) -> None:
    short_runs(target, source, nbytes, 1, 0, 0, 1, 0, 0)


@compiled
def _long_run(target: int, source: int, nbytes: int, target_step: int, source_step: int) -> None:
    if nbytes >= LONG_RUN:
        memcpy(target, source, nbytes)
        return
    for at in range(0, nbytes - CACHE_LINE, CACHE_LINE):
        move_line(target + at, source + at)
    move_line(target + nbytes - CACHE_LINE, source + nbytes - CACHE_LINE)


_rows_of_2, _rows_of_4, _rows_of_8, _rows_of_16, _rows_of_32, _short_rows = (
    row_visitor(_short_run, True, size) for size in (2, 4, 8, 16, 32, 0)
)
_long_rows = row_visitor(_long_run, True)


@compiled
def move_rows(block: LoopBlock, nbytes: int, known: int) -> int:
    """Gather or scatter rows of ``nbytes`` adjacent bytes, for ``index_select`` and ``take`` alike."""
    if nbytes == 2:
        return _rows_of_2(block, nbytes, known)
    if nbytes == 4:
        return _rows_of_4(block, nbytes, known)
    if nbytes == 8:
        return _rows_of_8(block, nbytes, known)
    if nbytes == 16:
        return _rows_of_16(block, nbytes, known)
    if nbytes == 32:
        return _rows_of_32(block, nbytes, known)
    return _short_rows(block, nbytes, known) if nbytes <= 2 * CACHE_LINE else _long_rows(block, nbytes, known)


def _move(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, *unused: ir.Value) -> None:
    store(builder, target, load(builder, source, HALF))


def move_unit() -> list[Any]:
    """``move`` gathers, scatters or fills, as the operands' jumps say. ``check`` only reads the index."""
    gather_each = visitor(
        _move, unrolled(lambda builder, place, own: _move(builder, own, place)), TARGET, SOURCE
    )
    scatter_each = visitor(_move, unrolled(_move))
    fill_each = visitor(_move, unrolled(_move, step=0), step=0)
    check_each = visitor(lambda *_: None)
    filled_rows, strided_rows = row_visitor(_fill_row), row_visitor(copy_strided)

    @compiled
    def move(address: int) -> int:
        block = as_block(address)
        target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
        contiguous = target.col == 2 and (source.col == 2 or source.col == 0)
        if index.col != 0 or not (contiguous or block.cols >= LANES):
            return (
                gather_each(block) if source.jump else scatter_each(block) if source.col else fill_each(block)
            )
        if not contiguous:
            return strided_rows(block, block.cols, block.rows)
        if source.col == 0:
            return filled_rows(block, block.cols, block.rows)
        return move_rows(block, 2 * block.cols, block.rows)

    @compiled
    def check(address: int) -> int:
        block = as_block(address)
        index = block.operands[INDEX]
        block.rows, block.cols = block.rows if index.row else 1, block.cols if index.col else 1
        if index.col != 8:
            return check_each(block)
        for row in range(block.rows):
            if any_outside(index.at + row * index.row, block.cols, block.extent, block.wrap):
                return SHAPE_MISMATCH
        return OK

    return [move, check]
