"""Searching float16 embeddings by cosine similarity: the whole job, from files, and its products alone."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from os import cpu_count
from pathlib import Path
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import torch
from halfcat.bench.measure import Call, Case, Contest, Settings, Target, wall_clock

TARGETS = (
    Target("matrix times vector against float32", 1.8, lambda row: row.backend == "float32"),
    Target("matrix times vector against reading it", 0.8, lambda row: row.backend == "reading"),
    Target("the job against chunked NumPy", 6, lambda row: row.backend == "numpy"),
    Target("the job against torch or NumKong", 2, lambda row: row.backend == "fastest"),
)
ROWS, QUICK_ROWS, WIDTH, SHARDS, K = 500_000, 20_000, 384, 8, 10
#: Rows that the peers widen or multiply at once.
CHUNK = 4096


def _ours(paths: list[Path], queries: np.ndarray) -> np.ndarray:
    """Each job gives the best scores of each query, in order."""
    return hc.math.nearest(hc.files.open(paths), queries, K).values


def _chunks(paths: list[Path], rows: int = CHUNK) -> Iterator[np.ndarray]:
    for path in paths:
        shard = np.asarray(np.load(path, mmap_mode="c"))
        yield from (shard[first : first + rows] for first in range(0, len(shard), rows))


def _top(scores: np.ndarray) -> np.ndarray:
    k = min(K, scores.shape[1])
    return np.take_along_axis(scores, np.argpartition(scores, -k)[:, -k:], 1)


def _merged(parts: Any) -> np.ndarray:
    return -np.sort(-np.concatenate([*parts], 1))[:, :K]


def _numpy(paths: list[Path], queries: np.ndarray) -> np.ndarray:
    wide = (chunk.astype(np.float32) for chunk in _chunks(paths))
    return _merged(_top(queries @ x.T / np.sqrt(np.einsum("ij,ij->i", x, x))) for x in wide)


def _torch(paths: list[Path], queries: np.ndarray) -> np.ndarray:
    """Widened in chunks too, which is many times faster than torch's float16 product."""
    vectors, wide = torch.from_numpy(queries), (torch.from_numpy(chunk).float() for chunk in _chunks(paths))
    scores = ((vectors @ x.T).div_(torch.linalg.vector_norm(x, dim=1)) for x in wide)
    return _merged(part.topk(min(K, part.shape[1])).values.numpy() for part in scores)


def _numkong(paths: list[Path], queries: np.ndarray) -> np.ndarray:
    """Its calls release the GIL and use one thread each."""
    kong = import_module("numkong")
    packed = kong.dots_pack(queries.astype(np.float16), dtype="float16")

    def search(chunk: np.ndarray) -> np.ndarray:
        if len(queries) == 1:
            return _top(1 - np.asarray(kong.angular(chunk, queries[0].astype(np.float16)))[None])
        return _top(1 - np.asarray(kong.angulars_packed(chunk, packed)).T.copy())

    with ThreadPoolExecutor(cpu_count()) as pool:
        return _merged(pool.map(search, _chunks(paths)))


def _agree(ours: Any, theirs: Any) -> bool:
    return bool(np.allclose(ours, theirs, rtol=1e-3, atol=1e-3))


def job_contests(paths: list[Path], queries: np.ndarray) -> list[Contest]:
    ours, peers = partial(_ours, paths, queries), dict[str, Call]()
    if torch:
        peers["torch"] = partial(_torch, paths, queries)
    if find_spec("numkong"):
        peers["numkong"] = partial(_numkong, paths, queries)
    chunked = Contest("numpy", ours, {"numpy": partial(_numpy, paths, queries)}, _agree)
    return [chunked, Contest("fastest", ours, peers, _agree)] if peers else [chunked]


def _products(x: np.ndarray, vectors: np.ndarray) -> list[Contest]:
    ours = partial(hc.math.matmul, x, vectors)
    contests = [
        Contest("float32", ours, {"numpy": partial(np.matmul, x.astype(np.float32), vectors)}, _agree)
    ]
    if torch:  # whose integer maximum reads memory on all threads, and does next to nothing else
        reading = torch.from_numpy(x).view(torch.int32).amax
        contests.append(Contest("reading", ours, {"torch": reading}, lambda ours, theirs: True))
    return contests


def _after_a_pause(call: Call, repeats: int) -> float:
    """After a product the threads of BLAS spin for a tenth of a second, on cores that the next call needs."""
    time.sleep(0.12)
    return wall_clock(call, repeats)


def cases(settings: Settings) -> Iterator[Case]:
    rng, rows = np.random.default_rng(settings.seed or 0), QUICK_ROWS if settings.quick else ROWS
    x = np.resize(rng.normal(size=1_000_003).astype(np.float16), (rows, WIDTH))
    queries, group = rng.normal(size=(64, WIDTH)).astype(np.float32), f"{rows} x {WIDTH} float16"
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    clock = None if settings.quick else _after_a_pause
    yield Case(group, "times 1 vector", x.nbytes, _products(x, queries[0]), clock=clock)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{i}.npy") for i in range(SHARDS)]
        for path, shard in zip(paths, np.array_split(x, SHARDS), strict=True):
            np.save(path, shard)
        for count in (1, 64):
            contests = job_contests(paths, queries[:count])
            yield Case(group, f"top {K} for {count} queries", x.nbytes, contests, clock=clock)
