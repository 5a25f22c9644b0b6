"""Draws of every function of ``hc.sparse``. Where torch has no half kernel, its float32 one stands in."""

from functools import partial

import halfcat as hc
from halfcat.bench.inputs import torch
from halfcat.bench.measure import Call, Case, Contest
from halfcat.bench.suites.sparse import agree, drawn
from halfcat.bench.suites.sweep.draws import Draw
from halfcat.bench.workloads import MB

_NAMES = ("coalesce", "add", "add to dense", "mul", "mul by a number", "sum", "index_select", "to_dense")


def operation(draw: Draw) -> Case:
    draw.backend, draw.nbytes = "torch", min(draw.nbytes, 16 * MB)
    name, rank, width = draw.choice(_NAMES), draw.randint(1, 3), draw.choice([1, draw.between(2, 512)])
    count, coalesced = max(draw.nbytes // (2 * width + 8 * rank), 2), name != "coalesce" and draw.chance(0.5)
    a, b = (drawn(draw.rng, count, rank, width, draw.choice([2, 2, 20])) for _ in range(2))
    b = torch.sparse_coo_tensor(b._indices() % a.shape[0], b._values(), a.shape, check_invariants=False)
    a, b = (a.coalesce(), b.coalesce()) if coalesced else (a, b)
    wide_a, wide_b, dim = a.float(), b.float(), draw.randrange(a.ndim)
    index = torch.tensor(draw.rng.integers(0, a.shape[dim], draw.between(1, a.shape[dim])))
    dense = b.to_dense() if name == "add to dense" else b
    # halfcat's results are always coalesced, so torch's are made so too.
    calls: dict[str, tuple[Call, Call]] = {
        "coalesce": (partial(hc.sparse.coalesce, a), lambda: a),
        "add": (partial(hc.sparse.add, a, b), partial(torch.add, wide_a, wide_b)),
        "add to dense": (partial(hc.sparse.add, dense, a), partial(torch.add, dense, a)),
        "mul": (partial(hc.sparse.mul, a, b), partial(torch.mul, wide_a, wide_b)),
        "mul by a number": (partial(hc.sparse.mul, a, 0.3), partial(torch.mul, a, 0.3)),
        "sum": (partial(hc.sparse.sum, a, dim), partial(torch.sparse.sum, wide_a, dim)),
        "index_select": (partial(hc.sparse.index_select, a, dim, index), partial(a.index_select, dim, index)),
        "to_dense": (partial(hc.sparse.to_dense, a), a.to_dense),
    }
    ours, theirs = calls[name]
    peer = (lambda: theirs().coalesce()) if theirs().is_sparse else theirs
    detail = f" on {dim}" if name in ("sum", "index_select") else ""
    described = f"{name}{detail}: {count} entries in {tuple(a.shape)}, {rank}-d, coalesced {coalesced}"
    return draw.case(described, Contest("torch", ours, {"torch": peer}, agree))
