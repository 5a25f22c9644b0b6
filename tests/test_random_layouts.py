"""Seeded differential tests against the backends."""

import numpy as np
import pytest
from support import (
    CASTABLE,
    DTYPES,
    SEEDS,
    as_numpy,
    assert_same,
    dense,
    draw_cast,
    draw_layout,
    draw_shape,
    laid_out,
)

import halfcat as hc

pytestmark = [
    pytest.mark.parametrize("seed", SEEDS),
    pytest.mark.usefixtures("kernels_only"),
    pytest.mark.filterwarnings("ignore:.*encountered in cast"),
]
DRAWS = 25


def draw_join(rng, backend, dtypes):
    """Returns the inputs, the axis, and whether they are stacked."""
    stack, count = rng.random() < 0.4, int(rng.choice([1, 2, 2, 3, 4, 7, 20, 150]))
    rank = int(rng.integers(1 - stack, 7))
    shape = draw_shape(rng, rank, int(rng.choice([100, 10_000, 600_000])) // count)
    dim = int(rng.choice([-1, rng.integers(-rank - stack, rank + stack)]))
    alike, ragged = rng.random() < 0.5, not stack and rng.random() < 0.6
    layout, longest, inputs = draw_layout(rng, backend, rank), 0 if stack else shape[dim], []
    for i in range(count):
        if ragged and i:
            shape[dim] = int(rng.integers(rank == 1, longest + 2))
        layout = layout if alike else draw_layout(rng, backend, rank)
        inputs.append(laid_out(rng, backend, shape, str(rng.choice(dtypes)), layout)[0])
    return inputs, dim, stack


def joins(backend, stack):
    return (hc.stack, backend.stack) if stack else (hc.cat, backend.cat)


def test_joins_match_the_backend(backend, seed):
    rng = np.random.default_rng([1, seed])
    for _ in range(DRAWS):
        inputs, dim, stack = draw_join(rng, backend, [rng.choice(DTYPES)])
        ours, theirs = joins(backend, stack)
        with hc.options(threads=int(rng.integers(1, 5))):
            assert_same(ours(inputs, dim), theirs(inputs, dim))


def test_casts_match_the_backend(backend, seed):
    rng = np.random.default_rng([2, seed])
    for _ in range(DRAWS):
        sources = rng.choice(CASTABLE, 2)
        if backend.name == "numpy" and not np.can_cast("bfloat16", "float16", "same_kind"):
            sources[sources == "bfloat16"] = "float32"
        inputs, dim, stack = draw_join(rng, backend, sources)
        ours, theirs = joins(backend, stack)
        assert_same(ours(inputs, dim), theirs(inputs, dim), any_nan=backend.name == "torch")
        target = str(rng.choice(CASTABLE[1:]))
        got = ours(inputs, dim, dtype=backend.dtype(target))
        expected = theirs([backend.cast(x, target) for x in inputs], dim)
        assert got.dtype == expected.dtype
        assert_same(as_numpy(got), as_numpy(expected), any_nan=backend.name == "torch")


def test_wide_casts_match_the_backend(backend, seed):
    rng = np.random.default_rng([5, seed])
    for _ in range(DRAWS):
        source, target = rng.choice(
            [("float64", "float16"), ("float16", "float64"), ("int32", "int64")]
        ).tolist()
        inputs, dim, stack = draw_join(rng, backend, [source])
        ours, theirs = joins(backend, stack)
        got, expected = (
            ours(inputs, dim, dtype=backend.dtype(target)),
            backend.cast(theirs(inputs, dim), target),
        )
        assert_same(as_numpy(got), as_numpy(expected), any_nan=backend.name == "torch")


def test_flattened_joins_match_the_backend(backend, seed):
    rng = np.random.default_rng([6, seed])
    for _ in range(DRAWS):
        shapes = [draw_shape(rng, int(rng.integers(5)), 5000) for _ in range(rng.integers(1, 9))]
        dtype = str(rng.choice(DTYPES))
        inputs = [dense(rng, backend, shape, dtype) for shape in [*shapes, (0, 3)]]
        assert_same(hc.cat(inputs, None), backend.cat([x.reshape(-1) for x in inputs]))


def twin_outs(rng, backend, shape, dtype):
    """Two equal views with guard elements around and between theirs, each with its base."""
    layout, seed = draw_layout(rng, backend, len(shape), writable=True), rng.integers(1 << 30)
    layout[2][:1] += 1
    return [laid_out(np.random.default_rng(seed), backend, shape, dtype, layout) for _ in range(2)]


def test_out_is_filled_and_nothing_around_it(backend, seed):
    rng = np.random.default_rng([3, seed])
    for _ in range(DRAWS):
        source = str(rng.choice(DTYPES))
        target = draw_cast(rng, source) if source in CASTABLE and rng.random() < 0.4 else source
        inputs, dim, stack = draw_join(rng, backend, [source])
        ours, theirs = joins(backend, stack)
        expected = backend.cast(theirs(inputs, dim), target)
        (out, base), (twin, twin_base) = twin_outs(rng, backend, list(expected.shape), target)
        twin[...] = expected
        assert ours(inputs, dim, out=out) is out
        assert_same(base, twin_base, any_nan=source != target)


def test_cuts_are_contiguous_copies_of_the_views(backend, seed):
    rng = np.random.default_rng([4, seed])
    for _ in range(DRAWS):
        rank, dtype = int(rng.integers(1, 7)), str(rng.choice(DTYPES))
        shape = draw_shape(rng, rank, int(rng.choice([100, 10_000, 600_000])))
        x, _ = laid_out(rng, backend, shape, dtype, draw_layout(rng, backend, rank))
        dim = int(rng.choice([rank - 1, rng.integers(rank)]))
        reference = as_numpy(x)
        if rng.random() < 0.5 and shape[dim] < 300:
            expected = [reference.take([i], dim).squeeze(dim) for i in range(shape[dim])]
            cut, arguments = hc.unstack, (x, dim)
        else:
            points = np.sort(rng.integers(0, shape[dim] + 1, rng.choice([0, 1, 2, 5, 40])))
            expected = np.split(reference, points, dim)
            cut, arguments = hc.split, (x, [part.shape[dim] for part in expected], dim)
        pieces = cut(*arguments)
        assert type(pieces) is tuple
        for piece, part in zip(pieces, expected, strict=True):
            assert type(piece) is type(x)
            assert piece.is_contiguous() if backend.name == "torch" else piece.flags.c_contiguous
            assert_same(as_numpy(piece), as_numpy(part))

        twins = [twin_outs(rng, backend, list(piece.shape), dtype) for piece in pieces]
        cut(*arguments, out=[out for (out, _), _ in twins])
        for piece, ((_, base), (twin, twin_base)) in zip(pieces, twins, strict=True):
            twin[...] = piece
            assert_same(base, twin_base)
