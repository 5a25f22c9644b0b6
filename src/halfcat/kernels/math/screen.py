"""Compiled: bounds the scores of rows against queries from above, by products of small integers.

A row is ``scale * (integers + errors)``, with errors of at most a half. Its product with a query is then at
most ``query.scale * (scale * (integers @ query.integers + query.slack) + norm * query.error)``.
``ops.nearest`` prepares the queries.
"""

from ctypes import Structure, c_int32
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import KIND_WIDTHS
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import emit_prefetch
from halfcat.jit.target import cpu
from halfcat.kernels.math.state import COSINE, EUCLIDEAN, LIMITS, QUERY_TERMS, SAFE_MAGNITUDE
from halfcat.kernels.simd.halves import widen
from halfcat.kernels.simd.lanes import Span, add_lanes, spans
from halfcat.kernels.simd.vectors import (
    LANES,
    REGISTER_BYTES,
    Variable,
    floats,
    integers,
    intrinsic,
    lanewise,
    load,
    offset,
    repeated,
    shuffle,
    splat,
    store,
)

INT, SINGLE = ir.IntType(32), ir.FloatType()
#: The queries in a register, and the rows that one loop multiplies by two registers.
QUERIES, ROWS = REGISTER_BYTES // 4, 8 if REGISTER_BYTES == 64 else 4
#: Adding it to a float32 leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2**23


def _byte_products() -> tuple[str, int]:
    """The instruction that adds four products of bytes to each lane, if there is one, and the rows' bias."""
    features = cpu()[1].split(",")
    if {64: "+avx512vnni", 32: "+avxvnni"}.get(REGISTER_BYTES) in features:
        return f"x86.avx512.vpdpbusd.{8 * REGISTER_BYTES}", 128  # whose first factor is unsigned
    return "aarch64.neon.sdot.v4i32.v16i8" if "+dotprod" in features else "", 0


BYTE_PRODUCTS, BYTE_BIAS = _byte_products()


class RowTerms(Structure):
    """As float32 bits. With them, what a row's score is compared by is ``product * weight - penalty``."""

    _fields_ = tuple((name, c_int32) for name in ("weighted_scale", "weighted_norm", "penalty"))


def _multiply_add(builder: ir.IRBuilder, width: int, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add to each lane the products of the integers that it holds in ``a`` and in ``b``."""
    if width == 1:
        factors = (x if BYTE_BIAS else builder.bitcast(x, integers(1, REGISTER_BYTES)) for x in (a, b))
        return intrinsic(builder, BYTE_PRODUCTS, total.type, total.type, total, *factors)
    count = 2 * QUERIES
    products = builder.mul(
        *(builder.sext(builder.bitcast(x, integers(2, count)), integers(4, count)) for x in (a, b))
    )
    pairs = builder.add(*(shuffle(builder, products, products, range(start, count, 2)) for start in (0, 1)))
    return builder.add(total, pairs)


def quantizer(kind: int, width: int) -> Any:
    """Writes a row's integers, in whole vectors, and its ``RowTerms``: NaN if no bound can be had.

    It reads the row twice, and for each vector prefetches ``ahead``, which then moves on by ``pace``.
    """
    element = ir.IntType(8 * KIND_WIDTHS[kind])

    @primitive
    def quantize(builder: ir.IRBuilder, target: Any, terms: Any, row: Any, count: Any, *rest: Any) -> None:
        metric, tolerance = rest[0], builder.bitcast(builder.trunc(rest[1], INT), SINGLE)
        ahead, pace = Variable(builder, rest[2]), rest[3]

        def read(span: Span) -> ir.Value:
            emit_prefetch(builder, ahead.get())
            ahead.set(builder.add(ahead.get(), pace))
            return span.load(row, element)

        squares = Variable(builder, splat(floats(LANES), 0))
        highest = Variable(builder, splat(ir.VectorType(element, LANES), 0))
        for span in spans(builder, count):
            values = widen(builder, raw := read(span), kind)
            squares.set(lanewise(builder, "fmuladd", values, values, squares.get()))
            magnitudes = builder.and_(raw, splat(raw.type, (1 << element.width - 1) - 1))
            highest.set(lanewise(builder, "umax", highest.get(), magnitudes))
        square = add_lanes(builder, squares.get())
        size = norm = builder.call(builder.module.declare_intrinsic("llvm.sqrt", [SINGLE]), [square])
        if width == 1:
            largest = intrinsic(builder, "vector.reduce.umax.{}", raw.type, element, highest.get())
            size = builder.bitcast(widen(builder, repeated(builder, largest, 1), kind), SINGLE)
        factor = repeated(builder, builder.fdiv(SINGLE(LIMITS[width]), size))
        rounder = splat(floats(LANES), ROUNDER + BYTE_BIAS * (width == 1))
        for span in spans(builder, count):
            moved = lanewise(builder, "fmuladd", widen(builder, read(span), kind), factor, rounder)
            whole = builder.trunc(builder.bitcast(moved, integers(4, LANES)), integers(width, LANES))
            store(builder, span.address(target, whole.type.element), whole)

        is_cosine, is_distance = (builder.icmp_signed("==", metric, WORD(x)) for x in (COSINE, EUCLIDEAN))
        is_safe = builder.and_(
            builder.fcmp_ordered(">", norm, SINGLE(1 / SAFE_MAGNITUDE)),
            builder.fcmp_ordered("<", norm, SINGLE(SAFE_MAGNITUDE)),
        )
        weight = builder.select(is_distance, SINGLE(2), SINGLE(1))
        weight = builder.select(is_cosine, builder.fdiv(SINGLE(1), norm), weight)
        weight = builder.select(is_safe, weight, SINGLE(float("nan")))
        scale = builder.fmul(size, SINGLE(1 / LIMITS[width]))
        penalty = builder.select(
            is_distance, builder.fsub(square, builder.fmul(square, tolerance)), SINGLE(0)
        )
        for i, term in enumerate((builder.fmul(scale, weight), builder.fmul(norm, weight), penalty)):
            store(builder, offset(builder, terms, i, 4), term)

    return quantize


def screener(width: int, registers: int) -> Any:
    """Sets a word of ``hits`` for each of ROWS rows: a bit for each query whose floor the row may reach.

    Returns their union. At each step it prefetches ``ahead``, which then moves on by ``pace``.
    """
    vector = integers(4, QUERIES)

    @primitive
    def screen(
        builder: ir.IRBuilder, hits: Any, rows: Any, row_bytes: Any, terms: Any, *rest: Any
    ) -> ir.Value:
        queries, steps, floors, ahead, pace = rest
        size = builder.mul(builder.add(steps, WORD(len(QUERY_TERMS))), WORD(REGISTER_BYTES))
        blocks = [offset(builder, queries, j, size) for j in range(registers)]

        def term(block: ir.Value, name: str, of: ir.Type = vector) -> ir.Value:
            return load(builder, offset(builder, block, QUERY_TERMS.index(name), REGISTER_BYTES), of)

        bias = splat(vector, BYTE_BIAS * (width == 1))
        starts = [
            builder.sub(term(block, "slack"), builder.mul(term(block, "sum"), bias)) for block in blocks
        ]
        totals = [[Variable(builder, start) for start in starts] for _ in range(ROWS)]
        with cgutils.for_range(builder, steps) as loop:
            emit_prefetch(builder, builder.add(ahead, builder.mul(loop.index, pace)))
            step = builder.add(loop.index, WORD(len(QUERY_TERMS)))
            columns = [
                load(builder, offset(builder, block, REGISTER_BYTES, step), vector) for block in blocks
            ]
            for r, row in enumerate(totals):
                at = offset(builder, offset(builder, rows, r, row_bytes), 4, loop.index)
                own = repeated(builder, load(builder, at, INT), QUERIES)
                for total, column in zip(row, columns, strict=True):
                    total.set(_multiply_add(builder, width, total.get(), own, column))

        union, wide = WORD(0), floats(QUERIES)
        for r, row in enumerate(totals):
            scale, norm, penalty = (
                repeated(builder, load(builder, offset(builder, terms, 3 * r + i, 4), SINGLE), QUERIES)
                for i in range(3)
            )
            bits = WORD(0)
            for j, (total, block) in enumerate(zip(row, blocks, strict=True)):
                bound = builder.fmul(builder.sitofp(total.get(), wide), scale)
                bound = lanewise(builder, "fmuladd", norm, term(block, "error", wide), bound)
                bound = lanewise(builder, "fmuladd", bound, term(block, "scale", wide), builder.fneg(penalty))
                floor = load(builder, offset(builder, floors, j, REGISTER_BYTES), wide)
                reaches = builder.bitcast(builder.fcmp_unordered(">=", bound, floor), ir.IntType(QUERIES))
                bits = builder.or_(bits, builder.shl(builder.zext(reaches, WORD), WORD(j * QUERIES)))
            store(builder, offset(builder, hits, r, 8), bits)
            union = builder.or_(union, bits)
        return union

    return screen
