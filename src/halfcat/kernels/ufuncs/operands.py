"""Vectors with Python's operators, in which the formulas are written. Each operator writes an instruction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llvmlite import ir

from halfcat.core.table import FLOAT16
from halfcat.jit.structs import WORD
from halfcat.kernels.math.formulas import ordered
from halfcat.kernels.simd.halves import narrow, widen
from halfcat.kernels.simd.lanes import INFINITY, SIGN
from halfcat.kernels.simd.vectors import LANES, floats, integers, lanewise, repeated, splat

#: bfloat16 values whose exponent is at most this far from 0 can be squared and divided in float32.
MODERATE_EXPONENT = 30


def _operator(instruction: str, *, reflected: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = self.value, self.like(other).value
        write = getattr(self.builder, "f" * self.is_float + instruction)
        return Lanes(self.builder, write(*operands[:: -1 if reflected else 1]))

    return apply


def _relation(symbol: str) -> Callable[["Lanes", Any], Any]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Lanes(self.builder, compare(symbol, self.value, self.like(other).value))

    return apply


class Lanes:
    """Float32 values, signed integers or a mask. The other operand may be a Python number."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_float = isinstance(value.type.element, ir.FloatType)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "xor", "shl", "ashr"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_relation, ("==", "!=", "<", "<=", ">", ">="))

    def __invert__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.not_(self.value))

    def __abs__(self) -> "Lanes":
        return self.call("fabs")

    def like(self, other: Any) -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes(self.builder, splat(self.value.type, other))

    def call(self, intrinsic: str, *others: Any) -> "Lanes":
        values = (self.like(other).value for other in (self, *others))
        return Lanes(self.builder, lanewise(self.builder, intrinsic, *values))

    def unless(self, mask: "Lanes", other: Any) -> "Lanes":
        """These lanes, with those of ``other`` where ``mask`` is set."""
        return Lanes(self.builder, self.builder.select(mask.value, self.like(other).value, self.value))

    def convert(self, instruction: str, width: int = 0) -> "Lanes":
        """To integers of ``width`` bytes, or to float32."""
        target = integers(width, LANES) if width else floats(LANES)
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, target))


@dataclass
class Context:
    """What a formula may know besides its operands."""

    builder: ir.IRBuilder
    kind: int
    raised: ir.Value = None  # the floating-point flags that are set already
    table: ir.Value = None
    first_input: ir.Value = None  # the address of its vector

    def lacks(self, flag: int) -> Lanes:
        missing = self.builder.icmp_unsigned("==", self.builder.and_(self.raised, WORD(flag)), WORD(0))
        return Lanes(self.builder, repeated(self.builder, missing))

    def rounded(self, values: Lanes) -> "Halves":
        return Halves(self, Lanes(self.builder, narrow(self.builder, values.value, self.kind)))


class Halves:
    """A vector of float16 or bfloat16."""

    def __init__(self, context: Context, bits: Lanes) -> None:
        self.context, self.bits, self.is_float16 = context, bits, context.kind == FLOAT16
        self.infinity = INFINITY[context.kind]
        #: The bits of the least normal value, which are also the exponent's last place.
        self.normal = self.infinity & -self.infinity
        self.one = self.infinity // 2 & self.infinity

    @cached_property
    def value(self) -> Lanes:
        return Lanes(self.bits.builder, widen(self.bits.builder, self.bits.value, self.context.kind))

    @cached_property
    def size(self) -> Lanes:
        """The bits without the sign."""
        return self.bits & SIGN - 1

    @cached_property
    def rank(self) -> Lanes:
        """Integers in the order of the values, with both zeros at 0."""
        return Lanes(self.bits.builder, ordered(self.bits.builder, self.bits.value, self.context.kind)[0])

    @cached_property
    def is_nan(self) -> Lanes:
        return self.size > self.infinity

    @property
    def is_finite(self) -> Lanes:
        return self.size < self.infinity

    @property
    def is_signalling(self) -> Lanes:
        return self.is_nan & (self.size < self.infinity + self.normal // 2)

    @property
    def is_extreme(self) -> Lanes:
        """Not finite, or so large or so small that a step in float32 could overflow or underflow."""
        if self.is_float16:
            return ~self.is_finite
        reach = MODERATE_EXPONENT * self.normal
        return (self.size > self.one + reach) | (self.size < self.one - reach) & (self.size != 0)
