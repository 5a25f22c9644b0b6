"""``topk``, ``argmax`` and ``argmin``, ``Shards``, and the example that searches embeddings."""

import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import FEW_SEEDS, as_numpy, assert_same, draw_shape

import halfcat as hc

from .reference import EVERY_PATTERN, exact, in_backend, small_integers, spread_out

DTYPES = ["float16", "bfloat16", "float32"]


def best_first(x, dim, largest):
    """A stable order in which NaN is above infinity."""
    ranks = np.nan_to_num(exact(x), nan=2e300, posinf=1e300, neginf=-1e300)
    return np.argsort(-ranks if largest else ranks, dim, stable=True)


def check_draws(rng, backend, dtype, trials):
    for trial in range(trials):
        shape = draw_shape(rng, int(rng.integers(1, 5)), 300_000 if trial % 30 == 0 else 3000)
        values = rng.integers(-5, 6, shape) * 1.0 if trial % 2 else rng.normal(size=shape)
        if trial % 3 == 0:
            values = np.where(
                rng.random(shape) < 0.2, rng.choice([np.nan, -np.nan, -np.inf, -0.0], shape), values
            )
        x, dim = spread_out(rng, backend, values, dtype), int(rng.integers(-len(shape), len(shape)))
        k, largest = min(int(rng.choice([1, 2, 10, 70, 10**6])), shape[dim]), bool(rng.integers(2))
        top, expected = hc.math.topk(x, k, dim, largest), best_first(x, dim, largest).take(range(k), dim)
        assert_same(as_numpy(top.indices), expected)
        assert top.values.dtype == x.dtype
        np.testing.assert_array_equal(exact(top.values), np.take_along_axis(exact(x), expected, dim))
        name, dim, keep = ["argmax", "argmin"][largest], dim if trial % 5 else None, bool(trial & 4)
        got = getattr(hc.math, name)(x, axis=dim, keepdims=keep)
        assert_same(as_numpy(got), as_numpy(getattr(np, name)(exact(x), dim, keepdims=keep)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_layouts_ties_and_nans(backend, dtype, seed, math_kernels):
    check_draws(np.random.default_rng([30, seed]), backend, dtype, 90)


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_the_libraries_choose_the_same_elements(backend, dtype, without_kernels, monkeypatch):
    without_kernels()
    monkeypatch.setattr("halfcat.ops.math.CPU_SLICE", 500)
    check_draws(np.random.default_rng(31), backend, dtype, 30)


def test_every_value_is_in_its_place(backend, half, math_kernels):
    x = in_backend(backend, EVERY_PATTERN.view(half))
    for largest in (True, False):
        assert_same(as_numpy(hc.math.topk(x, len(x), largest=largest).indices), best_first(x, 0, largest))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_k_keeps_the_first_of_equals_each_time_its_list_fills(backend, dtype, math_kernels):
    rng = np.random.default_rng(32)
    rising = np.arange(9000) // 50 + rng.integers(-9, 9, (3, 9000))
    x = spread_out(rng, backend, rising * 1.0, dtype)
    for k, largest in ((64, True), (777, True), (777, False)):
        assert_same(as_numpy(hc.math.topk(x, k, 1, largest).indices), best_first(x, 1, largest)[:, :k].copy())


def test_edges_and_errors(backend):
    x = backend.array([[1, 3, 2], [6, 5, 4]])
    assert hc.math.topk(x, 0).values.shape == hc.math.topk(x, 0).indices.shape == (2, 0)
    assert hc.math.topk(x[:0], 2).indices.shape == (0, 2)
    assert hc.math.topk(x[0, 1], 1).values.shape == hc.math.argmax(x[0, 1], 0, True).shape == ()
    assert hc.math.topk(backend.array([1, 3, 3], "uint8"), 2).indices.tolist() == [1, 2]
    assert type(hc.math.argmax(x)) is type(x.argmax())
    out = x[:, :1] * 0, backend.array([[7], [7]], "int64")
    with pytest.raises(TypeError, match="out has dtype"):
        hc.math.topk(x, 1, out=(out[0], out[0]))
    assert not exact(out[0]).any()
    assert hc.math.topk(x, 1, axis=1, out=out).indices is out[1]
    assert (exact(out[0]).tolist(), out[1].tolist()) == ([[3], [6]], [[1], [0]])
    with pytest.raises(hc.ShapeError, match="k is 4, but the input has size 3 in dim 1"):
        hc.math.topk(x, 4)
    with pytest.raises(hc.AxisError, match="no minimum"):
        hc.math.argmin(x[:0], 0)


REDUCTIONS = ["sum", "mean", "amin", "amax", "norm", "var", "std", "argmax", "argmin"]
ON_SHARDS = {
    **{
        f"{name} over {dim}": lambda x, name=name, dim=dim: getattr(hc.math, name)(x, dim)
        for name in REDUCTIONS
        for dim in (0, 1, None)
    },
    **{f"normalize over {dim}": lambda x, dim=dim: hc.math.normalize(x, dim) for dim in (0, 1)},
    **{f"topk of {dim}": lambda x, dim=dim: hc.math.topk(x, 5, dim).indices for dim in (0, 1)},
    "times a vector": lambda x: hc.math.matmul(x, x[3]),
    "times a matrix": lambda x: hc.math.matmul(x, x[:30].T),
    "a matrix times": lambda x: hc.math.matmul(x[:].T, x),
    "elementwise": lambda x: hc.math.mul(x, 3),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shards_give_the_result_of_their_join(backend, dtype):
    x = backend.array(small_integers(np.random.default_rng(32), (64, 8)) // 8, dtype)
    shards = hc.Shards([x[:2], x[2:2], x[2:34], x[34:]])
    for function in ON_SHARDS.values():
        assert_same(function(shards), function(x))
    with pytest.raises(hc.ShapeError, match=r"\(64, 8\) and \(64, 8\)"):
        hc.math.matmul(shards, x)
    expected = hc.math.normalize(x)
    assert hc.math.normalize(shards, out=x) is x
    assert_same(x, expected)


def test_shards_are_not_joined():
    shards = hc.Shards([np.ones((20_000, 128), np.float16)] * 8)
    calls = [ON_SHARDS[name] for name in ("norm over 1", "var over 0", "topk of 0", "times a vector")]
    for function in calls:
        function(shards)
        tracemalloc.start()
        function(shards)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < shards.nbytes / 20


def test_the_example_finds_the_neighbours_that_float64_does(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["search_embeddings.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "search_embeddings.py"), run_name="__main__")
    assert "64 of 64 queries" in capsys.readouterr().out
