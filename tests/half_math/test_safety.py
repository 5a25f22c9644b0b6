"""Stray accesses, sizes past 32 bits, concurrent calls, and the benchmark's own checks."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
from support import NumPy, assert_same, draw_shape
from test_bounds import fenced

import halfcat as hc
from halfcat.bench.measure import Settings

from .reference import small_integers, strided


def test_no_access_outside_the_arrays(math_kernels):
    """Each array touches a page that nobody may use, so a stray access kills the process."""
    rng, m = np.random.default_rng(10), hc.math

    def draw(values, dtype="float16"):
        return fenced(rng, strided(rng, NumPy, values, dtype, writable=True))

    for _ in range(60):
        shape = draw_shape(rng, int(rng.integers(1, 4)), 4000)
        dim = int(rng.integers(len(shape)))
        x, y = draw(small_integers(rng, shape)), draw(small_integers(rng, shape))
        rows, places = (draw(rng.integers(0, shape[dim], size), "int64") for size in (shape[dim], shape))
        calls = [(m.add, x, y), (m.lt, x, 3), (m.sum, x, dim, True), (m.amax, x, dim, True)]
        calls += [
            (m.index_select, x, dim, rows),
            (m.index_add, x, dim, rows, y),
            (m.index_fill, x, dim, rows, 2),
        ]
        calls += [
            (m.gather, x, dim, places),
            (m.scatter, x, dim, places, y),
            (m.scatter_add, x, dim, places, y),
        ]
        for function, *args in calls:
            expected = function(*args)
            out = function(*args, out=draw(np.zeros(expected.shape), expected.dtype.name))
            assert_same(out.copy(), expected.copy())
        assert len(m.nonzero(x)) == np.count_nonzero(x)


def test_counts_past_32_bits(math_kernels):
    x = np.broadcast_to(np.full(2**16, 3, np.float16), (2**16 + 1, 2**16))
    assert hc.math.mean(x) == 3


def test_calls_from_several_threads(host, math_kernels):
    x, index = host.array(np.ones((1000, 400))), host.array(np.arange(1000) % 2, "int64")

    def work(k):
        return float(hc.math.mean(hc.math.index_add(x[:2], 0, index, hc.math.mul(x, k))))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4] * 5)) == [501, 1001, 1501, 2001] * 5


@pytest.mark.parametrize(("suite", "count"), [("math", 27), ("sparse", 8)])
def test_the_benchmark_agrees_with_its_peers(suite, count):
    cases = list(
        islice(import_module(f"halfcat.bench.suites.{suite}").cases(Settings(quick=True, seed=1)), count)
    )
    assert len(cases) == count
    for contest in (contest for case in cases for contest in case.contests):
        assert all(contest.agree(contest.ours(), peer()) for peer in contest.peers.values())
