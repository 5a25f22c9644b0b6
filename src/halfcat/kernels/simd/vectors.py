"""LLVM vectors: loads, stores, shuffles and intrinsics.

These functions write instructions for a ``primitive``. LLVM splits a vector to fit the CPU's registers.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.jit.structs import WORD
from halfcat.jit.target import cpu

CACHE_LINE = 64
#: Bytes that kernels fetch ahead. The CPU's own prefetcher stops at each page, and is slow to follow gaps.
READ_AHEAD = 2048
#: Elements that a vector kernel handles in one step.
LANES = 32
REGISTER_BYTES = 64 if "+avx512bw" in cpu()[1] else 32 if "+avx2" in cpu()[1] else 16
#: One instruction shuffles two registers within parts of this size. Crossing the parts takes several.
SHUFFLE_BYTES = 64 if REGISTER_BYTES == 64 else 16


def integers(width: int, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(8 * width), lanes)


def floats(lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), lanes)


def doubles(lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.DoubleType(), lanes)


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
        # LLVM has no streaming store of halves, and would look through a mere change of type.
        words = lanewise(builder, "arithmetic.fence", builder.bitcast(line, floats(CACHE_LINE // 4)))
        slot = builder.inttoptr(offset(builder, address, i, CACHE_LINE), words.type.as_pointer())
        hint = builder.module.add_metadata([ir.IntType(32)(1)])
        builder.store(words, slot, CACHE_LINE).set_metadata("nontemporal", hint)


def store_either(builder: ir.IRBuilder, stores: list[tuple[ir.Value, ir.Value]], streamed: ir.Value) -> None:
    """Store each (address, vector): past the cache if ``streamed`` is true, which needs whole cache lines."""
    barrier = ir.FunctionType(ir.VoidType(), [])
    with builder.if_else(streamed) as (past, through):
        with past:  # the empty assembly keeps LLVM from merging the two branches' stores into plain ones
            builder.asm(barrier, "", "", [], side_effect=True)
            for address, value in stores:
                store(builder, address, value, stream=True)
            builder.asm(barrier, "", "", [], side_effect=True)
        with through:
            for address, value in stores:
                store(builder, address, value)


def store_all(builder: ir.IRBuilder, stores: list[tuple[ir.Value, ir.Value]], stream: ir.Value) -> None:
    """Store each (address, vector): past the cache if ``stream`` is 1 and all are whole cache lines."""
    vector = stores[0][1].type
    if vector.count * vector.element.width % (8 * CACHE_LINE):
        for address, value in stores:
            store(builder, address, value)
        return
    misfit = builder.and_(reduce(builder.or_, (address for address, _ in stores)), WORD(CACHE_LINE - 1))
    store_either(builder, stores, builder.icmp_unsigned("<", misfit, stream))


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


def any_lane(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    packed = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.icmp_unsigned("!=", packed, packed.type(0))


def intrinsic(
    builder: ir.IRBuilder, name: str, overload: ir.Type, result: ir.Type, *args: ir.Value
) -> ir.Value:
    """Call ``llvm.<name>``, where ``{}`` in the name stands for the vector type ``overload``."""
    full = "llvm." + name.format(f"v{overload.count}{overload.element.intrinsic_name}")
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, full), args)


def lanewise(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """An intrinsic such as ``fabs``, whose arguments and result have one type."""
    return intrinsic(builder, name + ".{}", args[0].type, args[0].type, *args)


def repeated(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    single = builder.bitcast(scalar, ir.VectorType(scalar.type, 1))
    return shuffle(builder, single, single, [0] * lanes)


def masked_load(builder: ir.IRBuilder, address: Any, vector: ir.Type, mask: Any, filler: float = 0) -> Any:
    """Lanes that ``mask`` does not set touch no memory, and hold ``filler``."""
    args = builder.inttoptr(address, vector.as_pointer()), ir.IntType(32)(1), mask, splat(vector, filler)
    return intrinsic(builder, "masked.load.{}.p0", vector, vector, *args)


def masked_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, mask: ir.Value) -> None:
    args = value, builder.inttoptr(address, value.type.as_pointer()), ir.IntType(32)(1), mask
    intrinsic(builder, "masked.store.{}.p0", value.type, ir.VoidType(), *args)


class Variable:
    """A value that changes in loops and branches. LLVM keeps it in registers."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.slot = builder, cgutils.alloca_once(builder, value.type)
        self.set(value)

    def get(self) -> ir.Value:
        return self.builder.load(self.slot)

    def set(self, value: ir.Value) -> None:
        self.builder.store(value, self.slot)
