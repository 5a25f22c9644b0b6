"""Compiled: the builtin for ``nonzero`` of a row-major array, which counts and then lists.

The result is column-major, as the backends' own are, so each coordinate is written a vector at a time.
"""

from ctypes import POINTER, Structure, c_int32, c_int64
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.build import new_axes
from halfcat.core.status import NO_MEMORY, OK, UNSUPPORTED, UNSUPPORTED_OUT
from halfcat.core.table import words
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, address_of, on_stack, pointer_to, primitive
from halfcat.jit.system import ceil_div, imin
from halfcat.kernels.math.call import Call, as_builtin, create, need, read_halves, step_of
from halfcat.kernels.math.iterator import TARGET, allocate_scratch, free_scratch, run_parallel
from halfcat.kernels.simd.lanes import DOUBLE, SIGN, Span, spans
from halfcat.kernels.simd.vectors import (
    REGISTER_BYTES,
    Variable,
    integers,
    lanewise,
    load,
    offset,
    repeated,
    splat,
    store,
)

#: Elements in a task, whose positions have to fit on the stack.
CHUNK = 16 * 1024
#: The positions that become coordinates in one step.
PACKED = 16
#: The lanes whose hits are listed in one step.
SEARCHED = 16 if REGISTER_BYTES == 64 else 8


class Search(Structure):
    _fields_ = (
        *words("address", "elements", "rank", "result", "found"),
        ("sizes", POINTER(c_int64)),
        ("before", POINTER(c_int64)),  # for each task and for the end, the elements found before it
    )


new_search, as_search, new_positions = (
    on_stack(Search),
    pointer_to(Search),
    on_stack(c_int32, CHUNK + SEARCHED),
)


def _hits(span: Span, row: ir.Value) -> ir.Value:
    """A bit for each lane that is not a zero of either sign."""
    builder, raw = span.builder, span.load(row)
    mask = builder.icmp_unsigned("!=", builder.and_(raw, splat(raw.type, SIGN - 1)), splat(raw.type, 0))
    return builder.zext(builder.bitcast(mask, ir.IntType(span.lanes)), WORD)


@primitive
def count_hits(builder: ir.IRBuilder, row: ir.Value, count: ir.Value) -> ir.Value:
    found = Variable(builder, WORD(0))
    for span in spans(builder, count):
        found.set(builder.add(found.get(), builder.ctpop(_hits(span, row))))
    return found.get()


def _set_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """The places of the bits that are set, in the first lanes. Only AVX-512 has an instruction for it."""
    vector = integers(4, SEARCHED)
    if REGISTER_BYTES == 64:
        mask = builder.bitcast(
            builder.trunc(bits, ir.IntType(SEARCHED)), ir.VectorType(ir.IntType(1), SEARCHED)
        )
        places = ir.Constant(vector, list(range(SEARCHED)))
        return lanewise(builder, "experimental.vector.compress", places, mask, splat(vector, 0))
    rows = (bytes(i for i in range(SEARCHED) if row >> i & 1) for row in range(1 << SEARCHED))
    content = cgutils.make_bytearray(b"".join(row.ljust(SEARCHED, b"\0") for row in rows))
    constant = builder.module.globals.get("places") or cgutils.global_constant(builder, "places", content)
    table = builder.ptrtoint(constant, WORD)
    return builder.zext(load(builder, offset(builder, table, SEARCHED, bits), integers(1, SEARCHED)), vector)


@primitive
def list_hits(builder: ir.IRBuilder, positions: ir.Value, row: ir.Value, count: ir.Value) -> ir.Value:
    """Write the positions of the hits, and up to SEARCHED more words. Returns how many they are."""
    found, vector = Variable(builder, WORD(0)), integers(4, SEARCHED)
    for span in spans(builder, count):
        mask = _hits(span, row)
        first = repeated(builder, builder.trunc(span.start, vector.element), SEARCHED)
        for lane in range(0, span.lanes, SEARCHED):
            bits = builder.and_(builder.lshr(mask, WORD(lane)), WORD((1 << SEARCHED) - 1))
            places = builder.add(_set_bits(builder, bits), builder.add(first, splat(vector, lane)))
            store(builder, offset(builder, positions, 4, found.get()), places)
            found.set(builder.add(found.get(), builder.ctpop(bits)))
    return found.get()


def _as_integers(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """A whole number below 2^52 is the low bits of its sum with that. AVX2 has no conversion to int64."""
    vector, large = integers(8, values.type.count), splat(values.type, 2.0**52)
    return builder.xor(builder.bitcast(builder.fadd(values, large), vector), builder.bitcast(large, vector))


@primitive
def unravel(builder: ir.IRBuilder, positions: Any, count: Any, base: Any, *shape_and_result: Any) -> None:
    """Positions in memory are far below 2^53, so float64 divides them exactly, and a vector at a time."""
    rank, sizes, result, gap = shape_and_result
    for span in spans(builder, count, PACKED):
        start = repeated(builder, builder.sitofp(base, DOUBLE), PACKED)
        rest = Variable(
            builder, builder.fadd(builder.sitofp(span.load(positions, ir.IntType(32)), start.type), start)
        )
        with cgutils.for_range(builder, rank, start=WORD(1)) as loop:
            d = builder.sub(rank, loop.index)
            size = repeated(
                builder, builder.sitofp(load(builder, offset(builder, sizes, 8, d), WORD), DOUBLE), PACKED
            )
            outer = lanewise(builder, "trunc", builder.fdiv(rest.get(), size))
            inner = builder.fsub(rest.get(), builder.fmul(outer, size))
            span.store(builder.add(result, builder.mul(d, gap)), _as_integers(builder, inner))
            rest.set(outer)
        span.store(result, _as_integers(builder, rest.get()))


@compiled
def count_task(address: int, task: int) -> int:
    search, first = as_search(address), task * CHUNK
    search.before[task + 1] = count_hits(search.address + 2 * first, imin(CHUNK, search.elements - first))
    return 0


@compiled
def list_task(address: int, task: int) -> int:
    search, first, positions = as_search(address), task * CHUNK, new_positions()
    before, room = search.before[task], search.before[task + 1] - search.before[task]
    if room:
        found = list_hits(positions, search.address + 2 * first, imin(CHUNK, search.elements - first))
        found = imin(found, room)  # they differ if another thread is writing to the input
        unravel(
            positions, found, first, search.rank, search.sizes, search.result + 8 * before, 8 * search.found
        )
    return 0


@compiled
def find(job: Call, search: Search, tasks: int) -> int:
    status = run_parallel(job.kernel.main, address_of(search), tasks, search.elements >> 1)
    if status != OK:
        return status
    search.before[0] = 0
    for task in range(tasks):
        search.before[task + 1] += search.before[task]
    sizes, order, search.found = new_axes(), new_axes(), search.before[tasks]
    sizes[0], sizes[1], order[0], order[1] = search.found, search.rank, 0, 1
    job.result = create(job, job.views[TARGET], job.backend.int64, 2, sizes, order)
    if job.result == 0:
        return NO_MEMORY
    search.result = job.views[TARGET].address
    return run_parallel(
        job.kernel.second, address_of(search), tasks, 2 * search.elements + 4 * search.found * search.rank
    )


@compiled
def nonzero(job: Call, args: Any, count: int) -> int:
    x, search, sizes, elements = job.views[1], new_search(), new_axes(), 1
    status = UNSUPPORTED_OUT if job.out else read_halves(job, x, args[0])
    status = status if status else need(job, 0) if x.rank else UNSUPPORTED
    if status != OK:
        return status
    for d in range(x.rank - 1, -1, -1):
        if x.sizes[d] > 1 and step_of(x, d) != 2 * elements:
            return UNSUPPORTED
        sizes[d], elements = x.sizes[d], elements * x.sizes[d]
    tasks = ceil_div(elements, CHUNK)
    search.address, search.elements = x.address, elements
    search.rank, search.sizes = x.rank, address_of(sizes)
    search.before = allocate_scratch(8 * (tasks + 1))
    status = find(job, search, tasks) if address_of(search.before) else NO_MEMORY
    free_scratch(address_of(search.before), 8 * (tasks + 1))
    return status


def search_unit() -> list[Any]:
    return [count_task, list_task]


def nonzero_unit() -> list[Any]:
    return [as_builtin(nonzero)]
