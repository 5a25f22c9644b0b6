"""Vectors with Python's operators, each of which writes an instruction."""

from collections.abc import Callable
from typing import Any, Self

from llvmlite import ir

from halfcat.kernels.simd.vectors import floats, integers, lanewise, splat


def _operator(instruction: str, *, reflected: bool = False) -> Callable[["Lanes", Any], Any]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = self.value, self.like(other).value
        write = getattr(self.builder, "f" * self.is_float + instruction)
        return self.like(write(*operands[:: -1 if reflected else 1]))

    return apply


def _relation(symbol: str) -> Callable[["Lanes", Any], Any]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.like(compare(symbol, self.value, self.like(other).value))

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
        return self.like(self.builder.not_(self.value))

    def __abs__(self) -> "Lanes":
        return self.call("fabs")

    def like(self, other: Any) -> Self:
        """An LLVM vector as it is, or a Python number in every lane of this type."""
        if isinstance(other, type(self)):
            return other
        value = other if isinstance(other, ir.Value) else splat(self.value.type, other)
        return type(self)(self.builder, value)

    def call(self, intrinsic: str, *others: Any) -> "Lanes":
        values = (self.like(other).value for other in (self, *others))
        return self.like(lanewise(self.builder, intrinsic, *values))

    def unless(self, mask: "Lanes", other: Any) -> "Lanes":
        """These lanes, with those of ``other`` where ``mask`` is set."""
        return self.like(self.builder.select(mask.value, self.like(other).value, self.value))

    def convert(self, instruction: str, width: int = 0) -> "Lanes":
        """To integers of ``width`` bytes, or to float32."""
        count = self.value.type.count
        target = integers(width, count) if width else floats(count)
        return self.like(getattr(self.builder, instruction)(self.value, target))
