"""Casts inside a join have the backend's bits, and for NumPy its floating-point errors."""

import platform
from itertools import combinations, product

import numpy as np
import pytest
from support import CASTABLE, NumPy, Torch, assert_same, run_python

import halfcat as hc

FLOATS = [*CASTABLE[1:], "float64"]
KINDS = [*FLOATS, "uint8", "int32", "int64"]
PAIRS = [(source, target) for source in KINDS for target in FLOATS]
PAIRS += [(source, target) for source in KINDS[4:] for target in KINDS[5:]]

LEFT_TO_ML_DTYPES = [(source, "bfloat16") for source in ("float64", "int32", "int64")]
NUMPY_PAIRS = [pair for pair in PAIRS if pair not in LEFT_TO_ML_DTYPES and np.can_cast(*pair, "same_kind")]


def patterns(dtype):
    """Every pattern of the 16 highest bits, each with the lower ones that decide a rounding."""
    width = np.dtype(dtype).itemsize
    if width <= 2:
        return np.arange(1 << 8 * width, dtype=f"u{width}").view(dtype)
    shift = 8 * width - 16
    halfway = [1 << bit for bit in ((12, 13, 15) if width == 4 else (28, 29, 41, 42, 44, 47))]
    lows = {
        0,
        1,
        *(sign * (tie + near) % (1 << shift) for tie in halfway for near in (-1, 0, 1) for sign in (1, -1)),
    }
    bits = np.arange(1 << 16, dtype=f"u{width}")[:, None] << shift | np.array(sorted(lows), f"u{width}")
    small = np.arange(-70_000, 70_000).astype(dtype)
    return np.concatenate([bits.reshape(-1).view(dtype), small])


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize(
    ("backend", "source", "target"),
    [*((NumPy, *pair) for pair in NUMPY_PAIRS), *((Torch, *pair) for pair in PAIRS)],
    ids=lambda value: getattr(value, "name", None),
)
def test_every_value_casts_as_the_backend_casts_it(backend, source, target, kernels_only):
    x = backend.from_bytes(patterns(source).view(np.uint8), source)
    assert_same(hc.cat([x], dtype=backend.dtype(target)), backend.cast(x, target), any_nan=backend is Torch)


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("source", ["float64", "int32", "int64"])
def test_wide_values_become_bfloat16_as_in_ml_dtypes(source, any_path):
    x = patterns(source)
    assert_same(hc.cat([x], dtype="bfloat16"), x.astype("bfloat16"))


def errors_of(function, *arguments, **keywords):
    met = set()
    with np.errstate(all="call", call=lambda error, flag: met.add(error)):
        function(*arguments, **keywords)
    return met


@pytest.mark.parametrize(("source", "target"), NUMPY_PAIRS)
def test_every_value_has_numpys_errors(source, target, kernels_only):
    values, unrepeated = patterns(source), {"invalid value"} if "bfloat16" in (source, target) else set()
    for x in values[: len(values) // 3 * 3].reshape(-1, 3)[:: max(len(values) // 9000, 1)]:
        assert (
            errors_of(hc.cat, [x], dtype=target) - unrepeated == errors_of(x.astype, target) - unrepeated
        ), x


@pytest.mark.parametrize(
    ("target", "edges"), [("f4", (-126, -149, -150, 128)), ("half", (-14, -25, -126, 16, 1023))]
)
def test_doubles_at_the_edges_of_a_range_have_numpys_errors(target, edges, kernels_only):
    for edge, digits, sign in product(edges, range(8, 54), (1, -1)):
        x = np.array([2.0**edge * (1 + sign * 2.0**-digits)])
        assert errors_of(hc.cat, [x], dtype=target) == errors_of(x.astype, target), x


def test_every_set_of_dtypes_is_promoted_as_the_backend_promotes_it(backend, any_path):
    for names in (names for count in range(2, 8) for names in combinations(KINDS, count)):
        inputs = [backend.array([3], name) for name in names]
        try:
            expected = backend.cat(inputs)
        except TypeError:
            with pytest.raises(TypeError):
                hc.cat(inputs)
        else:
            assert_same(hc.cat(inputs), expected)


def test_each_backend_rounds_a_double_its_own_way(backend, kernels_only):
    got = hc.cat([backend.array([1 + 2**-11 + 2**-30], "float64")], dtype=backend.dtype("float16"))
    assert got.tolist() == [1.0 if backend.name == "torch" else 1 + 2**-10]


def test_numpy_error_state_applies_to_casts(kernels_only):
    with pytest.warns(RuntimeWarning, match="overflow encountered in cast"):
        assert hc.cat([np.array([2049, 2051, 65520], "float32")], dtype="float16").tolist() == [
            2048,
            2052,
            np.inf,
        ]
    with np.errstate(all="raise"):
        for value, word in ((1e5, "overflow"), (1e-9, "underflow")):
            with pytest.raises(FloatingPointError, match=word):
                hc.cat([np.full(100, value, "float32")], dtype=np.float16)
        hc.cat([np.array([0, 2**-24, 65519, np.inf, np.nan] * 20, "float32")], dtype=np.float16)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-unknown-linux-gnu"])
def test_arm_converts_float16_in_hardware_though_llvm_reports_no_features(triple):
    assembly = run_python(f"""
        import llvmlite.binding as llvm
        from llvmlite import ir
        from halfcat.jit import target
        target.triple, target.cpu = lambda: "{triple}", lambda: ("generic", "")
        from halfcat.core.table import FLOAT16
        from halfcat.kernels.simd import halves, vectors
        raw = vectors.integers(2, 8)
        square = ir.Function(ir.Module(), ir.FunctionType(raw, [raw]), "square")
        builder = ir.IRBuilder(square.append_basic_block())
        wide = halves.widen(builder, square.args[0], FLOAT16)
        builder.ret(halves.narrow(builder, builder.fadd(builder.fmul(wide, wide), wide), FLOAT16))
        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("{triple}").create_target_machine()
        print(machine.emit_assembly(llvm.parse_assembly(str(square.module))))
    """)
    assert "fcvtl" in assembly and "fcvtn" in assembly and "\tbl\t" not in assembly


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_a_cast_keeps_its_streaming_stores():
    """LLVM silently makes them plain if it sees that they store halves, or can merge them with plain ones."""
    code = """
        import llvmlite.binding as llvm
        from halfcat.core.table import FLOAT16, FLOAT32
        from halfcat.jit import compiler, target
        from halfcat.kernels.cpu.copy.lines import convert_unit

        llvm.TargetMachine.emit_object = llvm.TargetMachine.emit_assembly
        (kernel,) = convert_unit(FLOAT32, FLOAT16, 0)
        assert "movnt" in compiler.emit({"kernel": kernel}, target.target_machine())
    """
    run_python(code)
