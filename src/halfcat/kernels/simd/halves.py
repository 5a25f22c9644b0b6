"""LLVM instructions that take lanes of the half types to float32 and back."""

from llvmlite import ir

from halfcat.core.table import BFLOAT16, FLOAT16, FLOAT32
from halfcat.jit.target import cpu, triple
from halfcat.kernels.simd.vectors import Variable, any_lane, floats, integers, splat

IS_ARM = triple().startswith(("aarch64", "arm64"))
# Without an instruction for it, LLVM converts halves by a library call that may not be linked.
# Every aarch64 CPU has one, though LLVM may report no features there.
HAS_HALF_CONVERSION = IS_ARM or "+f16c" in cpu()[1].split(",")

FLOAT32_INFINITY = 0x7F800000
# As float32 bits: the least value that rounds to infinity in float16, and the least normal float16.
FLOAT16_OVERFLOW, FLOAT16_NORMAL = 0x477FF000, 0x38800000
EXPONENT_GAP = (127 - 15) << 23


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
        nearest = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        halves = Variable(builder, builder.trunc(nearest.value, integers(2, lanes)))
        with builder.if_then(any_lane(builder, builder.fcmp_unordered("uno", values, values)), likely=False):
            halves.set(builder.trunc(nearest.unless(is_nan, sign | 0x7FC0).value, integers(2, lanes)))
        return halves.get()
    # Adding 0.5 leaves a float16 subnormal, rounded by the CPU, in the low bits.
    small = bits_of(builder, builder.fadd(size.as_floats(), splat(floats(lanes), 0.5))) & 0xFFFF
    result = size - EXPONENT_GAP + 0xFFF + (size >> 13 & 1) >> 13
    result = result.unless(size.test("<", FLOAT16_NORMAL), small)
    result = result.unless(size.test(">=", FLOAT16_OVERFLOW), 0x7C00)
    result = result.unless(is_nan, size >> 13 & 0x3FF | 0x7E00) | sign
    return builder.trunc(result.value, integers(2, lanes))
