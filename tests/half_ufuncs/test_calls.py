"""The ways to call a ufunc: layouts, out=, where=, overlap, methods, threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import halfcat as hc

#: One of each kind of kernel, and of each set of operand widths.
SOME = [np.multiply, np.less, np.spacing, np.power, np.divmod, np.frexp, np.maximum]


def drawn(rng, shape, half, odd=0.01):
    """Ordinary values, and a share of NaNs, infinities and zeros of both signs."""
    values = rng.normal(size=shape)
    specials = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
    return np.where(rng.random(shape) < odd, specials, values).astype(half)


@pytest.mark.parametrize("ufunc", SOME, ids=lambda ufunc: ufunc.__name__)
def test_lengths_and_strides(ufunc, half, rng, same):
    source = drawn(rng, 1 << 18, half, odd=0.05)

    def call(count, steps):
        inputs = [source[1000 * i :][::step][:count] for i, step in enumerate(steps[: ufunc.nin])]
        results = ufunc(*inputs)
        wholes = [np.ones(3 * count + 64, x.dtype) for x in (results if ufunc.nout > 1 else [results])]
        ufunc(*inputs, out=tuple(whole[:: steps[2]][5 : 5 + count] for whole in wholes))
        return (*wholes, *(results if ufunc.nout > 1 else [results]))

    counts = [70_001, 0, 1, 15, 16, 31, 32, 33, 63, 64, 65, 97, 257, 511, 513, 1055]
    layouts = [(1, 1, 1), (2, 1, 1), (1, -1, 1), (1, 1, 3), (-3, 2, -2)]
    same(*(partial(call, count, steps) for count in counts for steps in layouts), reaches=ufunc.__name__)


@pytest.mark.parametrize("ufunc", [np.subtract, np.power, np.maximum], ids=lambda ufunc: ufunc.__name__)
def test_out_that_overlaps(ufunc, half, rng, same):
    source = drawn(rng, 1000, half, odd=0.1)
    whole, head, tail = slice(None), slice(-3), slice(3, None)

    def call(a, b, out):
        x = source.copy()
        ufunc(x[a], x[b], out=x[out])
        return x

    places = [
        (whole,) * 3,
        (head, tail, head),
        (head, tail, tail),
        (tail, tail, head),
        (whole, slice(5, 6), whole),
    ]
    places += [
        (slice(0, None, 2), slice(1, None, 2), slice(0, None, 2)),
        (whole, slice(None, None, -1), whole),
    ]
    same(*(partial(call, *place) for place in places), reaches=ufunc.__name__)


def test_two_outputs_over_their_inputs(half, rng, same):
    source = drawn(rng, (2, 333), half, odd=0.05)

    def call(first, second):
        x = source.copy()
        np.divmod(x[0], x[1], out=(x[first], x[second]))
        return x

    same(partial(call, 0, 1), partial(call, 1, 0), reaches="divmod")


def test_broadcasting_masks_and_casts(half, rng, same):
    x, y = drawn(rng, (2, 70, 300), half)
    mask, unaligned = rng.random(x.shape) < 0.99, np.frombuffer(b" " + x.tobytes(), half, offset=1)
    same(
        *(
            lambda: x * y[0],
            lambda: x * y[:, :1],
            lambda: x.T * y.T.copy(),
            lambda: 2.5 * x,
            lambda: unaligned * 3,
        ),
        lambda: np.multiply(x, y, out=np.ones_like(x), where=mask),
        lambda: np.multiply(x, y, out=np.ones(x.shape, np.float32)),
        lambda: np.multiply.outer(x[0], y[0]),
        lambda: np.multiply(np.broadcast_to(x[0, 0], 100), np.broadcast_to(y[0, 0], 100)),
        reaches="multiply",
    )


def test_loop_that_clears_the_flags_of_a_cast(same):
    same(lambda: np.clip(np.full(20_000, 1e6, np.float32), 0, 1, dtype=np.float16), reaches="clip")


@pytest.mark.parametrize("odd", [0, 0.002, 0.7])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "minimum", "fmax", "fmin"])
def test_methods(name, odd, half, rng, same):
    ufunc, x = getattr(np, name), drawn(rng, (130, 301), half, odd)
    index = rng.integers(0, 130, 400)

    def at():
        result = x.copy()
        ufunc.at(result, index, x[index[::-1]])
        return result

    views = [
        x,
        x.T,
        x[:, ::2],
        x[::-1, ::-1],
        x.ravel(),
        x.ravel()[::3],
        x[:, :17],
        np.minimum(x, half.type(0)),
    ]
    same(
        *(partial(ufunc.reduce, view, axis) for view in views for axis in (0, -1)),
        *(partial(ufunc.accumulate, x, axis) for axis in (0, 1)),
        *(partial(ufunc.reduceat, x, [0, 3, 100], axis) for axis in (0, 1)),
        partial(ufunc.reduce, x, 1, where=x < 2, initial=1),
        at,
        reaches=name,
    )


def test_sums_keep_their_order(rng, same):
    """Values that cancel, so that the float32 roundings show in the result."""
    large = (rng.normal(size=50_000) * 10_000).astype(np.float16)
    small = (rng.normal(size=50_000) / 100).astype(np.float16)
    rows = [
        rng.permutation([*large[:n], *-large[:n], *small[: n + k]])
        for n in (5, 43, 99, 50_000)
        for k in range(8)
    ]
    same(*(row.sum for row in rows), np.full(40, -0.0, np.float16).sum, reaches="add")


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_first_extreme(name, half, rng, same):
    rows = [drawn(rng, count, half, odd) for count in (16, 64, 95, 1000, 100_000) for odd in (0, 1e-4, 0.1)]
    rows += [
        np.round(rng.normal(size=100_000)).astype(half),
        np.full(99, np.inf, half),
        np.full(99, -np.inf, half),
    ]
    rows += [np.array([-0.0, 0.0] * 50, half), np.arange(0x7C00, dtype=np.uint16).repeat(3).view(half)]
    matrix = drawn(rng, (100, 200), half)
    calls = [getattr(row, name) for row in rows] + [partial(getattr(matrix, name), axis) for axis in (0, 1)]
    same(*calls, reaches=name)


@pytest.mark.parametrize("place", [0, 700_000, -1])
def test_errors_on_any_thread_are_reported(place, half, same):
    x = np.ones(1 << 20, half)
    x[place] = 0
    with hc.options(threads=4):
        same(*[lambda: np.divide(half.type(1), x), lambda: x / half.type(2)] * 4, reaches="divide")


def test_python_threads_share_a_table(half, rng, same):
    rows = drawn(rng, (16, 50_000), half)

    def call():
        with ThreadPoolExecutor(4) as pool:
            return tuple(pool.map(np.errstate(all="ignore")(lambda row: np.rad2deg(row)), rows))

    same(call, reaches="rad2deg")
