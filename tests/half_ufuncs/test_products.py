"""Products of small integers are exact in any order, so their bits must match NumPy's."""

from functools import partial

import numpy as np
import pytest


def integers(rng, *shape, half=np.float16):
    return rng.integers(-3, 4, shape).astype(half)


def layouts(x):
    return [x, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2], x[::-1].copy()[::-1]]


@pytest.mark.parametrize(
    "shape",
    [
        *[(33, 50, 21), (1, 100, 70), (70, 100, 1), (1, 2500, 1), (40, 1, 40), (4, 4, 4), (700, 5, 1)],
        *[(1030, 7, 3), (3, 7, 1030), (3, 2100, 5), (1025, 2, 1025), (2, 1030, 1030), (3000, 100, 1)],
        *[(40_000, 5, 3), (1, 600, 1100)],
    ],
    ids=str,
)
def test_matmul(shape, rng, same):
    rows, depth, cols = shape
    a, b = integers(rng, rows, depth), integers(rng, depth, cols)
    calls = [partial(np.matmul, x, y) for x, y in zip(layouts(a), layouts(b)[::-1], strict=True)]
    calls += [
        partial(np.matmul, a, np.asfortranarray(b)),
        partial(np.matmul, np.broadcast_to(a[0], a.shape), b),
    ]
    calls += [lambda i=i: np.matmul(a, b, out=layouts(np.ones((rows, cols), a.dtype))[i]) for i in range(4)]
    same(*calls, reaches="matmul")


def test_batches_vectors_and_nothing(rng, same):
    a, b = integers(rng, 5, 1, 9, 40), integers(rng, 3, 40, 11)

    def in_place():
        x = a[0, 0].copy()
        x @= np.ones((40, 40), x.dtype)
        return x

    same(
        *(lambda: a @ b, lambda: a @ b[0], lambda: a @ b[0, :, 0], lambda: a[0, 0, 0] @ b, in_place),
        *(lambda: a[..., :0] @ b[:, :0], lambda: a[:0] @ b, lambda: a[..., :0, :] @ b),
        reaches="matmul",
    )


@pytest.mark.parametrize("name", ["vecdot", "matvec", "vecmat"])
def test_other_gufuncs(name, rng, same):
    if not hasattr(np, name):
        pytest.skip("new in NumPy 2.2")
    matrices, vectors = integers(rng, 3, 600, 600), integers(rng, 3, 600)
    pairs = zip(layouts(matrices), layouts(vectors[:, None] if name == "vecdot" else vectors), strict=True)
    same(
        *(partial(getattr(np, name), *pair[:: -1 if name == "vecmat" else 1]) for pair in pairs), reaches=name
    )


def test_dot(half, rng, same):
    a, b = integers(rng, 2, 7, 1100, half=half)
    calls = [partial(np.dot, a[0, :count], b[0, :count]) for count in (0, 3, 16, 64, 65, 1100)]
    same(*calls, lambda: a.dot(b.T), lambda: a.dot(b.T.copy()), lambda: np.vdot(a, b[::-1]), reaches="dot")


@pytest.mark.parametrize("cols", [1, 20])
@pytest.mark.parametrize(
    ("x", "y"),
    [(300, 300), (1e-5, 1e-3), (np.inf, 0), (np.inf, 1), (np.nan, 1), (-0.0, 1), (1, -np.inf)],
    ids=str,
)
def test_errors_and_special_values(x, y, cols, same):
    a, b = np.full((21, 40), -0.0, np.float16), np.ones((cols, 40), np.float16).T
    a[-1, -1], b[-1, -1] = x, y
    same(lambda: a @ b, lambda: a[-1] @ np.tile(b, 45), reaches="matmul")


@pytest.mark.parametrize("cols", [1, 30])
def test_sums_are_as_accurate_as_numpys(cols, rng, on_and_off):
    a, b = rng.normal(size=(50, 3000)).astype(np.float16), rng.normal(size=(3000, cols)).astype(np.float16)
    [(([on], _), ([off], _))] = on_and_off(lambda: a @ b, reaches="matmul")
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert (abs(on - exact) <= abs(np.spacing(on)) / 2 + 1e-3).all()
    assert (on == off).mean() > 0.9
