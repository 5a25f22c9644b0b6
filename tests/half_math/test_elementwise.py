import numpy as np
import pytest
import torch
from support import FEW_SEEDS, NumPy, Torch, as_numpy, assert_same, dense, draw_shape, run_python, strides_of

import halfcat as hc

from .reference import EVERY_PATTERN, assert_rounded, exact, in_backend, nearest, spread_out, strided

pytestmark = pytest.mark.usefixtures("math_kernels")

ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"fmod": np.fmod, "remainder": np.remainder},
}
COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
SPECIAL = [0.0, -0.0, 1.0, -3.0, np.inf, -np.inf, np.nan]


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


def partners(half):
    """Rows to meet every value with: special values, the extremes, itself, its negative, and shuffles."""
    rng = np.random.default_rng(0)
    constants = [*np.array(SPECIAL, half).view(np.uint16), 1, 0x8001, 0x7BFF, 0x7F7F]
    rows = [np.full_like(EVERY_PATTERN, bits) for bits in constants]
    rows += [EVERY_PATTERN, EVERY_PATTERN ^ 0x8000, *(np.roll(EVERY_PATTERN, gap) for gap in (1, 777))]
    return np.stack([*rows, *(rng.permutation(EVERY_PATTERN) for _ in range(3))]).view(half)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_every_value_is_correctly_rounded(name, half):
    a, b = EVERY_PATTERN.view(half), partners(half)
    for x, y in ((a, b), (b, a)):
        assert_rounded(getattr(hc.math, name)(x, y), ARITHMETIC[name](exact(x), exact(y)), half)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_number_counts_at_its_full_value(name, half):
    x, function = EVERY_PATTERN.view(half), getattr(hc.math, name)
    for number in (*SPECIAL, 0.1, -1.1, 1 + 2**-11 + 2**-40, 65536, 1e-9, 3e-41, 1e39, 1e300, 2049, True):
        assert_rounded(function(x, number), ARITHMETIC[name](exact(x), number), half)
        assert_rounded(function(number, x), ARITHMETIC[name](number, exact(x)), half)


@pytest.mark.parametrize("name", COMPARISONS)
def test_every_value_compares_rightly(name, half):
    a, b, function = EVERY_PATTERN.view(half), partners(half), getattr(hc.math, name)
    assert_same(function(a, b), COMPARISONS[name](exact(a), exact(b)))
    assert_same(function(a, 0.1), COMPARISONS[name](exact(a), exact(nearest(0.1, half))))


def test_clamp_of_every_value(half):
    x, bounds = EVERY_PATTERN.view(half), partners(half)
    for low, high in ((bounds, bounds[::-1]), (bounds, None), (None, bounds), (-0.1, 1e6), (2, 1)):
        wide = [exact(bound) if hasattr(bound, "dtype") else bound for bound in (low, high)]
        expected = exact(nearest(np.clip(exact(x), *wide), half))
        np.testing.assert_array_equal(exact(hc.math.clamp(x, low, high)), expected)


def test_alpha_is_inside_the_one_rounding(backend, half):
    a, b = in_backend(backend, EVERY_PATTERN.view(half)), in_backend(backend, partners(half)[-1])
    assert_rounded(hc.math.add(a, b, alpha=0.3), exact(a) + 0.3 * exact(b), half)
    assert_rounded(hc.math.sub(a, b, alpha=7), exact(a) - 7 * exact(b), half)
    assert_rounded(hc.math.sub(0.1, b, alpha=7), 0.1 - 7 * exact(b), half)
    assert_rounded(hc.math.add(a, 3, alpha=0.3), exact(a) + 3 * 0.3, half)


def test_numbers_with_a_shortcut_and_without(half):
    rng = np.random.default_rng(10)
    x, others = EVERY_PATTERN.view(half), partners(half)
    drawn = (rng.normal(size=150) * 2.0 ** rng.integers(-34, 34, 150)).tolist()
    for number in (0.9, 0.3, 0.1, 1e-4, 2049, 1 + 2**-23, 1 + 2**-11 + 2**-52, 1 - 2**-12 - 2**-53, *drawn):
        assert_rounded(hc.math.mul(x, number), exact(x) * number, half)
        assert_rounded(hc.math.div(x, number), exact(x) / number, half)
    for alpha in (2, -1, 0.5, 2.0**-11, -(2.0**-13), 2.0**-30, 2.0**30, 2.0**31):
        assert_rounded(hc.math.add(x, others, alpha=alpha), exact(x) + alpha * exact(others), half)


def test_factors_whose_float64_products_lie_beside_ties(half):
    x = EVERY_PATTERN.view(half)
    for number in (0.7, -0.35, 1.1, 1 - 0.9, 1 - 0.999, 1 / 0.7, *(np.arange(1, 100, 3) / 100).tolist()):
        assert_rounded(hc.math.mul(x, number), exact(x) * number, half)
        assert_rounded(hc.math.div(x, number), exact(x) / number, half)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_learning_rates_as_alpha(half, seed):
    """Each term meets partners that cancel it, that bring it beside a tie, and that are lost beside it."""
    rng = np.random.default_rng([12, seed])
    b = rng.choice(EVERY_PATTERN, 10_000).view(half)
    drawn = (rng.normal(size=4) * 2.0 ** rng.integers(-20, 4, 4)).tolist()
    for alpha in (0.1, -0.01, 1e-3, 0.3, 0.9, 1 - 0.999, 1.5, 2.3, float(np.float32(0.1)), *drawn):
        term = alpha * exact(b)
        below = nearest(term, half)
        tie = (exact(below) + exact((below.view(np.uint16) + 1).view(half))) / 2
        nearby = term * rng.normal(size=len(b)) * 2.0 ** rng.integers(-26, 26, len(b))
        a = nearest([-term, tie - term, nearby, term * 2**11, 0 * term], half)
        # A pair fills a vector, or doubt about its neighbours would hide a wrong estimate.
        got = hc.math.add(a.repeat(32, 1), b.repeat(32), alpha=alpha)[:, ::32]
        assert_rounded(got, exact(a) + term, half)


def test_numbers_that_make_ties_and_cancellations(half):
    """A short decimal puts many results within a float32 rounding error of a tie, or of zero."""
    rng = np.random.default_rng(9)
    x, whole = EVERY_PATTERN.view(half), rng.integers(-300, 300, (2, 30_000)).astype(half)
    for number in (rng.integers(-999, 999, 25) / 10.0 ** rng.integers(1, 7, 25)).tolist():
        for name in ("add", "mul", "div"):
            assert_rounded(getattr(hc.math, name)(x, number), ARITHMETIC[name](exact(x), number), half)
        for a, b in (whole, (x, x[::-1]), (nearest(exact(x) * -number, half), x)):
            assert_rounded(hc.math.add(a, b, alpha=number), exact(a) + number * exact(b), half)


@pytest.mark.parametrize("length", [1, 32, 65])
def test_fmod_of_a_huge_quotient(backend, length):
    a, b = (backend.array([value] * length, "bfloat16") for value in (2.0**100, 3 * 2.0**-100))
    assert exact(hc.math.fmod(a, b)).tolist() == [2.0**-100] * length


def test_remainder_gives_zero_the_sign_of_the_divisor(backend):
    assert_same(
        hc.math.remainder(backend.array([-4, 4, -2]), backend.array([2, -2, 5])),
        backend.array([0.0, -0.0, 3]),
    )


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_layouts_and_broadcasts(backend, half, seed):
    rng = np.random.default_rng([1, seed])
    for trial in range(150):
        shape = draw_shape(rng, int(rng.integers(1, 6)), 300_000 if trial % 25 == 0 else 2000)
        other = [size if rng.random() < 0.8 else 1 for size in shape][rng.integers(0, len(shape)) :]
        a, b = (spread_out(rng, backend, rng.normal(size=sizes), half) for sizes in (shape, other))
        a, b = (a, b) if trial % 3 else (b, a)
        assert_rounded(hc.math.sub(a, b), exact(a) - exact(b), half)
        for function, expected in (
            (hc.math.mul, nearest(exact(a) * exact(b), half)),
            (hc.math.lt, exact(a) < exact(b)),
        ):
            out = strided(rng, backend, np.zeros(shape), expected.dtype.name, writable=True)
            assert function(a, b, out=out) is out
            assert_same(as_numpy(out), expected)


@pytest.mark.parametrize("name", ["sub", "div", "remainder"])
def test_a_half_with_a_float32(name, backend):
    rng, function = np.random.default_rng(11), getattr(hc.math, name)
    half = "bfloat16" if name == "div" else "float16"
    for trial in range(60):
        shape = draw_shape(rng, int(rng.integers(1, 5)), 300_000 if trial % 25 == 0 else 2000)
        shapes = [shape, [size if rng.random() < 0.8 else 1 for size in shape]][:: rng.choice([1, -1])]
        a, b = (
            spread_out(rng, backend, rng.normal(size=s), d)
            for s, d in zip(shapes, (half, "float32"), strict=True)
        )
        a, b = (a, b) if trial % 2 else (b, a)
        expected = np.ascontiguousarray(ARITHMETIC[name](exact(a), exact(b)), np.float32)
        assert_same(as_numpy(function(a, b)), expected)
        out = strided(rng, backend, np.zeros(shape), half if name == "sub" else "float32", writable=True)
        assert_same(as_numpy(function(a, b, out=out)), expected.astype(as_numpy(out).dtype))


def test_a_float32_of_rank_0_and_alpha_follow_the_library(backend):
    x, y = backend.array(np.arange(70)), backend.array(np.arange(70) / 7, "float32")
    assert_same(hc.math.add(y, x, alpha=0.1), backend.array(exact(y) + 0.1 * exact(x), "float32"))
    assert_same(hc.math.sub(x[3], y), x[3] - y)
    got = hc.math.sub(x, y[3])
    assert got.dtype == (x - y[3]).dtype
    assert_same(as_numpy(got), (exact(x) - exact(y[3])).astype(as_numpy(got).dtype))


def test_a_result_large_enough_to_bypass_the_cache(backend):
    row, column = np.arange(2049) % 100, np.arange(3100)[:, None] % 100  # some rows are aligned, most not
    assert_same(hc.math.add(backend.array(row), backend.array(column)), backend.array(row + column))


def test_only_the_elements_of_out_are_written(backend):
    base = backend.array(np.full((3, 80), 7.0))
    hc.math.add(backend.array(np.ones((3, 35))), 1, out=base[:, 3:38])
    assert exact(base).tolist() == [[7] * 3 + [2] * 35 + [7] * 42] * 3


def test_the_result_follows_the_memory_order_of_the_inputs(backend):
    x = backend.permute(dense(np.random.default_rng(2), backend, (2, 5, 6, 3)), (0, 3, 1, 2))
    for other in (x, 2, x[0, :, :1, :1]):
        assert strides_of(hc.math.mul(x, other)) == strides_of(x * other)


def test_out_may_be_an_input_or_overlap_one(backend):
    x = backend.array(np.arange(200.0))
    assert hc.math.add(x, x, out=x) is x
    hc.math.add(x[:-1], x[:1], out=x[1:])
    assert exact(x).tolist() == [0, *range(0, 398, 2)]
    square = backend.array(np.arange(4.0).reshape(2, 2))
    assert exact(hc.math.add(square, square.T, out=square)).tolist() == [[0, 3], [3, 6]]


def test_out_follows_torch():
    x, out = Torch.array([1, 2]), Torch.array([])
    assert hc.math.add(x, x, out=out).tolist() == [2, 4]
    version = out._version
    hc.math.add(x, 1, out=out)
    assert out._version > version
    assert hc.math.add(x, x, out=torch.empty(2)).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="single memory location"):
        hc.math.add(x, x, out=x[:1].clone().expand(2))


def test_numpy_oddities():
    x = np.arange(70, dtype=np.float16)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float16, offset=1)
    for other in (x.astype(">f2"), unaligned):
        assert_same(hc.math.add(other, x), x + x)
    assert_same(hc.math.add(x, np.float16(2)), x + 2)
    assert type(hc.math.add(x[3], np.array(1, np.float16))) is np.float16
    with pytest.raises(ValueError, match="read-only"):
        hc.math.add(x, x, out=unaligned)


def test_errors_name_their_cause(backend):
    x = backend.array(np.ones((2, 3)))
    with pytest.raises(hc.ShapeError, match=r"other has size 2 in dim -1, but size 3 or 1"):
        hc.math.add(x, x.T)
    with pytest.raises(hc.ShapeError, match=r"out has shape \(3,\), but shape \(2, 3\)"):
        hc.math.add(x, x, out=backend.array([0, 0, 0]))
    with pytest.raises(TypeError, match="out has dtype"):
        hc.math.add(x, x, out=backend.array(np.ones((2, 3)), "int32"))
    with pytest.raises(TypeError, match="arrays and tensors cannot be mixed"):
        hc.math.add(x, (Torch if backend is NumPy else NumPy).array([1]))
    with pytest.raises(TypeError, match="only numbers"):
        hc.math.add(1, 2)
    with pytest.raises(TypeError, match="min, max or both"):
        hc.math.clamp(x)
    with pytest.raises(TypeError, match="alpha must be a real number"):
        hc.math.add(x, x, alpha="2")
    with pytest.raises(OverflowError):
        hc.math.add(x, 10**400)
    huge = backend.broadcast(x[:1, :1], (2**31, 1))
    with pytest.raises(MemoryError):
        hc.math.add(huge, huge.T)


def test_astype(backend, half, kernels_only):
    x = in_backend(backend, EVERY_PATTERN.view(half))
    wide = hc.math.astype(x, backend.dtype("float32"))
    assert_same(wide, backend.cast(x, "float32"), any_nan=True)
    for nudged in (wide * (1 + 2**-11), wide * (1 + 2**-8), wide * 1.3):
        assert_rounded(hc.math.astype(nudged, backend.dtype(half)), exact(nudged), half)
    out = backend.array([0, 0, 0])
    hc.math.astype(backend.array([2049, 2051, 65520], "float32"), backend.dtype("float16"), out=out)
    assert exact(out).tolist() == [2048, 2052, np.inf]


GENERIC = """
import hashlib, numpy as np, halfcat as hc
x = np.arange(65535, dtype=np.uint16).view(np.float16)
y = np.random.default_rng(0).normal(size=(99, 77)).astype(np.float16)
results = [hc.math.remainder(x, x[::-1].copy()), hc.math.mul(x, 0.1)]
results += [hc.math.var(y, 0), hc.math.topk(y, 3).indices, hc.math.matmul(y.round(), y[:5].T.round())]
results += [hc.math.sum(y, 0), hc.math.sum(y), hc.math.nonzero(x)]
print([hashlib.sha256(np.nan_to_num(result).tobytes()).hexdigest() for result in results])
"""


def test_a_cpu_without_vector_extensions_gives_the_same_bits(capsys):
    exec(GENERIC, {})
    assert run_python(GENERIC, NUMBA_CPU_NAME="generic") == capsys.readouterr().out
