import numpy as np
import pytest
import torch
from support import FEW_SEEDS, as_numpy, assert_same, draw_shape, fenced

import halfcat as hc

from .reference import EVERY_PATTERN, assert_rounded, exact, in_backend, small_integers, spread_out, strided

pytestmark = pytest.mark.usefixtures("math_kernels")
ON_SLICES = ["index_select", "index_add", "index_fill"]
NAMES = [*ON_SLICES, "gather", "scatter", "scatter_add"]


def by_torch(name, *args, **keywords):
    """torch's answer in float64, where it scatters in order."""

    def wide(value):
        if not hasattr(value, "dtype"):
            return value
        return torch.from_numpy(as_numpy(value).copy() if "int" in str(value.dtype) else exact(value))

    return getattr(torch, name)(*map(wide, args), **keywords).numpy()


def draw_call(rng, backend, half, name, elements):
    shape = draw_shape(rng, int(rng.integers(1, 5)), elements)
    dim = int(rng.integers(-len(shape), len(shape)))
    moved = [
        size if name in ON_SLICES or rng.random() < 0.7 else int(rng.integers(1, size + 1)) for size in shape
    ]
    moved[dim] = int(rng.integers(1, shape[dim] * rng.choice([0.1, 1, 3]) + 2))
    low = -shape[dim] if name == "index_fill" else 0
    index = rng.integers(low, shape[dim], moved[dim] if name in ON_SLICES else moved)
    x, index = (
        spread_out(rng, backend, small_integers(rng, shape), half),
        spread_out(rng, backend, index, "int64"),
    )
    if name in ("index_select", "gather"):
        return x, dim, index
    if name == "index_fill" or (name == "scatter" and rng.random() < 0.3):
        return x, dim, index, 0.3
    spare = 0 if name == "index_add" else rng.integers(0, 2, len(shape))
    return x, dim, index, spread_out(rng, backend, small_integers(rng, np.add(moved, spare)), half)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_layouts(name, backend, half, seed):
    rng, function = np.random.default_rng([5, seed]), getattr(hc.math, name)
    for trial in range(60):
        args = draw_call(rng, backend, half, name, 150_000 if trial % 20 == 0 else 1500)
        keywords = {"alpha": -0.75} if name == "index_add" and trial % 2 else {}
        expected = by_torch(name, *args, **keywords)
        assert_rounded(function(*args, **keywords), expected, half)
        in_place = len(args) == 4 and trial % 3 > 0
        out = strided(rng, backend, exact(args[0]) if in_place else expected * 0, half, writable=True)
        assert function(out if in_place else args[0], *args[1:], out=out, **keywords) is out
        assert_rounded(out, expected, half)


@pytest.mark.parametrize("shape", [(5,), (200_000,), (5, 3), (5, 70), (5, 9000)])
def test_a_frequent_index_does_not_stall(backend, half, shape):
    count = 4096 if shape[-1] != 9000 else 512
    x, ones = (
        backend.array(np.zeros(shape), half),
        backend.broadcast(backend.array(1, half), (count, *shape[1:])),
    )
    index, expected = backend.array([2] * count, "int64"), np.zeros(shape)
    expected[2] = count
    assert_rounded(hc.math.index_add(x, 0, index, hc.math.add(ones, 0)), expected, half)
    everywhere = backend.broadcast(index.reshape(-1, *[1] * len(shape[1:])), ones.shape)
    assert_rounded(hc.math.scatter_add(x, 0, everywhere, ones), expected, half)


@pytest.mark.parametrize("size", [12, 300_000])
@pytest.mark.parametrize("accumulate", [False, True])
def test_put(backend, half, size, accumulate):
    rng = np.random.default_rng(6)
    for _ in range(6):
        x = strided(rng, backend, small_integers(rng, (3, size // 3)), half, writable=True)
        index = backend.array(rng.integers(-12, 12, (5, 8)), "int64")
        source = backend.array(small_integers(rng, 40), half)
        expected = by_torch("put", x, index, source, accumulate)
        assert_rounded(hc.math.put(x, index, source, accumulate), expected, half)
        assert hc.math.put(x, index, source, accumulate, out=x) is x
        assert_rounded(x, expected, half)


@pytest.mark.parametrize("order", ["rising", "shuffled", "repeated"])
def test_few_entries_among_many_places(backend, half, order):
    """Entries that share a place are summed before it is rounded, whether or not they are sorted."""
    rng = np.random.default_rng(12)
    for rows, places, count in ((1, 20_000, 1000), (3, 9000, 700), (1, 600_000, 40_000), (1, 600_000, 9000)):
        index = np.sort([rng.choice(places, count, replace=False) for _ in range(rows)])
        index = {"rising": index, "shuffled": rng.permuted(index, axis=1)}.get(
            order, index[:, ::-1] % 97 * 11
        )
        x, terms = (rng.normal(size=(rows, 2 * size)).astype(half) for size in (places // 2, count))
        expected = exact(x)
        np.add.at(expected, (np.arange(rows)[:, None], index), exact(terms[:, ::2]))
        x, index, terms = (
            in_backend(backend, x),
            backend.array(index, "int64"),
            in_backend(backend, terms)[:, ::2],
        )
        assert_rounded(hc.math.scatter_add(x, 1, index, terms), expected, half)
        assert_rounded(hc.math.scatter_add(x, 1, index, terms, out=x), expected, half)


@pytest.mark.parametrize("shape", [(900_001,), (70_001, 3), (2, 450_001)])
@pytest.mark.parametrize("share", [0.001, 0.05, 0.2, 1.5])
def test_many_places_are_added_up_by_buckets(shape, share):
    """On any number of threads, into a target that is reversed or has gaps, and with one crowded place."""
    rng, dim = np.random.default_rng(13), int(np.argmax(shape))
    moved = [round(size * share) if d == dim else size for d, size in enumerate(shape)]
    x, terms, index = (
        small_integers(rng, shape),
        small_integers(rng, moved),
        rng.integers(0, shape[dim], moved),
    )
    index[rng.random(moved) < 0.2] = shape[dim] - 1
    expected = torch.tensor(x).scatter_add(dim, torch.tensor(index), torch.tensor(terms)).half().numpy()
    index, terms = fenced(rng, index), fenced(rng, terms.astype("f2"))
    for threads, step in ((1, 1), (3, 1), (3, -1), (3, 2)):
        stored = fenced(rng, x.astype("f2").repeat(abs(step), -1)[..., :: np.sign(step)].copy())
        with hc.options(threads=threads):
            hc.math.scatter_add(stored[..., ::step], dim, index, terms, out=stored[..., ::step])
        assert np.array_equal(stored[..., ::step], expected)
        assert step != 2 or np.array_equal(stored[..., 1::2], x)
    index[-1] = -1
    with pytest.raises(IndexError, match="index -1"):
        hc.math.scatter_add(expected, dim, index, terms)


def test_short_inner_axes_around_long_ones(backend):
    """The blocks are cut from the long axes, and the short ones are walked first."""
    rng = np.random.default_rng(14)
    x, index = small_integers(rng, (3, 700, 9, 2, 3)), rng.integers(0, 9, (3, 700, 4, 2, 3))
    given, picks = backend.array(x), backend.array(index, "int64")
    assert_same(hc.math.gather(given, 2, picks), backend.array(np.take_along_axis(x, index, 2)))
    np.put_along_axis(x, index, 5, 2)
    assert_same(hc.math.scatter(given, 2, picks, 5), backend.array(x))


def test_values_that_only_move_or_stay_keep_their_bits(backend, half):
    x, order = (
        in_backend(backend, EVERY_PATTERN.view(half)),
        backend.array(np.arange(65536)[::-1].copy(), "int64"),
    )
    assert_same(hc.math.index_select(hc.math.gather(x, 0, order), 0, order), x)
    assert_same(hc.math.scatter_add(x, 0, order * 0, backend.array(np.zeros(65536), half)), x)


@pytest.mark.parametrize("name", ["scatter", "scatter_add", "index_add"])
def test_the_bits_do_not_depend_on_the_threads(name, backend):
    rng = np.random.default_rng(7)
    source = backend.array(rng.normal(size=(3000, 200)) * 2.0 ** rng.integers(0, 60, (3000, 200)), "bfloat16")
    index = backend.array(rng.integers(0, 9, 3000 if name == "index_add" else (3000, 200)), "int64")
    with hc.options(threads=1):
        alone = getattr(hc.math, name)(source[:9], 0, index, source)
    with hc.options(threads=3):
        assert_same(getattr(hc.math, name)(source[:9], 0, index, source), alone)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("wrong", [50, -51, 2**62, -(2**63)])
def test_an_index_out_of_range_is_named_and_nothing_is_written(name, backend, wrong):
    for cols in (1, 3, 64):
        x, out = backend.array(np.ones((50, cols))), backend.array(np.full((50, cols), 7))
        index = backend.array(np.zeros(50 if name in ON_SLICES else (50, cols)), "int64")
        index.reshape(-1)[-1] = wrong
        rest = () if name in ("index_select", "gather") else (3,) if name == "index_fill" else (x + x,)
        for target in (None, out, x):
            with pytest.raises(IndexError, match=f"index {wrong} is out of range for dim 0 of size 50"):
                getattr(hc.math, name)(x, 0, index, *rest, out=target)
        assert (exact(x) == 1).all() and (exact(out) == 7).all()


def test_only_index_fill_and_put_count_from_the_end(backend):
    x = backend.array([1, 2, 3])
    assert exact(hc.math.index_fill(x, 0, [-1], backend.array(9))).tolist() == [1, 2, 9]
    with pytest.raises(IndexError, match=r"index -1 .* from 0 to 2"):
        hc.math.index_select(x, 0, [-1])
    with pytest.raises(IndexError, match=r"index 3 .* from -3 to 2"):
        hc.math.put(x, [0, 3], x[:2], out=x)
    with pytest.raises(IndexError, match="no valid index"):
        hc.math.index_select(x[:0], 0, [0])


def test_axis_stands_for_dim(backend):
    x = backend.array([[1, 2], [3, 4]])
    assert exact(hc.math.index_select(x, [1], axis=1)).tolist() == [[2], [4]]
    assert exact(hc.math.scatter(x, index=[[1]], src=9, axis=0)).tolist() == [[1, 2], [9, 4]]
    with pytest.raises(TypeError, match="dim or axis"):
        hc.math.index_select(x, 1, [1], axis=1)


def test_any_integer_index_will_do(backend):
    x = backend.array([1, 2, 3])
    for index in ([2, 0], backend.array([2, 0], "int32"), backend.array([2, 0], "uint8")):
        assert exact(hc.math.index_select(x, 0, index)).tolist() == [3, 1]


def test_out_may_overlap_the_input_or_the_source(backend):
    x, order = backend.array(np.arange(100.0)), backend.array(np.arange(100)[::-1].copy(), "int64")
    assert exact(hc.math.index_select(x, 0, order, out=x)).tolist() == list(range(99, -1, -1))
    assert exact(hc.math.scatter(x, 0, order, x, out=x)).tolist() == list(range(100))
    assert exact(hc.math.index_add(x, 0, order, x, out=x)).tolist() == [99] * 100


def test_nonzero(backend, half):
    rng = np.random.default_rng(8)
    for trial in range(40):
        shape = draw_shape(rng, int(rng.integers(1, 5)), 300_000 if trial % 10 == 0 else 500)
        values = rng.choice([1, np.nan, -np.inf], shape) * 1.0
        values = np.where(
            rng.random(shape) < rng.choice([0, 0.01, 0.5, 1]), values, rng.choice([0.0, -0.0], shape)
        )
        x = spread_out(rng, backend, values, half)
        assert_same(as_numpy(hc.math.nonzero(x)), np.ascontiguousarray(np.argwhere(exact(x) != 0)))
    assert len(hc.math.nonzero(in_backend(backend, EVERY_PATTERN.view(half)))) == 65534


def test_errors_name_their_cause(backend):
    x, index = backend.array(np.ones((2, 3))), backend.array(np.zeros((2, 4)), "int64")
    with pytest.raises(hc.ShapeError, match="index has size 4 in dim 1, but at most 3"):
        hc.math.gather(x, 0, index)
    with pytest.raises(hc.ShapeError, match=r"that of the source is \(2, 3\)"):
        hc.math.scatter(x, 1, index, x)
    with pytest.raises(hc.ShapeError, match="index has rank 1, but rank 2"):
        hc.math.gather(x, 0, index[0])
    with pytest.raises(hc.ShapeError, match=r"source has shape \(2, 3\), but shape \(4, 3\)"):
        hc.math.index_add(x, 0, index[0], x)
    with pytest.raises(hc.ShapeError, match="a vector is needed"):
        hc.math.index_select(x, 0, index)
    with pytest.raises(hc.ShapeError, match="6 elements, but index has 8"):
        hc.math.put(x, index, x)
    with pytest.raises(hc.ShapeError, match="a number or rank 0"):
        hc.math.index_fill(x, 0, [0], x)
    with pytest.raises(hc.AxisError, match="dim 2"):
        hc.math.index_select(x, 2, index[0])
    with pytest.raises(TypeError, match="index has dtype"):
        hc.math.index_select(x, 0, x[0])
    with pytest.raises(TypeError, match="the source has dtype"):
        hc.math.scatter(x, 0, index[:, :3], backend.cast(x, "float32"))
