"""The 10 nearest by cosine, for each of 100 queries, of a million float16 embeddings in eight .npy files."""

import json
import os

from whole_jobs import Job, Way, imports_done

ROWS, WIDTH, FILES, QUERIES, K = 1_000_000, 384, 8, 100, 10
#: Rows that an expert scores at once, so that they stay in the cache.
CHUNK = 2048


def prepare(folder, scale):
    import numpy as np

    import halfcat as hc

    rng = np.random.default_rng(0)
    sizes = {f"embeddings-{i}.npy": int(ROWS * scale) // FILES for i in range(FILES)}
    for name, rows in (sizes | {"queries.npy": QUERIES}).items():
        np.save(folder / name, hc.math.astype(rng.random((rows, WIDTH), np.float32) - 0.5, np.float16))


def paths(folder):
    return sorted(folder.glob("embeddings-*.npy"))


def in_float32(folder):
    import numpy as np

    imports_done()
    embeddings = np.concatenate([np.load(path) for path in paths(folder)], dtype=np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    scores = np.load(folder / "queries.npy").astype(np.float32) @ embeddings.T
    return np.sort(np.argpartition(scores, -K)[:, -K:]).tolist()


def in_chunks(folder, score):
    """A thread for each core scores chunks, and keeps only what beats a query's Kth best so far."""
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    shards = [np.asarray(np.load(path, "c")) for path in paths(folder)]
    starts, floor = np.cumsum([0, *map(len, shards)]), np.full(QUERIES, -np.inf, np.float32)

    def candidates(shard, start):
        found = []
        for first in range(0, len(shard), CHUNK):
            scores = score(shard[first : first + CHUNK])
            if not first:
                np.maximum(floor, np.partition(scores, -K, 0)[-K], out=floor)
            places = np.flatnonzero(scores >= floor)
            found.append((places % QUERIES, scores.take(places), places // QUERIES + start + first))
        return found

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = [part for parts in pool.map(candidates, shards, starts) for part in parts]
    queries, scores, rows = map(np.concatenate, zip(*found, strict=True))
    queries = queries.astype(np.int16)  # which NumPy sorts by radix
    groups = np.split(queries.argsort(stable=True), np.bincount(queries).cumsum()[:-1])
    return [sorted(rows[own[scores[own].argpartition(-K)[-K:]]].tolist()) for own in groups]


def with_torch(folder):
    import numpy as np
    import torch

    imports_done()
    torch.set_num_threads(1)
    queries = torch.from_numpy(np.load(folder / "queries.npy")).float()

    def score(chunk):
        wide = torch.from_numpy(chunk).float()
        return (wide @ queries.T).div_(torch.linalg.vector_norm(wide, dim=1, keepdim=True)).numpy()

    return in_chunks(folder, score)


def with_numkong(folder):
    import numkong
    import numpy as np

    imports_done()
    queries = numkong.dots_pack(np.load(folder / "queries.npy"), dtype="float16")
    return in_chunks(folder, lambda chunk: -np.asarray(numkong.angulars_packed(chunk, queries)))


def halfcat(folder):
    import numpy as np

    import halfcat as hc

    imports_done()
    shards, queries = hc.files.open(paths(folder)), np.load(folder / "queries.npy")
    return np.sort(hc.math.nearest(shards, queries, K).indices).tolist()


def agree(result, usual):
    """Rounding may swap a query's last neighbour for the next."""
    pairs = list(zip(json.loads(result), json.loads(usual), strict=True))
    return sum(len({*ours} & {*theirs}) for ours, theirs in pairs) >= K * QUERIES - 2


JOB = Job(
    "Embedding search",
    Way("NumPy, all in float32", in_float32),
    (
        Way("torch, in chunks on threads", with_torch),
        Way("NumKong, in chunks on threads", with_numkong, needs="numkong"),
    ),
    Way("`hc.files.open`, `hc.math.nearest`", halfcat),
    agree,
)
