"""LLVM vectors with as much of a torch tensor's interface as the update rules use."""

from typing import Any

from llvmlite import ir

from halfcat.kernels.optim.rules import Arithmetic
from halfcat.kernels.simd.vectors import floats, integers, lanewise, regroup, splat


def _operator(on_floats: str | None, on_integers: str | None) -> Any:
    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        name = on_floats if isinstance(self.value.type.element, ir.FloatType) else on_integers
        assert name, "the operator is not defined for this type"
        return self.like(getattr(self.builder, name)(self.value, self.operand(other)))

    return apply


class Vector:
    """Float32 or int32 lanes. The right operand may be a Python number."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def like(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value)

    def operand(self, other: "Vector | float") -> ir.Value:
        return other.value if isinstance(other, Vector) else splat(self.value.type, other)

    __add__, __sub__, __mul__ = _operator("fadd", "add"), _operator("fsub", "sub"), _operator("fmul", "mul")
    __truediv__, __rshift__ = _operator("fdiv", None), _operator(None, "ashr")
    __and__, __xor__ = _operator(None, "and_"), _operator(None, "xor")

    def __lt__(self, other: "Vector | float") -> ir.Value:
        return self.builder.fcmp_ordered("<", self.value, self.operand(other))

    def isnan(self) -> ir.Value:
        return self.builder.fcmp_unordered("uno", self.value, self.value)

    def where(self, condition: ir.Value, other: "Vector") -> "Vector":
        return self.like(self.builder.select(condition, self.value, other.value))

    def abs(self) -> "Vector":
        return self.like(lanewise(self.builder, "fabs", self.value))

    def copysign(self, other: "Vector") -> "Vector":
        return self.like(lanewise(self.builder, "copysign", self.value, other.value))

    def chunk(self, chunks: int, dim: int) -> list["Vector"]:
        return [*map(self.like, regroup(self.builder, [self.value], self.value.type.count // chunks))]


ON_VECTORS = Arithmetic(
    sqrt=lambda x: x.like(lanewise(x.builder, "sqrt", x.value)),
    as_bits=lambda x: x.like(x.builder.bitcast(x.value, integers(4, x.value.type.count))),
    as_floats=lambda x: x.like(x.builder.bitcast(x.value, floats(x.value.type.count))),
)
