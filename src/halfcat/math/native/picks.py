"""Compiled: the kernels that follow an index, element by element.

A block's operands are the target, the source, the int64 index and, for sums, float64 scratch. Each index
is checked as it is read, so that none is followed out of bounds even if another thread changes it.
"""

from typing import Any

from llvmlite import ir

from halfcat.cpu.state import LANES
from halfcat.cpu.vectors import Variable, any_lane, integers, lanewise, load, offset, repeated, splat, store
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import prefetch
from halfcat.math.native.lanes import HALF, spans, whole_spans
from halfcat.math.native.nest import SHORT, TARGET, Block, as_block
from halfcat.plan.verdicts import ACCEPTED, MISFIT

SOURCE, INDEX, SUMS = 1, 2, 3
#: Rows ahead whose first cache line is asked for. Trades hiding the wait for memory against wasted loads.
AHEAD = 16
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
def copy_row(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    with builder.if_else(builder.icmp_signed("<=", count, WORD(SHORT))) as branches:
        for branch, lanes in zip(branches, (SHORT, LANES), strict=True):
            with branch:
                for span in spans(builder, count, lanes):
                    span.store(target, span.load(source))


@primitive
def fill_row(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    copies = repeated(builder, load(builder, source, HALF))
    for span in spans(builder, count):
        span.store(target, copies)


def unrolled(act: Any, prepare: Any = None) -> Any:
    """A function that handles the whole vectors of a row whose index and unindexed side are contiguous.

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
                    own = offset(builder, span.address(plain, HALF), k, 2)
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


def visitor(act: Any, head: Any = None, plain: int = SOURCE, indexed: int = TARGET) -> Any:
    """A function that runs ``act(builder, target, source, sum, alpha)`` on the addresses of each element.

    ``head``, from ``unrolled``, starts each row on the operands ``plain`` and ``indexed`` if it can.
    """
    action, start_row = primitive(act), head or primitive(lambda *_: None)

    @compiled
    def visit(block: Block) -> int:
        target, source, index, sums = (
            block.operands[0],
            block.operands[1],
            block.operands[2],
            block.operands[3],
        )
        extent, wrap, alpha, cols = block.extent, block.wrap, block.alpha, block.cols
        stream, jumper = block.operands[plain], block.operands[indexed]
        fast = cols if index.col == 8 and stream.col == 2 else 0
        for row in range(block.rows):
            to, start = target.at + row * target.row, source.at + row * source.row
            at, total = index.at + row * index.row, sums.at + row * sums.row
            own, base = stream.at + row * stream.row, jumper.at + row * jumper.row
            for col in range(start_row(fast, at, extent, own, base, jumper.col, jumper.jump, alpha), cols):
                i = index_at(at + col * index.col, wrap)
                if not is_below(i, extent):
                    return MISFIT
                into, out_of = (
                    to + col * target.col + i * target.jump,
                    start + col * source.col + i * source.jump,
                )
                action(into, out_of, total + col * sums.col + i * sums.jump, alpha)
        return ACCEPTED

    return visit


def _move(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, *unused: ir.Value) -> None:
    store(builder, target, load(builder, source, HALF))


def move_unit() -> list[Any]:
    """``move`` gathers, scatters or fills, as the operands' jumps say. ``check`` only reads the index."""
    gather_each = visitor(
        _move, unrolled(lambda builder, place, own: _move(builder, own, place)), TARGET, SOURCE
    )
    scatter_each = visitor(_move, unrolled(_move))
    check_each = visitor(lambda *_: None)

    @compiled
    def move(address: int) -> int:
        block = as_block(address)
        target, source, index = block.operands[TARGET], block.operands[SOURCE], block.operands[INDEX]
        if index.col != 0 or target.col != 2 or (source.col != 2 and source.col != 0):
            return gather_each(block) if source.jump else scatter_each(block)
        for row in range(block.rows):
            i = index_at(index.at + row * index.row, block.wrap)
            if not is_below(i, block.extent):
                return MISFIT
            if row + AHEAD < block.rows:
                soon = index_at(index.at + (row + AHEAD) * index.row, block.wrap)
                prefetch(source.at + soon * source.jump if source.jump else target.at + soon * target.jump)
            to, start = (
                target.at + row * target.row + i * target.jump,
                source.at + row * source.row + i * source.jump,
            )
            if source.col:
                copy_row(to, start, block.cols)
            else:
                fill_row(to, start, block.cols)
        return ACCEPTED

    @compiled
    def check(address: int) -> int:
        block = as_block(address)
        index = block.operands[INDEX]
        block.rows, block.cols = block.rows if index.row else 1, block.cols if index.col else 1
        if index.col != 8:
            return check_each(block)
        for row in range(block.rows):
            if any_outside(index.at + row * index.row, block.cols, block.extent, block.wrap):
                return MISFIT
        return ACCEPTED

    return [move, check]
