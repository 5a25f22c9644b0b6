"""``nearest`` against float64, on data that is hard for its screen."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import SEEDS

import halfcat as hc
from halfcat.math import neighbors
from halfcat.ops import nearest as operation

METRICS = ("cosine", "dot", "euclidean")
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}


def expected(rows, queries, k, metric):
    with np.errstate(all="ignore"):
        x, y = rows.astype(np.float64), queries.astype(np.float64)
        if metric == "cosine":
            x, y = (v / np.where(n := np.linalg.norm(v, axis=1, keepdims=True), n, 1) for v in (x, y))
        costs = [np.linalg.norm(x - q, axis=1) if metric == "euclidean" else -(x * q).sum(1) for q in y]
        costs = np.array(costs, np.float32)
    indices = np.argsort(costs, stable=True)[:, :k]
    return np.take_along_axis(costs, indices, 1) * (1 if metric == "euclidean" else -1), indices


def check(rows, queries, k, metric, given=None):
    values, indices = hc.math.nearest(rows if given is None else given, queries, k, metric=metric)
    right_values, right_indices = expected(rows, queries, k, metric)
    assert values.dtype == np.float32 and indices.dtype == np.int64
    np.testing.assert_array_equal(indices, right_indices)
    np.testing.assert_allclose(values, right_values, rtol=2e-7, atol=1e-12)


@pytest.fixture(params=["planned", "bytes"])
def screen(request, monkeypatch):
    """On the kernels: as usual, or with bytes from the first rows on, where the CPU has them."""
    monkeypatch.setattr(neighbors, "_search_by_library", lambda *_: pytest.fail("it went to the library"))
    if request.param == "bytes":
        monkeypatch.setattr(operation, "ROWS_BEFORE_BYTES", 8)
        monkeypatch.setattr(operation, "PASSING_SHARE", 1)


def draw(rng, count, length, style):
    x = rng.standard_normal((count, length))
    if style == "offset":  # all alike, as some models' embeddings are
        return x / 20 + np.sin(np.arange(length))
    if style == "outlier":
        return x + 40 * (np.arange(length) == 0)
    if style == "scales":
        return x * 2.0 ** rng.integers(-12, 8, (count, 1))
    if style == "halfway":  # where the errors of rounding to bytes all point one way
        return np.where(np.arange(length), rng.integers(0, 3, x.shape) + 0.49, 127)
    return x


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("style", ["normal", "offset", "outlier", "scales", "halfway"])
def test_random_searches(seed, style, screen):
    rng = np.random.default_rng([seed, *style.encode()])
    for metric in METRICS:
        count, length, queries = (int(2 ** rng.uniform(*powers)) for powers in ((3, 12), (1, 8), (0, 6.5)))
        dtype = DTYPES[rng.choice(list(DTYPES))]
        rows, k = draw(rng, count, length, style).astype(dtype), int(count ** rng.uniform(0, 0.6))
        given = hc.Shards(np.split(rows, np.sort(rng.integers(count, size=rng.integers(3)))))
        check(rows, draw(rng, queries, length, style).astype(np.float32), k, metric, given)


@pytest.mark.parametrize("metric", METRICS)
def test_the_screen_rules_out_most_pairs_on_any_number_of_threads(metric, screen, monkeypatch):
    rng, scored, attempt = np.random.default_rng(0), [], operation.attempt

    def counting(*arguments):
        result = attempt(*arguments)
        scored.append(operation.Search.from_address(arguments[3][1]).scored[0])
        return result

    monkeypatch.setattr(operation, "attempt", counting)
    rows, queries = (draw(rng, count, 72, "normal").astype(np.float16) for count in (20_000, 50))
    for threads in (1, 4):
        with hc.options(threads=threads):
            check(rows, queries, 5, metric)
    assert 0 < sum(scored) < 2 * 20_000 * 50 / 50


@pytest.mark.parametrize("metric", METRICS)
def test_zeros_nan_ties_and_extremes(metric, screen):
    rng = np.random.default_rng(1)
    rows, queries = (draw(rng, count, 33, "normal").astype(ml_dtypes.bfloat16) for count in (400, 6))
    for x, places in ((rows, (290, 3, 310, 320)), (queries, (0, 1, 2, 3))):
        for place, factor in zip(places, (0, np.nan, 1e30, 1e-30), strict=True):
            x[place] = x[place].astype(np.float32) * factor
    rows[[7, 399]] = queries[4]
    rows[350, 5] = np.inf
    for k in (3, 400):
        check(rows, queries, k, metric)


def test_any_strides(screen):
    rng = np.random.default_rng(2)
    x, queries = draw(rng, 300, 80, "normal").astype(np.float16), draw(rng, 40, 6, "normal").T
    for rows in (x[::-1, :40], x[:, ::2], np.asfortranarray(x[:, 40:]), np.broadcast_to(x[0, :40], (99, 40))):
        check(rows, queries, 4, "cosine")


@pytest.mark.parametrize("metric", METRICS)
def test_the_library_gives_the_same_in_blocks(metric, without_kernels, monkeypatch):
    without_kernels()
    monkeypatch.setattr(neighbors, "BLOCK", 1000)
    monkeypatch.setattr(neighbors, "QUERIES_AT_ONCE", 5)
    rng = np.random.default_rng(3)
    rows, queries = (draw(rng, count, 20, "normal").astype(np.float16) for count in (500, 7))
    rows[[3, 400]], rows[8], rows[9] = rows[100], np.nan, 0
    check(rows, queries, 60, metric, hc.Shards([rows[:2], rows[2:2], rows[2:]]))
    check(rows.astype(np.float64), queries, 500, metric)


def test_the_other_byte_order():
    rows = draw(np.random.default_rng(4), 50, 20, "normal").astype(">f2")
    check(rows, rows[:3], 2, "dot")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tensors_and_the_shapes_of_queries(dtype):
    rows = torch.randn(300, 16, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    with torch.autocast("cpu"):
        values, indices = hc.math.nearest(rows, rows[:6].view(2, 3, 16), 2)
    assert indices[..., 0].tolist() == [[0, 1, 2], [3, 4, 5]] and values[..., 0].eq(1).all()
    assert values.dtype == torch.float32 and not values.requires_grad
    assert hc.math.nearest(rows, rows[9], 1, metric="euclidean").indices.tolist() == [9]
    assert hc.math.nearest(rows, rows[:0], 4).values.shape == (0, 4)
    assert hc.math.nearest(rows[:0], rows, 0).indices.shape == (300, 0)
    assert hc.math.nearest(rows.to("meta"), rows[:5].to("meta"), 3).indices.shape == (5, 3)
    compiled = torch.compile(lambda x: hc.math.nearest(x, x[:2], 1).indices + 1, backend="eager")
    assert compiled(rows).tolist() == [[1], [2]]


def test_errors():
    x = np.ones((5, 3), np.float16)
    for arguments, options, error, words in (
        ((x, x[:, :2], 1), {}, hc.ShapeError, r"\(5, 3\) and the queries \(5, 2\)"),
        ((x[0], x[0], 1), {}, hc.ShapeError, "a matrix with columns is needed"),
        ((x, x, 6), {}, hc.ShapeError, "k is 6, but the input has 5 rows"),
        ((x, x, 1), {"metric": "l2"}, ValueError, "'euclidean'"),
        ((x.astype(int), x, 1), {}, TypeError, "int64"),
        ((x, x * 1j, 1), {}, TypeError, "complex"),
        ((x, torch.ones(3), 1), {}, TypeError, "queries is a torch tensor"),
    ):
        with pytest.raises(error, match=words):
            hc.math.nearest(*arguments, **options)
