import numpy as np
import pytest
from support import FEW_SEEDS, NumPy, assert_same, draw_shape

import halfcat as hc

from .reference import (
    EVERY_PATTERN,
    assert_rounded,
    exact,
    in_backend,
    nearest,
    small_integers,
    spread_out,
    strided,
)

pytestmark = pytest.mark.usefixtures("math_kernels")
NAMES = ["sum", "mean", "amin", "amax"]


def test_sums_do_not_stall(backend, half):
    ones = backend.array(np.ones((4096, 8)), half)
    assert exact(hc.math.sum(ones, 0)).tolist() == [4096] * 8
    assert exact(hc.math.sum(ones[:, 0])) == exact(hc.math.dot(ones[:, 0], ones[:, 1])) == 4096


def test_a_long_sum_is_wider_than_float32(backend):
    """Float32 would stall at 2^24 times the term, and drop the ones beside the large values."""
    assert exact(hc.math.sum(backend.broadcast(backend.array([1], "bfloat16"), (2**26,)))) == 2**26
    values = np.zeros((6000, 40))
    values[0], values[1000:1100], values[-1] = 2.0**40, 1, -(2.0**40)
    assert exact(hc.math.sum(backend.array(values, "bfloat16"), 0)).tolist() == [100] * 40
    assert exact(hc.math.sum(backend.array(values, "bfloat16"))) == 4000


def test_only_a_true_overflow_is_infinite(backend):
    large = backend.array(np.full((64, 64), 2.0**127), "bfloat16")
    assert exact(hc.math.mean(large)) == exact(hc.math.mean(large, 0))[0] == 2.0**127
    assert exact(hc.math.sum(large)) == np.inf
    assert exact(hc.math.dot(large[0, :2], backend.array([4, -3], "bfloat16"))) == 2.0**127
    assert exact(hc.math.sum(backend.array([60000, 60000, -60000]))) == 60000


def test_the_total_is_rounded_once(backend):
    values = np.zeros(4096)
    values[[0, 1000, 2000]] = 2048, 1, 2**-20  # by way of float32 this is a tie, which goes down
    assert exact(hc.math.sum(backend.array(values))) == 2050


@pytest.mark.parametrize("name", NAMES)
def test_every_value_alone_and_in_pairs(name, half):
    x = EVERY_PATTERN.view(half)
    pairs = np.stack([x, np.random.default_rng(0).permutation(x)])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(exact(getattr(hc.math, name)(x[:, None], 1)), exact(x))
        expected = getattr(np, name)(exact(pairs), 0)
        np.testing.assert_array_equal(exact(getattr(hc.math, name)(pairs, 0)), exact(nearest(expected, half)))


@pytest.mark.parametrize("name", NAMES)
def test_nan_wins_wherever_it_is(name, backend, half):
    for place in (0, 31, 32, 69):
        for nan in (np.nan, -np.nan):
            values = np.arange(70.0)
            values[place] = nan
            assert np.isnan(exact(getattr(hc.math, name)(backend.array(values, half))))


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_layouts_and_dims(backend, half, seed):
    rng = np.random.default_rng([3, seed])
    for trial in range(240):
        shape = draw_shape(rng, int(rng.integers(1, 6)), 700_000 if trial % 15 == 0 else 3000)
        x, name = spread_out(rng, backend, small_integers(rng, shape), half), NAMES[trial % 4]
        dims = tuple(
            int(d) - len(shape) * (trial % 2) for d in rng.permutation(len(shape))[: rng.integers(1, 4)]
        )
        dims, keep = None if trial % 7 == 0 else dims, bool(rng.integers(2))
        expected = getattr(np, name)(exact(x), dims, keepdims=keep)
        assert_rounded(getattr(hc.math, name)(x, dims, keep), expected, half)
        if expected.ndim:
            out = strided(rng, backend, expected * 0, half, writable=True)
            assert getattr(hc.math, name)(x, axis=dims and list(dims), keepdim=keep, out=out) is out
            assert_rounded(out, expected, half)


@pytest.mark.parametrize("length", [1, 31, 32, 513, 300_001])
def test_dot(backend, half, length):
    rng = np.random.default_rng(length)
    for _ in range(5):
        x, y = (spread_out(rng, backend, rng.integers(-8, 9, length) / 4, half) for _ in range(2))
        assert_rounded(hc.math.dot(x, y), exact(x) @ exact(y) + 0.0, half)


@pytest.mark.parametrize(
    ("shape", "dims"), [((2_000_003,), 0), ((30_001, 67), 0), ((3, 700_001), 1), ((90, 70, 300), (0, 2))]
)
def test_the_bits_do_not_depend_on_the_threads(backend, shape, dims):
    """The large terms cancel, so what is left shows the order of the additions."""
    rng = np.random.default_rng(4)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(0, 60, shape)
    x, results = in_backend(backend, (values - np.flip(values, dims)).astype("bfloat16")), []
    for threads in (1, 2, 5):
        with hc.options(threads=threads):
            results.append(hc.math.sum(x, dims, True))
    assert exact(results[0]).any()
    for result in results[1:]:
        assert_same(result, results[0])


WIDE = {
    "norm": np.linalg.vector_norm,
    "var": lambda x, **options: np.var(x, ddof=0.5, **options),
    "std": lambda x, **options: np.std(x, ddof=0.5, **options),
    **{name: getattr(np, name) for name in NAMES},
}


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_norms_spreads_and_wide_results(backend, half, seed):
    rng = np.random.default_rng([12, seed])
    for trial, name in enumerate([*WIDE] * 20):
        shape = draw_shape(rng, int(rng.integers(1, 5)), 700_000 if trial % 15 == 0 else 3000)
        x, dims = spread_out(rng, backend, small_integers(rng, shape), half), rng.permutation(len(shape))
        options = {"axis": tuple(dims[: rng.integers(1, 3)].tolist()), "keepdims": bool(trial % 2)}
        expected, dtype = WIDE[name](exact(x), **options), [half, "float32", "float64"][trial % 3]
        options |= {"correction": 0.5} if name in ("var", "std") else {}
        out = (
            strided(rng, backend, expected * 0, dtype, writable=True) if expected.ndim and trial & 2 else None
        )
        got = getattr(hc.math, name)(x, dtype=backend.dtype(dtype), out=out, **options)
        assert got.dtype == backend.dtype(dtype)
        tolerance = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24, "float64": 1e-12}[dtype]
        np.testing.assert_allclose(
            exact(got), exact(nearest(expected, half)) if dtype == half else expected, tolerance
        )


def test_squares_neither_overflow_nor_underflow(backend, half):
    for unit in (2.0**13, 2.0**-24) if half == "float16" else (2.0**125, 2.0**-133):
        x = backend.array([3 * unit, 4 * unit], half)
        assert exact(hc.math.norm(x)) == 5 * unit
        assert_rounded(hc.math.normalize(x), [0.6, 0.8], half)
        assert exact(hc.math.std(backend.array([-unit, 3 * unit], half), correction=0)) == 2 * unit
    assert not exact(hc.math.normalize(backend.array([0, 0], half))).any()


def test_a_variance_far_below_the_mean(backend):
    values = np.full(3_000_001, 2047.0)
    assert exact(hc.math.var(backend.array(values))) == 0
    values[7] = 2046
    got = hc.math.var(backend.array(values), dtype=backend.dtype("float64"))
    np.testing.assert_allclose(exact(got), 1 / len(values), rtol=1e-12)


def test_normalize_rounds_once(backend, half):
    rng = np.random.default_rng(13)
    for _ in range(30):
        shape = draw_shape(rng, int(rng.integers(1, 4)), 20_000)
        x, dim = spread_out(rng, backend, rng.normal(size=shape) * 300, half), int(rng.integers(len(shape)))
        expected = exact(x) / np.linalg.norm(exact(x), axis=dim, keepdims=True)
        assert_rounded(hc.math.normalize(x, dim), expected, half)
        x = strided(rng, backend, exact(x), half, writable=True)
        assert_rounded(hc.math.normalize(x, axis=dim, out=x), expected, half)


def test_results_of_rank_0_follow_the_backend(backend):
    x = backend.array([1, 2])
    assert type(hc.math.sum(x)) is type(x.sum())
    assert exact(hc.math.sum(backend.array(3), 0)) == 3
    if backend is not NumPy:
        assert hc.math.sum(x, ()).shape == ()


def test_out_may_overlap_the_input(backend):
    x = backend.array(np.ones((40, 40)))
    hc.math.sum(x, 1, out=x[-1])
    assert exact(x[-1]).tolist() == [40] * 40


def test_errors_name_their_cause(backend):
    x = backend.array(np.ones((2, 3)))
    with pytest.raises(hc.AxisError, match="dim 2 is out of range"):
        hc.math.sum(x, 2)
    with pytest.raises(hc.AxisError, match="out of range"):
        hc.math.sum(x, 2**70)
    with pytest.raises(hc.AxisError, match="twice"):
        hc.math.sum(x, (0, -2))
    with pytest.raises(hc.AxisError, match="size 0 in dim 1, so it has no maximum"):
        hc.math.amax(x[:, :0], 1)
    with pytest.raises(hc.ShapeError, match=r"\(3,\) and \(2,\)"):
        hc.math.dot(x[0], x[:, 0])
    with pytest.raises(TypeError, match="dim must be an axis, several or None, not False"):
        hc.math.var(x, False)
    with pytest.raises(TypeError, match="dim or axis"):
        hc.math.sum(x, 0, axis=1)
    with pytest.raises(TypeError, match="out has dtype"):
        hc.math.sum(x, 0, out=backend.array([0, 0, 0], "float32"))
