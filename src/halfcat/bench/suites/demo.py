"""Two whole jobs on float16 files beside plain NumPy, then a few joins. It compiles few kernels."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import filled
from halfcat.bench.measure import Case, Contest, Settings, Target
from halfcat.bench.suites.search import WIDTH, K, job_contests

TARGETS = (
    Target("whole jobs, times faster", None, lambda row: row.group == "whole jobs"),
    Target("joins, times faster", None, lambda row: row.group == "joins"),
)
ROWS, QUICK_ROWS, BATCH, QUERIES = 200_000, 10_000, 256, 16


def _fit(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Linear regression by stochastic gradient descent."""
    weights = np.zeros(WIDTH, np.float32)
    for x, y in batches:
        weights -= (x @ weights - y) @ x * (0.3 / BATCH)
    return weights


def _epoch(features: Path, targets: Path) -> np.ndarray:
    fields = hc.files.open(features), hc.files.open(targets)
    return _fit(hc.Loader(fields, BATCH, shuffle=True, dtype=np.float32, to="numpy"))


def _numpy_epoch(features: Path, targets: Path) -> np.ndarray:
    x, y = np.load(features, mmap_mode="r"), np.load(targets)
    batches = np.split(np.random.default_rng().permutation(len(x)), range(BATCH, len(x), BATCH))
    return _fit((x[rows].astype(np.float32), y[rows]) for rows in batches)


def _join(name: str, function: str, arrays: list[np.ndarray], axis: int) -> Case:
    theirs = partial(np.concatenate if function == "cat" else np.stack, arrays, axis)
    contest = Contest("numpy", partial(getattr(hc, function), arrays, axis), {"numpy": theirs})
    return Case("joins", name, sum(x.nbytes for x in arrays), [contest])


def cases(settings: Settings) -> Iterator[Case]:
    rng, rows = np.random.default_rng(settings.seed or 0), QUICK_ROWS if settings.quick else ROWS
    x, queries = (rng.standard_normal((count, WIDTH), np.float32) for count in (rows, QUERIES))
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    with tempfile.TemporaryDirectory() as folder:
        features, targets = Path(folder, "features.npy"), Path(folder, "targets.npy")
        np.save(features, x.astype(np.float16))
        np.save(targets, x @ queries[0])
        ours, theirs = (partial(epoch, features, targets) for epoch in (_epoch, _numpy_epoch))
        fitted = Contest("numpy", ours, {"numpy": theirs}, partial(np.allclose, atol=0.01))
        yield Case("whole jobs", "train for a shuffled epoch", 2 * x.size, [fitted])
        searched = job_contests([features], queries)[:1]
        yield Case("whole jobs", f"find {K} nearest to {QUERIES} queries", 2 * x.size, searched)
    yield _join("16 of (64, 4096), dim 0", "cat", [filled((64, 4096), salt=i) for i in range(16)], 0)
    yield _join("26 of (8192, 16), dim 1", "cat", [filled((8192, 16), salt=i) for i in range(26)], 1)
    yield _join("3 of (1080, 1920), last dim", "stack", [filled((1080, 1920), salt=i) for i in range(3)], -1)
