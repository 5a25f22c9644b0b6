"""LLVM vectors with as much of a torch tensor's interface as the update rules use."""

from halfcat.kernels.optim.rules import Arithmetic
from halfcat.kernels.simd.operators import Lanes
from halfcat.kernels.simd.vectors import regroup


class Vector(Lanes):
    abs = Lanes.__abs__

    def isnan(self) -> Lanes:
        return self.like(self.builder.fcmp_unordered("uno", self.value, self.value))

    def where(self, condition: Lanes, other: Lanes) -> Lanes:
        return other.unless(condition, self)

    def copysign(self, other: Lanes) -> Lanes:
        return self.call("copysign", other)

    def chunk(self, chunks: int, dim: int) -> list[Lanes]:
        return [*map(self.like, regroup(self.builder, [self.value], self.value.type.count // chunks))]


ON_VECTORS = Arithmetic(
    sqrt=lambda x: x.call("sqrt"),
    as_bits=lambda x: x.convert("bitcast", 4),
    as_floats=lambda x: x.convert("bitcast"),
)
