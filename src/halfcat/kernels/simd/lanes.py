"""LLVM instructions that the math kernels share: loops over vectors, and halves to and from float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.table import BFLOAT16, FLOAT16
from halfcat.jit.structs import WORD
from halfcat.jit.system import emit_prefetch
from halfcat.kernels.math.state import DROPPED_BITS
from halfcat.kernels.simd.halves import narrow, widen
from halfcat.kernels.simd.vectors import (
    LANES,
    READ_AHEAD,
    REGISTER_BYTES,
    Variable,
    any_lane,
    doubles,
    floats,
    integers,
    load,
    masked_load,
    masked_store,
    offset,
    repeated,
    shuffle,
    splat,
    store,
    store_either,
)

HALF, DOUBLE = ir.IntType(16), ir.DoubleType()
SIGN = 0x8000
#: AVX2 masks only 32-bit words, and LLVM would take 16-bit lanes one branch at a time.
MASKS_HALVES = REGISTER_BYTES != 32
INFINITY = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80}


def bytes_in(element: ir.Type) -> int:
    return 8 if element == DOUBLE else element.width // 8


def number(builder: ir.IRBuilder, word: ir.Value, lanes: int = LANES) -> ir.Value:
    """In every lane, the float64 whose bits are ``word``."""
    return repeated(builder, builder.bitcast(word, DOUBLE), lanes)


def to_doubles(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> ir.Value:
    return builder.fpext(widen(builder, raw, kind), doubles(raw.type.count))


def rounded_to_odd(builder: ir.IRBuilder, bits: ir.Value, dropped: ir.Value) -> ir.Value:
    """Clear the low bits in the mask ``dropped``, and set the next one if any of them was set."""
    sticky = builder.add(builder.and_(bits, dropped), dropped)
    return builder.and_(builder.or_(bits, sticky), builder.not_(dropped))


def rounded(builder: ir.IRBuilder, values: ir.Value, kind: int) -> ir.Value:
    """Float32 or float64 lanes rounded once to ``kind``, as integer lanes."""
    lanes = values.type.count
    if values.type.element == DOUBLE:
        words = integers(8, lanes)
        odd = rounded_to_odd(builder, builder.bitcast(values, words), splat(words, DROPPED_BITS))
        values = builder.fptrunc(builder.bitcast(odd, values.type), floats(lanes))
    return narrow(builder, values, kind)


def add_lanes(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """Neighbours first, then neighbouring pairs, and so on."""
    lanes = sums.type.count
    for level in range(lanes.bit_length() - 1):
        sums = builder.fadd(sums, shuffle(builder, sums, sums, [i ^ 1 << level for i in range(lanes)]))
    return builder.extract_element(sums, WORD(0))


def _test_lanes(builder: ir.IRBuilder, operator: str, word: ir.Value, vector: ir.VectorType) -> ir.Value:
    """The mask of the lanes whose numbers compare so with ``word``."""
    bound = repeated(builder, builder.trunc(word, vector.element), vector.count)
    return builder.icmp_signed(operator, ir.Constant(vector, list(range(vector.count))), bound)


@dataclass
class Span:
    """The elements of a row from ``start`` that fill one vector, or the first few, which ``mask`` sets."""

    builder: ir.IRBuilder
    start: ir.Value
    mask: ir.Value | None = None
    lanes: int = LANES

    def address(self, row: ir.Value, element: ir.Type) -> ir.Value:
        return offset(self.builder, row, bytes_in(element), self.start)

    def load(self, row: ir.Value, element: ir.Type = HALF, filler: float = 0) -> ir.Value:
        return self.load_at(self.address(row, element), element, filler)

    def load_at(self, address: ir.Value, element: ir.Type = HALF, filler: float = 0) -> ir.Value:
        vector = ir.VectorType(element, self.lanes)
        if self.mask is None:
            return load(self.builder, address, vector)
        if element != HALF or MASKS_HALVES:
            return masked_load(self.builder, address, vector, self.mask, filler)
        builder, (pairs, last) = self.builder, self._pairs_and_last()
        words = masked_load(builder, address, integers(4, self.lanes // 2), pairs, int(filler) * 0x10001)
        value = repeated(builder, load(builder, offset(builder, address, 2, last), HALF), self.lanes)
        return builder.select(_test_lanes(builder, "==", last, vector), value, builder.bitcast(words, vector))

    def store(self, row: ir.Value, value: ir.Value) -> None:
        address = self.address(row, value.type.element)
        if self.mask is None:
            store(self.builder, address, value)
        elif value.type.element != HALF or MASKS_HALVES:
            masked_store(self.builder, address, value, self.mask)
        else:
            builder, (pairs, last) = self.builder, self._pairs_and_last()
            masked_store(builder, address, builder.bitcast(value, integers(4, self.lanes // 2)), pairs)
            store(builder, offset(builder, address, 2, last), builder.extract_element(value, last))

    def _pairs_and_last(self) -> tuple[ir.Value, ir.Value]:
        """The mask of the 32-bit words that the elements fill, and the last element's lane."""
        builder = self.builder
        count = builder.zext(builder.ctpop(builder.bitcast(self.mask, ir.IntType(self.lanes))), WORD)
        pairs = _test_lanes(builder, "<", builder.lshr(count, WORD(1)), integers(4, self.lanes // 2))
        return pairs, builder.sub(count, WORD(1))


def stream_if(span: Span, wanted: ir.Value, row: ir.Value, value: ir.Value) -> None:
    """Store a whole vector, past the cache if ``wanted``, which needs a row aligned to a cache line."""
    store_either(span.builder, [(span.address(row, value.type.element), value)], wanted)


def read_ahead(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start loading what follows an address. It is harmless if nothing does."""
    emit_prefetch(builder, builder.add(address, WORD(READ_AHEAD)))


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    bits = builder.trunc(builder.sub(builder.shl(WORD(1), count), WORD(1)), ir.IntType(lanes))
    return builder.bitcast(bits, ir.VectorType(ir.IntType(1), lanes))


def ragged_end(builder: ir.IRBuilder, count: ir.Value, lanes: int = LANES) -> Iterator[Span]:
    """The body of a ``for`` over this is written once, and runs if ``count`` leaves a part of a vector."""
    left = builder.and_(count, WORD(lanes - 1))
    with builder.if_then(builder.icmp_unsigned("!=", left, WORD(0))):
        yield Span(builder, builder.sub(count, left), first_lanes(builder, left, lanes), lanes)


def whole_spans(builder: ir.IRBuilder, count: ir.Value, lanes: int = LANES) -> Iterator[Span]:
    """The body of a ``for`` over this is written once, and runs for each whole vector."""
    with cgutils.for_range(builder, builder.udiv(count, WORD(lanes))) as loop:
        yield Span(builder, builder.mul(loop.index, WORD(lanes)), None, lanes)


def spans(builder: ir.IRBuilder, count: ir.Value, lanes: int = LANES) -> Iterator[Span]:
    yield from whole_spans(builder, count, lanes)
    yield from ragged_end(builder, count, lanes)


def while_any(builder: ir.IRBuilder, test: Callable[[], ir.Value]) -> Iterator[ir.Value]:
    """The body of a ``for`` over this is written once, and runs while the mask of ``test`` has a lane set."""
    start = builder.append_basic_block()
    builder.branch(start)
    builder.position_at_end(start)
    mask = test()
    with builder.if_then(any_lane(builder, mask), likely=False):
        yield mask
        builder.branch(start)


def accumulate(
    builder: ir.IRBuilder, count: ir.Value, start: ir.Value, step: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    """The result of ``value = step(value, i)`` for each ``i`` below ``count``."""
    value = Variable(builder, start)
    with cgutils.for_range(builder, count) as loop:
        value.set(step(value.get(), loop.index))
    return value.get()
