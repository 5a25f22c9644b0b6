"""LLVM instructions that cast lanes as torch does, or as NumPy does, with its NaNs and its errors.

NumPy converts float16 in software on x86, which keeps a signalling NaN. On Arm the CPU converts, makes such a
NaN quiet, and flags it.
"""

from collections.abc import Callable
from functools import reduce

from llvmlite import ir

from halfcat.core.table import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, KIND_WIDTHS, UINT8
from halfcat.jit.structs import WORD
from halfcat.kernels.cpu.state import INVALID, OVERFLOW, UNDERFLOW
from halfcat.kernels.simd.halves import (
    FLOAT16_NORMAL,
    FLOAT16_OVERFLOW,
    FLOAT32_INFINITY,
    IS_ARM,
    Bits,
    bits_of,
    narrow,
    widen,
)
from halfcat.kernels.simd.vectors import (
    Variable,
    any_lane,
    doubles,
    floats,
    integers,
    lanewise,
    shuffle,
    splat,
)

#: Integer lanes that hold the results, and the errors that NumPy would flag.
Cast = tuple[ir.Value, ir.Value]

SIZE, SIGN = 0x7FFFFFFF, 0x80000000
FLOAT32_NORMAL, FLOAT32_QUIET = 1 << 23, 1 << 22
#: Below this a value counts as underflowing, even if it is then rounded up to the least normal float32.
FLOAT32_TINY = 2.0**-126 * (1 if IS_ARM else 1 - 2.0**-25)
# As the upper half of a float64's bits.
FLOAT64_INFINITY, FLOAT64_QUIET, FLOAT64_GAP = 0x7FF00000, 1 << 19, (1023 - 127) << 20


def _unless_rare(builder: ir.IRBuilder, rare: ir.Value, usual: ir.Value, exact: Callable[[], Cast]) -> Cast:
    """``usual`` and no errors, unless a lane of ``rare`` is set."""
    results = Variable(builder, usual), Variable(builder, WORD(0))
    with builder.if_then(any_lane(builder, rare), likely=False):
        for result, value in zip(results, exact(), strict=True):
            result.set(value)
    return results[0].get(), results[1].get()


def _flag(builder: ir.IRBuilder, flag: int, *masks: ir.Value) -> ir.Value:
    """``flag`` if some lane has all of ``masks`` set."""
    return builder.select(any_lane(builder, reduce(builder.and_, masks)), WORD(flag), WORD(0))


def _flag_signalling(builder: ir.IRBuilder, size: Bits) -> ir.Value:
    """INVALID if one of these float32 magnitudes is a signalling NaN."""
    return _flag(builder, INVALID, (size - FLOAT32_INFINITY - 1).test("<", FLOAT32_QUIET - 1))


def _upper_halves(builder: ir.IRBuilder, raw: ir.Value) -> Bits:
    """Of float64 lanes, with the last bit set if any below it is."""
    words = builder.bitcast(raw, integers(4, 2 * raw.type.count))
    lower, upper = (
        Bits(builder, shuffle(builder, words, words, range(i, words.type.count, 2))) for i in (0, 1)
    )
    return (upper | 1).unless(lower.test("==", 0), upper)


def _to_float16(builder: ir.IRBuilder, values: ir.Value, source: int) -> Cast:
    bits, rounded = bits_of(builder, values), narrow(builder, values, FLOAT16)
    size = bits & SIZE

    def exact() -> Cast:
        payload = size & 0 | 0x200 if source == BFLOAT16 else size >> 13 & 0x3FF
        nan = payload.unless(payload.test("==", 0), 1) | bits >> 16 & 0x8000 | 0x7C00
        is_nan = size.test(">", FLOAT32_INFINITY)
        result = (
            rounded if IS_ARM else builder.select(is_nan, builder.trunc(nan.value, rounded.type), rounded)
        )
        flags = _flag(builder, OVERFLOW, size.test(">=", FLOAT16_OVERFLOW), size.test("<", FLOAT32_INFINITY))
        if source == BFLOAT16 and not IS_ARM:
            return result, flags
        if IS_ARM:
            flags = builder.or_(flags, _flag_signalling(builder, size))
        inexact = bits.test("!=", bits_of(builder, widen(builder, rounded, FLOAT16)))
        return result, builder.or_(flags, _flag(builder, UNDERFLOW, inexact, size.test("<", FLOAT16_NORMAL)))

    outside = (size - FLOAT16_NORMAL).test(">=", FLOAT16_OVERFLOW - FLOAT16_NORMAL)
    return _unless_rare(builder, builder.and_(outside, size.test("!=", 0)), rounded, exact)


def _equivalent_float32(builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
    """For each float64, a float32 that gives the same float16 and the same errors."""
    upper = _upper_halves(builder, raw)
    size, least, most = upper & SIZE, FLOAT64_GAP + (1 << 20), FLOAT64_GAP + (254 << 20)
    within = size.unless(size.test("<", least), least).unless(size.test(">", most), most)
    result = (within - FLOAT64_GAP << 3).unless(size.test(">=", FLOAT64_INFINITY), size << 3 & SIZE)
    return (result.unless(size.test("==", 0), 0) | upper & SIGN).as_floats()


def _float64_to_float32(builder: ir.IRBuilder, raw: ir.Value, usual: ir.Value) -> Cast:
    given, bits = builder.bitcast(raw, doubles(raw.type.count)), Bits(builder, usual)
    size, nonzero = bits & SIZE, builder.fcmp_unordered("!=", given, splat(given.type, 0))

    def exact() -> Cast:
        upper = _upper_halves(builder, raw) & SIZE
        inexact = builder.fcmp_ordered("!=", given, builder.fpext(bits.as_floats(), given.type))
        flags = (
            _flag(builder, OVERFLOW, inexact, size.test("==", FLOAT32_INFINITY)),
            _flag(
                builder,
                UNDERFLOW,
                inexact,
                builder.fcmp_ordered("<", lanewise(builder, "fabs", given), splat(given.type, FLOAT32_TINY)),
            ),
            _flag(builder, INVALID, (upper - FLOAT64_INFINITY - 1).test("<", FLOAT64_QUIET - 1)),
        )
        return bits.value, reduce(builder.or_, flags)

    outside = (size - FLOAT32_NORMAL - 1).test(">=", FLOAT32_INFINITY - FLOAT32_NORMAL - 1)
    return _unless_rare(builder, builder.and_(outside, nonzero), bits.value, exact)


def _widened(builder: ir.IRBuilder, raw: ir.Value, usual: ir.Value, source: int) -> Cast:
    """The CPU makes a signalling NaN quiet. NumPy flags that, but on x86 keeps a float16's as it is."""
    size = bits_of(builder, widen(builder, raw, source)) & SIZE

    def exact() -> Cast:
        if source == FLOAT32:
            return usual, _flag_signalling(builder, size)
        was_signalling = ((bits_of(builder, raw) & 0x7FFF) - 0x7C01).test("<", 0x1FF)
        if IS_ARM:
            return usual, _flag(builder, INVALID, was_signalling)
        not_quiet = splat(
            usual.type, ~(FLOAT64_QUIET << 32 if usual.type.element.width == 64 else FLOAT32_QUIET)
        )
        return builder.select(was_signalling, builder.and_(usual, not_quiet), usual), WORD(0)

    return _unless_rare(builder, size.test(">", FLOAT32_INFINITY), usual, exact)


def _plain(builder: ir.IRBuilder, raw: ir.Value, source: int, target: int) -> ir.Value:
    """Any cast to a half type goes by way of float32."""
    lanes, result = raw.type.count, integers(KIND_WIDTHS[target], raw.type.count)
    if target in (INT32, INT64):
        shortens = KIND_WIDTHS[target] < KIND_WIDTHS[source]
        return (builder.trunc if shortens else builder.zext if source == UINT8 else builder.sext)(raw, result)
    between = doubles(lanes) if target == FLOAT64 else floats(lanes)
    if source in (UINT8, INT32, INT64):
        values = (builder.uitofp if source == UINT8 else builder.sitofp)(raw, between)
    elif source == FLOAT64:
        values = builder.fptrunc(builder.bitcast(raw, doubles(lanes)), between)
    else:
        values = builder.fpext(widen(builder, raw, source), between)
    return builder.bitcast(values, result) if target == FLOAT64 else narrow(builder, values, target)


def cast(builder: ir.IRBuilder, raw: ir.Value, source: int, target: int, like_numpy: int) -> Cast:
    if like_numpy and target == FLOAT16 and source != UINT8:
        single = (
            _equivalent_float32(builder, raw) if source == FLOAT64 else _plain(builder, raw, source, FLOAT32)
        )
        return _to_float16(builder, builder.bitcast(single, floats(raw.type.count)), source)
    usual = _plain(builder, raw, source, target)
    if like_numpy and (source, target) == (FLOAT64, FLOAT32):
        return _float64_to_float32(builder, raw, usual)
    if like_numpy and source in (FLOAT16, FLOAT32) and target in (FLOAT32, FLOAT64):
        return _widened(builder, raw, usual, source)
    return usual, WORD(0)
