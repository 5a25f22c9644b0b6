"""Compiled: copies several short rows at a time with one permutation of bytes, where the CPU has that."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import WORD, primitive
from halfcat.jit.system import emit_prefetch, imax, imin, udiv
from halfcat.jit.target import cpu
from halfcat.kernels.simd.vectors import (
    READ_AHEAD,
    integers,
    intrinsic,
    masked_load,
    masked_store,
    repeated,
    splat,
)

#: LLVM has no portable permutation whose pattern is chosen at run time.
HAS_PERMUTES = "+avx512vbmi" in cpu()[1].split(",")
#: The bytes of the target that one step can reach. It reaches twice as many of the source.
WINDOW = 64
#: What a step costs, and what working out the pattern does, in plain moves.
STEP_MOVES, SETUP_MOVES = 3, 48

_BYTES, _SHORTS, _LONGS = (integers(width, WINDOW) for width in (1, 2, 4))


def _pattern(builder: ir.IRBuilder, *numbers: ir.Value) -> tuple[ir.Value, ir.Value]:
    """For each byte of the target's window, its place in the source's, and whether it is written."""
    rows, nbytes, target_row, source_row, source_col, width, low = (
        repeated(builder, builder.trunc(number, _SHORTS.element), WINDOW) for number in numbers
    )
    places = ir.Constant(_SHORTS, list(range(WINDOW)))
    # places // target_row, as a product with 15 bits of fraction, which is exact for such small places.
    inverse = builder.udiv(builder.add(numbers[2], WORD(0x7FFF)), numbers[2])
    inverse = builder.zext(repeated(builder, builder.trunc(inverse, _SHORTS.element), WINDOW), _LONGS)
    product = builder.mul(ir.Constant(_LONGS, list(range(0, 2 * WINDOW, 2))), inverse)
    row = builder.trunc(builder.lshr(product, splat(_LONGS, 16)), _SHORTS)
    within = builder.sub(places, builder.mul(row, target_row))
    shift = builder.trunc(builder.cttz(numbers[5], ir.IntType(1)(0)), _SHORTS.element)
    col = builder.lshr(within, repeated(builder, shift, WINDOW))
    element = builder.add(builder.mul(row, source_row), builder.mul(col, source_col))
    picks = builder.add(builder.sub(element, low), builder.sub(within, builder.mul(col, width)))
    written = builder.and_(builder.icmp_unsigned("<", row, rows), builder.icmp_unsigned("<", within, nbytes))
    return builder.trunc(picks, _BYTES), written


def _sweep(wide: bool) -> Any:
    """Copies ``count`` rows in steps of ``rows``, whose ``span`` in the source is one window or two."""
    name = "x86.avx512.vpermi2var.qi.512" if wide else "x86.avx512.permvar.qi.512"

    @primitive
    def sweep(builder: ir.IRBuilder, target: Any, source: Any, count: Any, span: Any, *pattern: Any) -> None:
        rows, _, target_row, source_row, _, _, low = pattern
        picks, written = _pattern(builder, *pattern)
        reach = repeated(builder, builder.trunc(span, _BYTES.element), WINDOW)
        starts = [0, WINDOW] if wide else [0]
        read = [
            builder.icmp_unsigned("<", ir.Constant(_BYTES, [*range(i, i + WINDOW)]), reach) for i in starts
        ]

        def step(row: ir.Value) -> None:
            at = builder.add(builder.add(source, low), builder.mul(row, source_row))
            first, *second = (
                masked_load(builder, builder.add(at, WORD(start)), _BYTES, mask)
                for start, mask in zip(starts, read, strict=True)
            )
            value = intrinsic(builder, name, _BYTES, _BYTES, first, picks, *second)
            to = builder.add(target, builder.mul(row, target_row))
            masked_store(builder, to, value, written)
            for address in (at, to):
                emit_prefetch(builder, builder.add(address, WORD(READ_AHEAD)))

        last = builder.sub(count, rows)
        with cgutils.for_range_slice(builder, WORD(0), last, rows) as (row, _):
            step(row)
        step(last)

    return sweep


_narrow, _wide = _sweep(False), _sweep(True)


@compiled
def is_permuted(target_row: int, source_row: int) -> bool:
    """Whether runs that lie so far apart are worth passing to ``permuted``."""
    return HAS_PERMUTES and target_row <= WINDOW // 2 and abs(source_row) <= WINDOW


@compiled
def _permuted(
    to: int, start: int, count: int, target_row: int, source_row: int, cols: int, width: int, source_col: int
) -> bool:
    nbytes, breadth = cols * width, (cols - 1) * abs(source_col) + width
    moves = cols  # that a row would take otherwise
    if source_col == width:
        moves = 1 + (nbytes & nbytes - 1 != 0)
    if count * moves < SETUP_MOVES or nbytes > imin(target_row, WINDOW) or breadth > 2 * WINDOW:
        return False
    if width & width - 1:
        return False
    room = udiv(2 * WINDOW - breadth, imax(abs(source_row), 1))
    rows = imin(imin(udiv(WINDOW - nbytes, target_row), room) + 1, count)
    if rows * moves <= STEP_MOVES:
        return False
    low = imin((rows - 1) * source_row, 0) + imin((cols - 1) * source_col, 0)
    span = (rows - 1) * abs(source_row) + breadth
    if span > WINDOW:
        _wide(to, start, count, span, rows, nbytes, target_row, source_row, source_col, width, low)
    else:
        _narrow(to, start, count, span, rows, nbytes, target_row, source_row, source_col, width, low)
    return True


#: Copies ``count`` rows, each contiguous in the target, if that beats plain moves. Returns whether it did.
permuted = _permuted if HAS_PERMUTES else primitive(lambda *_: None)
