"""LLVM vectors: loads, stores, shuffles, and conversions of the half types.

These functions write instructions for a ``primitive``. LLVM splits a vector to fit the CPU's registers.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from llvmlite import ir

from halfcat.cpu.state import OVERFLOW, UNDERFLOW
from halfcat.jit.loader import cpu
from halfcat.jit.structs import WORD
from halfcat.plan.table import BFLOAT16, FLOAT16, FLOAT32, UINT8

# Without an instruction for it, LLVM converts halves by a library call that may not be linked.
HAS_HALF_CONVERSION = not {"+f16c", "+fp-armv8"}.isdisjoint(cpu()[1].split(","))

CACHE_LINE = 64
REGISTER_BYTES = 64 if "+avx512bw" in cpu()[1] else 32 if "+avx2" in cpu()[1] else 16
FLOAT32_INFINITY = 0x7F800000
# As float32 bits: the least value that rounds to infinity in float16, and the least normal float16.
FLOAT16_OVERFLOW, FLOAT16_NORMAL = 0x477FF000, 0x38800000
EXPONENT_GAP = (127 - 15) << 23


def integers(width: int, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(8 * width), lanes)


def floats(lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), lanes)


def splat(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def offset(builder: ir.IRBuilder, address: ir.Value, count: int, step: ir.Value | int) -> ir.Value:
    return builder.add(address, builder.mul(WORD(count), WORD(step) if isinstance(step, int) else step))


def load(builder: ir.IRBuilder, address: ir.Value, vector: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, *, stream: bool = False) -> None:
    """A streaming store bypasses the cache. It takes whole cache lines at an aligned address."""
    if not stream:
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), 1)
        return
    for i, line in enumerate(regroup(builder, [value], CACHE_LINE * 8 // value.type.element.width)):
        slot = builder.inttoptr(offset(builder, address, i, CACHE_LINE), line.type.as_pointer())
        hint = builder.module.add_metadata([ir.IntType(32)(1)])
        builder.store(line, slot, CACHE_LINE).set_metadata("nontemporal", hint)


def store_all(builder: ir.IRBuilder, stores: list[tuple[ir.Value, ir.Value]], stream: ir.Value) -> None:
    """Store each (address, vector): past the cache if ``stream`` is 1 and all are whole cache lines."""
    vector = stores[0][1].type
    if vector.count * vector.element.width % (8 * CACHE_LINE):
        for address, value in stores:
            store(builder, address, value)
        return
    misfit = builder.and_(reduce(builder.or_, (address for address, _ in stores)), WORD(CACHE_LINE - 1))
    with builder.if_else(builder.icmp_unsigned("<", misfit, stream)) as branches:
        for branch, streamed in zip(branches, (True, False), strict=True):
            with branch:
                for address, value in stores:
                    store(builder, address, value, stream=streamed)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    picks = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(integers(4, len(picks)), picks))


def concatenate(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """A power of two of like vectors, end to end."""
    while len(parts) > 1:
        parts = [
            shuffle(builder, a, b, range(2 * a.type.count))
            for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def regroup(builder: ir.IRBuilder, parts: list[ir.Value], lanes: int) -> list[ir.Value]:
    """The same elements in vectors of ``lanes``, a multiple or a divisor of the present length."""
    length = parts[0].type.count
    if lanes >= length:
        group = lanes // length
        return [concatenate(builder, parts[i : i + group]) for i in range(0, len(parts), group)]
    return [shuffle(builder, v, v, range(i, i + lanes)) for v in parts for i in range(0, length, lanes)]


def permute(builder: ir.IRBuilder, parts: list[ir.Value], picks: list[int]) -> ir.Value:
    """A vector of the picked lanes of ``parts``, which are numbered end to end.

    Each register of the result is built by two-input shuffles, since LLVM does larger ones lane by lane.
    """
    lanes = min(REGISTER_BYTES * 8 // parts[0].type.element.width, parts[0].type.count, len(picks))
    registers, results = regroup(builder, parts, lanes), []
    for start in range(0, len(picks), lanes):
        wanted = [divmod(pick, lanes) for pick in picks[start : start + lanes]]
        first, *others = dict.fromkeys(register for register, _ in wanted)
        result, kept = registers[first], [lane for _, lane in wanted]
        for other in others or [first]:
            chosen = (
                lanes + lane if register == other else keep
                for (register, lane), keep in zip(wanted, kept, strict=True)
            )
            result, kept = shuffle(builder, result, registers[other], chosen), list(range(lanes))
        results.append(result)
    return concatenate(builder, results)


class Bits:
    """Arithmetic on a vector of uint32, with Python integers as operands."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _operand(self, other: "Bits | int") -> ir.Value:
        return other.value if isinstance(other, Bits) else splat(self.value.type, other)

    def _apply(self, name: str, other: "Bits | int") -> "Bits":
        return Bits(self.builder, getattr(self.builder, name)(self.value, self._operand(other)))

    def __and__(self, other: "Bits | int") -> "Bits":
        return self._apply("and_", other)

    def __or__(self, other: "Bits | int") -> "Bits":
        return self._apply("or_", other)

    def __add__(self, other: "Bits | int") -> "Bits":
        return self._apply("add", other)

    def __sub__(self, other: "Bits | int") -> "Bits":
        return self._apply("sub", other)

    def __lshift__(self, other: int) -> "Bits":
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> "Bits":
        return self._apply("lshr", other)

    def test(self, operator: str, other: "Bits | int") -> ir.Value:
        return self.builder.icmp_unsigned(operator, self.value, self._operand(other))

    def unless(self, mask: ir.Value, other: "Bits | int") -> "Bits":
        """These lanes, with those of ``other`` where ``mask`` is set."""
        return Bits(self.builder, self.builder.select(mask, self._operand(other), self.value))

    def as_floats(self) -> ir.Value:
        return self.builder.bitcast(self.value, floats(self.value.type.count))


def bits_of(builder: ir.IRBuilder, value: ir.Value) -> Bits:
    """The bits of float32 lanes, or narrower integer lanes extended with zeros."""
    wide = integers(4, value.type.count)
    is_float = isinstance(value.type.element, ir.FloatType)
    return Bits(builder, builder.bitcast(value, wide) if is_float else builder.zext(value, wide))


def widen(builder: ir.IRBuilder, raw: ir.Value, kind: int) -> ir.Value:
    """The exact float32 values of integer lanes that hold ``kind``. A NaN may come back quiet."""
    lanes = raw.type.count
    if kind == UINT8:
        return builder.uitofp(raw, floats(lanes))
    if kind == FLOAT16 and HAS_HALF_CONVERSION:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), lanes)), floats(lanes))
    bits = bits_of(builder, raw)
    if kind == FLOAT16:
        size = bits & 0x7FFF
        small = builder.fmul(builder.sitofp(size.value, floats(lanes)), splat(floats(lanes), 2.0**-24))
        wide = ((size << 13) + EXPONENT_GAP).unless(size.test("<", 0x400), bits_of(builder, small))
        bits = wide.unless(size.test(">=", 0x7C00), size << 13 | FLOAT32_INFINITY) | (bits & 0x8000) << 16
    return (bits << 16 if kind == BFLOAT16 else bits).as_floats()


def narrow(builder: ir.IRBuilder, values: ir.Value, kind: int) -> ir.Value:
    """Float32 lanes rounded to the nearest ``kind``, ties to even, as integer lanes."""
    lanes, bits = values.type.count, bits_of(builder, values)
    if kind == FLOAT32:
        return bits.value
    if kind == FLOAT16 and HAS_HALF_CONVERSION:
        halves = builder.fptrunc(values, ir.VectorType(ir.HalfType(), lanes))
        return builder.bitcast(halves, integers(2, lanes))
    size, sign = bits & 0x7FFFFFFF, bits >> 16 & 0x8000
    is_nan = size.test(">", FLOAT32_INFINITY)
    if kind == BFLOAT16:
        result = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).unless(is_nan, sign | 0x7FC0)
    else:
        # Adding 0.5 leaves a float16 subnormal, rounded by the CPU, in the low bits.
        small = bits_of(builder, builder.fadd(size.as_floats(), splat(floats(lanes), 0.5))) & 0xFFFF
        result = size - EXPONENT_GAP + 0xFFF + (size >> 13 & 1) >> 13
        result = result.unless(size.test("<", FLOAT16_NORMAL), small)
        result = result.unless(size.test(">=", FLOAT16_OVERFLOW), 0x7C00)
        result = result.unless(is_nan, size >> 13 & 0x3FF | 0x7E00) | sign
    return builder.trunc(result.value, integers(2, lanes))


def any_lane(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    packed = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.icmp_unsigned("!=", packed, packed.type(0))


def _to_float16_exactly(builder: ir.IRBuilder, bits: Bits, rounded: ir.Value, source: int) -> tuple[Any, Any]:
    size = bits & 0x7FFFFFFF
    payload = size >> 13 & 0x3FF if source == FLOAT32 else size & 0 | 0x200
    nan = payload.unless(payload.test("==", 0), 1) | bits >> 16 & 0x8000 | 0x7C00
    result = builder.select(size.test(">", FLOAT32_INFINITY), builder.trunc(nan.value, rounded.type), rounded)
    overflow = (size - FLOAT16_OVERFLOW).test("<", FLOAT32_INFINITY - FLOAT16_OVERFLOW)
    flags = builder.select(any_lane(builder, overflow), WORD(OVERFLOW), WORD(0))
    if source == FLOAT32:
        inexact = bits.test("!=", bits_of(builder, widen(builder, rounded, FLOAT16)))
        underflow = any_lane(builder, builder.and_(inexact, size.test("<", FLOAT16_NORMAL)))
        flags = builder.or_(flags, builder.select(underflow, WORD(UNDERFLOW), WORD(0)))
    return result, flags


def cast(builder: ir.IRBuilder, raw: ir.Value, source: int, target: int) -> tuple[ir.Value, ir.Value]:
    """Cast as NumPy does on x86, NaN payloads included. Returns the lanes and the errors it would flag."""
    values = widen(builder, raw, source)
    usual, bits = (narrow(builder, values, target), WORD(0)), bits_of(builder, values)
    size = bits & 0x7FFFFFFF
    if (source, target) == (FLOAT16, FLOAT32):
        rare = size.test(">", FLOAT32_INFINITY)
    elif target == FLOAT16 and source != UINT8:
        outside = (size - FLOAT16_NORMAL).test(">=", FLOAT16_OVERFLOW - FLOAT16_NORMAL)
        rare = builder.and_(outside, size.test("!=", 0))
    else:
        return usual
    before = builder.block
    with builder.if_then(any_lane(builder, rare), likely=False):
        if target == FLOAT16:
            exact = _to_float16_exactly(builder, bits, usual[0], source)
        else:  # the CPU has made a signalling NaN quiet
            exact = (
                bits.unless(rare, bits & 0xFF800000 | (bits_of(builder, raw) & 0x3FF) << 13).value,
                WORD(0),
            )
        inside = builder.block
    result, flags = (builder.phi(value.type) for value in usual)
    for phi, common, special in zip((result, flags), usual, exact, strict=True):
        phi.add_incoming(common, before)
        phi.add_incoming(special, inside)
    return result, flags
