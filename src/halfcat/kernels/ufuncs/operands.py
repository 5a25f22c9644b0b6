"""The operands of the formulas: vectors of halves, and what else a formula may know."""

from dataclasses import dataclass
from functools import cached_property

from llvmlite import ir

from halfcat.core.table import FLOAT16
from halfcat.jit.structs import WORD
from halfcat.kernels.math.formulas import ordered
from halfcat.kernels.simd.halves import narrow, widen
from halfcat.kernels.simd.lanes import INFINITY, SIGN
from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.simd.vectors import repeated

#: bfloat16 values whose exponent is at most this far from 0 can be squared and divided in float32.
MODERATE_EXPONENT = 30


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
