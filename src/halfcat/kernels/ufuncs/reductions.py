"""Compiled: sums in NumPy's own order, and the first largest or smallest element of a row."""

from ctypes import c_uint16

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import FLOAT16
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive, words_at
from halfcat.jit.system import call, imin
from halfcat.kernels.simd.halves import narrow, widen
from halfcat.kernels.simd.lanes import HALF, INFINITY, SIGN, Span, accumulate, add_lanes, read_ahead, spans
from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.simd.vectors import LANES, Variable, integers, intrinsic, offset, repeated
from halfcat.kernels.ufuncs.calls import (
    SHORTEST,
    STAGED,
    as_call,
    as_loop,
    contiguous,
    forward_part,
    forward_whole,
    raised_errors,
    set_errors,
    tally,
)
from halfcat.kernels.ufuncs.operands import Context, Halves
from halfcat.kernels.ufuncs.state import Loop

# NumPy's pairwise sum halves a row until it is this short, and then keeps this many partial sums.
PAIRWISE_BLOCK, PARTIAL_SUMS = 128, 8
#: The most elements that the kernel for extremes takes, whose lanes count in 16 bits.
SEARCHED = 1 << 15
NAN_RANK, FLOAT16_INFINITY = SIGN - 1, INFINITY[FLOAT16]
SINGLE, INT = ir.FloatType(), ir.IntType(32)

as_halves, new_halves = pointer_to(c_uint16), on_stack(c_uint16, STAGED)


def as_word(builder: ir.IRBuilder, single: ir.Value) -> ir.Value:
    """C functions here return integers, so a float32 travels as its bits."""
    return builder.zext(builder.bitcast(single, INT), WORD)


def as_single(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(word, INT), SINGLE)


def write_sum(kind: int, builder: ir.IRBuilder, row: ir.Value, count: ir.Value) -> ir.Value:
    """The float32 sum of a contiguous row of at least PARTIAL_SUMS elements."""

    def values(start: ir.Value, lanes: int) -> ir.Value:
        return widen(builder, Span(builder, start, None, lanes).load(row), kind)

    with builder.if_then(builder.icmp_unsigned(">", count, WORD(PAIRWISE_BLOCK))):
        half = builder.and_(builder.lshr(count, WORD(1)), WORD(-PARTIAL_SUMS))
        parts = (row, half), (offset(builder, row, 2, half), builder.sub(count, half))
        halves = [as_single(builder, builder.call(builder.function, part)) for part in parts]
        builder.ret(as_word(builder, builder.fadd(*halves)))
    for line in range(0, 2 * PAIRWISE_BLOCK, 64):
        read_ahead(builder, builder.add(row, WORD(line)))
    whole, sums = builder.and_(count, WORD(-PARTIAL_SUMS)), Variable(builder, values(WORD(0), PARTIAL_SUMS))
    with cgutils.for_range_slice(builder, WORD(PARTIAL_SUMS), whole, WORD(PARTIAL_SUMS)) as (start, _):
        sums.set(builder.fadd(sums.get(), values(start, PARTIAL_SUMS)))

    def add_one(total: ir.Value, i: ir.Value) -> ir.Value:
        return builder.fadd(total, builder.bitcast(values(builder.add(whole, i), 1), SINGLE))

    return as_word(
        builder, accumulate(builder, builder.sub(count, whole), add_lanes(builder, sums.get()), add_one)
    )


@primitive
def add_to_float16(builder: ir.IRBuilder, half: ir.Value, single: ir.Value) -> ir.Value:
    total = widen(builder, repeated(builder, builder.trunc(half, HALF), 1), FLOAT16)
    total = builder.fadd(total, repeated(builder, as_single(builder, single), 1))
    return builder.zext(builder.bitcast(narrow(builder, total, FLOAT16), HALF), WORD)


@compiled
def reduce_sum(address: int) -> int:
    """For float16. ml_dtypes rounds after each addition, which no vector can do faster."""
    job = as_call(address)
    if job.steps[1] == 2 and job.dimensions[0] >= PARTIAL_SUMS:
        total, errors = as_halves(job.args[0]), raised_errors()
        result = add_to_float16(total[0], call(job.loop.kernels.sum, job.args[1], job.dimensions[0]))
        set_errors(errors)  # the unused lanes of a register may have raised some
        if result & SIGN - 1 < FLOAT16_INFINITY:
            tally(job.loop, job.dimensions[0])
            total[0] = result
            return 0
    return forward_whole(job)


def write_extreme(kind: int, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    """The highest rank in a contiguous row, shifted up by 16 bits, and the complement of its first position.

    Ranks are multiplied by ``direction``, which is 1 or -1, and a NaN has ``nan_rank``.
    """
    row, count, *numbers = args
    direction, nan_rank = (Lanes(builder, repeated(builder, builder.trunc(word, HALF))) for word in numbers)
    best, places = (Variable(builder, direction.like(value).value) for value in (-SIGN, 0))
    for span in spans(builder, count):
        read_ahead(builder, span.address(row, HALF))
        x = Halves(Context(builder, kind), Lanes(builder, span.load(row)))
        rank = (x.rank * direction).unless(x.is_nan, nan_rank)
        if span.mask is not None:
            rank = rank.unless(~Lanes(builder, span.mask), -SIGN)
        higher = (rank > Lanes(builder, best.get())).value
        best.set(rank.call("smax", Lanes(builder, best.get())).value)
        places.set(builder.select(higher, repeated(builder, builder.trunc(span.start, HALF)), places.get()))
    positions = Lanes(builder, builder.add(places.get(), ir.Constant(integers(2, LANES), list(range(LANES)))))
    keys = (Lanes(builder, best.get()).convert("sext", 4) << 16) | (~positions).convert("zext", 4)
    return builder.sext(intrinsic(builder, "vector.reduce.smax.{}", keys.value.type, INT, keys.value), WORD)


@compiled
def search(loop: Loop, row: int, count: int) -> tuple[int, int]:
    """The rank and the position of the first extreme element. Only float16 has its NaNs skipped."""
    nan_rank = -NAN_RANK if loop.skips_nan and loop.kind == FLOAT16 else NAN_RANK
    key = call(loop.kernels.extreme, row, count, 1 - 2 * loop.least, nan_rank)
    return key >> 16, ~key & 0xFFFF


@compiled
def reduce_extreme(address: int) -> int:
    """NumPy's loop is shown one element of each block, and does the rest.

    ml_dtypes keeps the last of equal zeros, and may raise a flag for any NaN, so it sees such blocks whole.
    """
    job, buffer = as_call(address), address_of(new_halves())
    loop, count, step = job.loop, job.dimensions[0], job.steps[1]
    start, block = 0, SEARCHED if step == 2 else STAGED
    tally(loop, count)
    while start < count:
        row, length = job.args[1] + start * step, imin(block, count - start)
        rank, position = search(loop, contiguous(buffer, row, step, length), length)
        whole = loop.kind != FLOAT16 and (rank == 0 or rank == NAN_RANK)
        forward_part(job, job.args, job.steps, start if whole else start + position, length if whole else 1)
        start += length
    return 0


@compiled
def enter_arg(row: int, count: int, result: int, array: int, unused: int, spare: int, address: int) -> int:
    """``argmax`` and ``argmin`` of a dtype's ``PyArray_ArrFuncs``."""
    loop, best, start = as_loop(address), -SIGN, 0
    if count < SHORTEST:
        return call(loop.original, row, count, result, array)
    tally(loop, count)
    while start < count and best != NAN_RANK:
        rank, position = search(loop, row + 2 * start, imin(SEARCHED, count - start))
        if rank > best:
            best, words_at(result)[0] = rank, start + position
        start += SEARCHED
    return 0
