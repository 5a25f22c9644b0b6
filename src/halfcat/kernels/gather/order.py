"""Compiled: the builtin that works out a stretch of a ``feistel`` permutation, a vector at a time."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.core.build import new_view
from halfcat.core.status import OK, UNSUPPORTED
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, pointer_to, primitive, words_at
from halfcat.jit.system import as_tuple, box, call, incref, unbox
from halfcat.kernels.gather.feistel import Network, one_round
from halfcat.kernels.math.state import BackendCalls
from halfcat.kernels.simd.halves import Bits
from halfcat.kernels.simd.lanes import spans, while_any
from halfcat.kernels.simd.vectors import Variable, integers, lanewise, load, offset, repeated

#: Places that are worked out together. Each is a long chain of instructions, so it takes many to fill a core.
LANES = 64

as_network, as_calls = pointer_to(Network), pointer_to(BackendCalls)


class Hashed(Bits):
    """With the further operators that a hash needs."""

    def _apply(self, name: str, other: Bits | int) -> "Hashed":
        return Hashed(self.builder, super()._apply(name, other).value)

    def __mul__(self, other: Bits | int) -> "Hashed":
        return self._apply("mul", other)

    def __xor__(self, other: Bits | int) -> "Hashed":
        return self._apply("xor", other)


@primitive
def permute(builder: ir.IRBuilder, target: Any, length: Any, start: Any, step: Any, *network: Any) -> None:
    count, bits, size, rounds, keys = network
    spread = partial(repeated, builder, lanes=LANES)
    wide, narrow, shift = integers(8, LANES), integers(4, LANES), spread(bits)
    mask = builder.sub(builder.shl(WORD(1), bits), WORD(1))

    def everywhere(word: ir.Value) -> Hashed:
        return Hashed(builder, spread(builder.trunc(word, narrow.element)))

    def through_network(places: ir.Value) -> ir.Value:
        parts = builder.and_(places, spread(mask)), builder.lshr(places, shift)
        low, high = (Variable(builder, builder.trunc(part, narrow)) for part in parts)
        with cgutils.for_range(builder, rounds) as loop:
            pair = offset(builder, keys, 16, loop.index)
            low_key, high_key = (everywhere(load(builder, offset(builder, pair, i, 8), WORD)) for i in (0, 1))
            given = Hashed(builder, low.get()), Hashed(builder, high.get())
            mixed = one_round(*given, low_key, high_key, everywhere(mask), everywhere(size))
            for variable, part in zip((low, high), mixed, strict=True):
                variable.set(part.value)
        return builder.or_(builder.shl(builder.zext(high.get(), wide), shift), builder.zext(low.get(), wide))

    limit, last = spread(count), spread(builder.sub(count, WORD(1)))
    rows = Variable(builder, last)
    for span in spans(builder, length, LANES):
        numbers = builder.add(spread(span.start), ir.Constant(wide, list(range(LANES))))
        places = builder.add(spread(start), builder.mul(numbers, spread(step)))
        # From a place beyond the count, as spare lanes have, the network might never lead below it.
        rows.set(through_network(lanewise(builder, "umin", places, last)))
        for outside in while_any(builder, lambda: builder.icmp_unsigned(">=", rows.get(), limit)):
            rows.set(builder.select(outside, through_network(rows.get()), rows.get()))
        span.store(target, rows.get())


@compiled
def shuffle(backend: int, arguments: int, count: int) -> int:
    """``shuffle(0, out, (network address, start, step))`` fills ``out``, a contiguous int64 vector."""
    given, view = words_at(arguments), new_view()
    args = as_tuple(given[2]).items
    if call(as_calls(unbox(backend)).describe, given[1], view, 0) != OK:
        return box(UNSUPPORTED)
    network, start, step = as_network(unbox(args[0])), unbox(args[1]), unbox(args[2])
    bits, size, rounds = network.bits, network.size, network.rounds
    permute(view.address, view.sizes[0], start, step, network.count, bits, size, rounds, network.keys)
    incref(given[1])
    return given[1]


def shuffle_unit() -> list[Any]:
    return [shuffle]
