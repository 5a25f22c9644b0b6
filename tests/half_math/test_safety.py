"""Stray accesses, sizes past 32 bits, and an index that changes under a call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from support import FEW_SEEDS, NumPy, assert_same, draw_shape, fenced

import halfcat as hc

from .reference import small_integers, strided


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_no_access_outside_the_arrays(math_kernels, seed):
    """Each array touches a page that nobody may use, so a stray access kills the process."""
    rng, m = np.random.default_rng([10, seed]), hc.math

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
        wide = draw(small_integers(rng, shape), "float32")
        vectors = draw(small_integers(rng, (shape[-1], rng.integers(1, 5))) / 128)
        calls += [(m.norm, x, dim, True), (partial(m.var, correction=0, keepdim=True), x, dim)]
        calls += [(m.normalize, x, dim), (m.sub, x, wide), (m.argmax, x, dim, True)]
        calls += [(m.matmul, x[(0,) * (len(shape) - 2)], vectors)]
        for function, *args in calls:
            expected = function(*args)
            out = function(*args, out=draw(np.zeros(expected.shape), expected.dtype.name))
            assert_same(out.copy(), expected.copy())
        k = min(shape[dim], 3)
        assert_same(m.topk(wide, k, dim).indices, m.topk(wide.astype(x.dtype), k, dim).indices)
        assert len(m.nonzero(x)) == np.count_nonzero(x)


def test_counts_past_32_bits(math_kernels):
    x = np.broadcast_to(np.full(2**16, 3, np.float16), (2**16 + 1, 2**16))
    assert hc.math.mean(x) == 3


def test_an_index_that_changes_in_mid_call_is_never_followed_out_of_bounds(math_kernels):
    rng, stop = np.random.default_rng(11), threading.Event()
    x, right = fenced(rng, np.zeros(1 << 20, np.float16)), rng.integers(0, 1 << 20, 100_000)
    index, ones, outcomes = right.copy(), np.ones(100_000, np.float16), set()

    def churn():
        while not stop.is_set():
            index[:] = right[::-1]
            index[-50::7] = 1 << 40
            index[:] = right

    with ThreadPoolExecutor(1) as pool:
        pool.submit(churn)
        try:
            for _ in range(40):
                for function in (hc.math.scatter_add, hc.math.scatter, hc.math.index_add):
                    with suppress(IndexError, pytest.fail.Exception):
                        outcomes.add(function(x, 0, index, ones).shape)
        finally:
            stop.set()
    assert outcomes == {x.shape} and not x.any()
