"""Compiled: runs a formula over the operands of an inner loop, and has NumPy compute its doubtful lanes."""

from ctypes import Structure, c_int64, c_uint8, sizeof
from functools import reduce
from operator import or_
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, primitive, words_at
from halfcat.jit.system import call, imax, imin, udiv
from halfcat.kernels.simd.lanes import HALF, read_ahead
from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.simd.vectors import LANES, Variable, any_lane, integers, load, offset, repeated, store
from halfcat.kernels.ufuncs.calls import (
    STAGED,
    Call,
    as_call,
    forward_part,
    forward_whole,
    in_parallel,
    move,
    raised_errors,
    set_errors,
    tally,
)
from halfcat.kernels.ufuncs.formulas import BY_NAME
from halfcat.kernels.ufuncs.operands import Context, Halves
from halfcat.kernels.ufuncs.state import ARITHMETIC, OPERANDS, WIDTHS

#: A kernel returns after this many vectors with doubtful lanes, so that it learns of the flags they raise.
DOUBTS = 16
#: If a vector has more doubtful lanes, one call of NumPy's loop for all of it costs less than one for each.
FEW_LANES = 4
#: Strided elements that take about 5 µs to copy.
STRIDED_GRAIN = 1 << 14
EVERY_LANE = (1 << LANES) - 1
BUFFER_BYTES = STAGED * max(WIDTHS.values())


class Doubt(Structure):
    _fields_ = words("start", "lanes")


class Rows(Structure):
    """What a formula's kernel works on: whole vectors, from ``start`` to ``end``.

    A step is the operand's width, or 0 for an input whose one vector is used throughout. An output is apart
    from every input or the same as one. The kernel leaves doubtful lanes of the outputs as they were, lists
    them, and moves ``start`` on.
    """

    _fields_ = (
        ("at", c_int64 * OPERANDS),
        ("steps", c_int64 * OPERANDS),
        *words("start", "end", "raised", "table"),
        ("doubts", Doubt * DOUBTS),
    )


def write_kernel(kind: int, name: str, types: str, builder: ir.IRBuilder, rows: ir.Value) -> ir.Value:
    """A function of ``Rows`` that returns how many doubts it listed."""

    def field(name: str, i: int = 0) -> ir.Value:
        return builder.add(rows, WORD(getattr(Rows, name).offset + 8 * i))

    inputs, outputs = types.split("->")
    at, steps = ([load(builder, field(name, i), WORD) for i in range(OPERANDS)] for name in ("at", "steps"))
    start, end, raised, table = (
        load(builder, field(name), WORD) for name in ("start", "end", "raised", "table")
    )
    listed = Variable(builder, WORD(0))
    with cgutils.for_range_slice(builder, start, end, WORD(LANES)) as (first, _):
        context = Context(builder, kind, raised, table, builder.add(at[0], builder.mul(first, steps[0])))
        operands: list[Any] = []
        for i, char in enumerate(inputs):
            read_ahead(builder, address := builder.add(at[i], builder.mul(first, steps[i])))
            lanes = Lanes(builder, load(builder, address, integers(WIDTHS[char], LANES)))
            operands.append(Halves(context, lanes) if char == "e" else lanes)
        *results, doubtful = BY_NAME[name](*operands)
        if name not in ARITHMETIC:
            doubtful = reduce(or_, [x.is_signalling for x in operands if isinstance(x, Halves)]) | doubtful
        stores = [
            (offset(builder, row, WIDTHS[char], first), result.convert("zext", WIDTHS[char]).value)
            for row, char, result in zip(at[len(inputs) :], outputs, results, strict=False)
        ]
        with builder.if_else(any_lane(builder, doubtful.value), likely=False) as (unsure, sure):
            with unsure:
                mask = builder.bitcast(doubtful.value, ir.IntType(LANES))
                many = builder.icmp_unsigned(">", builder.ctpop(mask), mask.type(FEW_LANES))
                mask = builder.select(many, mask.type(-1), mask)
                for address, value in stores:
                    old = load(builder, address, value.type)
                    store(
                        builder,
                        address,
                        builder.select(builder.bitcast(mask, doubtful.value.type), old, value),
                    )
                doubt = offset(builder, field("doubts"), sizeof(Doubt), listed.get())
                store(builder, doubt, first)
                store(builder, offset(builder, doubt, 1, Doubt.lanes.offset), builder.zext(mask, WORD))
                listed.set(builder.add(listed.get(), WORD(1)))
                with builder.if_then(builder.icmp_unsigned("==", listed.get(), WORD(DOUBTS))):
                    store(builder, field("start"), builder.add(first, WORD(LANES)))
                    builder.ret(listed.get())
            with sure:
                for address, value in stores:
                    store(builder, address, value)
    store(builder, field("start"), end)
    return listed.get()


new_rows, new_buffers = on_stack(Rows), on_stack(c_uint8, OPERANDS * BUFFER_BYTES)
first_lane = primitive(lambda builder, lanes: builder.cttz(lanes, ir.IntType(1)(0)))
_repeat_half = primitive(lambda b, target, source: store(b, target, repeated(b, load(b, source, HALF))))


@compiled
def repeat(target: int, source: int, width: int) -> None:
    """Fill a vector with one element."""
    if width == 2:
        _repeat_half(target, source)
    else:
        move(target, width, source, 0, LANES, width)


@compiled
def run_kernel(job: Call, rows: Rows, count: int) -> None:
    loop = job.loop
    rows.start, rows.end, rows.table = 0, count, loop.table
    while rows.start < count:
        rows.raised = raised_errors()
        listed = call(loop.formula, rows)
        raised = raised_errors()
        if raised != rows.raised:
            set_errors(rows.raised | raised & loop.raises)
        for i in range(listed):
            start, lanes = rows.doubts[i].start, rows.doubts[i].lanes
            length = LANES if lanes == EVERY_LANE else 1
            while lanes:
                at, steps = words_at(address_of(rows.at)), words_at(address_of(rows.steps))
                forward_part(job, at, steps, start + first_lane(lanes), length)
                lanes &= lanes - 1 if length == 1 else 0


@compiled
def strided_operands(job: Call) -> int:
    """A bit for each operand that is neither contiguous nor a scalar."""
    strided = 0
    for i in range(job.loop.operands):
        strided |= (job.steps[i] != job.loop.widths[i] and job.steps[i] != 0) << i
    return strided


@compiled
def elementwise_part(address: int, start: int, end: int) -> int:
    """Strided operands, and a last part of a vector, go through buffers."""
    job = as_call(address)
    loop, rows, buffers, strided = job.loop, new_rows(), address_of(new_buffers()), strided_operands(job)
    for i in range(loop.operands):
        rows.steps[i] = loop.widths[i] if job.steps[i] else 0
    while start < end:
        count, staged = imin(end - start, STAGED) if strided else end - start, strided
        if count < LANES:
            staged = -1
        else:
            count &= -LANES
        for i in range(loop.operands):
            at, buffer, width = job.args[i] + start * job.steps[i], buffers + i * BUFFER_BYTES, loop.widths[i]
            rows.at[i] = buffer if staged >> i & 1 or job.steps[i] == 0 else at
            if i < loop.inputs and (count < LANES or job.steps[i] == 0):
                repeat(buffer, at, width)  # copies of a real element raise no flag of their own
            if i < loop.inputs and staged >> i & 1 and job.steps[i]:
                move(buffer, width, at, job.steps[i], count, width)
        run_kernel(job, rows, imax(count, LANES))
        for i in range(loop.inputs, loop.operands if staged else 0):
            if staged >> i & 1:
                width = loop.widths[i]
                move(job.args[i] + start * job.steps[i], job.steps[i], rows.at[i], width, count, width)
        start += count
    return 0


@compiled
def is_ordered(job: Call) -> bool:
    """Whether an element may depend on an earlier one's result, as in ``accumulate``."""
    loop, args, steps, last = job.loop, job.args, job.steps, job.dimensions[0] - 1
    for o in range(loop.inputs, loop.operands):
        if abs(steps[o]) < loop.widths[o]:
            return True
        low, high = args[o] + imin(last * steps[o], 0), args[o] + imax(last * steps[o], 0) + loop.widths[o]
        for i in range(o):
            same = args[i] == args[o] and steps[i] == steps[o] and i < loop.inputs
            begin, end = (
                args[i] + imin(last * steps[i], 0),
                args[i] + imax(last * steps[i], 0) + loop.widths[i],
            )
            if begin < high and low < end and not same:
                return True
    return False


@compiled
def run_elementwise(address: int) -> int:
    job = as_call(address)
    loop, count = job.loop, job.dimensions[0]
    if loop.reduce and job.args[0] == job.args[2] and job.steps[0] | job.steps[2] == 0:
        return call(loop.reduce, job)
    if is_ordered(job):
        return forward_whole(job)
    tally(loop, count)
    forward_part(job, job.args, job.steps, 0, 0)  # some loops clear the flags that a cast has raised
    grain = imin(loop.grain, STRIDED_GRAIN) if strided_operands(job) else loop.grain
    in_parallel(loop, job, count, grain, udiv(count, grain))
    return 0
