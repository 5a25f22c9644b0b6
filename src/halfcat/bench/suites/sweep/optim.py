"""Draws of a step of ``hc.optim``. torch's half steps are wrong, so its float32 ones stand in."""

from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import in_backend, torch
from halfcat.bench.measure import Case, Contest
from halfcat.bench.suites.math import close
from halfcat.bench.suites.sweep.draws import ROW_MAJOR, Draw
from halfcat.bench.workloads import MB

_RULES: list[tuple[str, dict[str, Any]]] = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("Adagrad", {"lr": 1.0}),
    ("SparseAdam", {"lr": 1.0}),
]


def _stepped(optimizer: Any, weights: list[Any], grads: list[Any]) -> Any:
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    optimizer.step()
    return weights[-1].detach()


def step(draw: Draw) -> Case:
    draw.backend, draw.nbytes = "torch", min(draw.nbytes, 64 * MB)
    (name, options), dtype = draw.choice(_RULES), draw.choice(["float16", "bfloat16", "float32"])
    tables, cols, is_sparse = draw.choice([1, draw.between(2, 30)]), draw.between(1, 1024), draw.chance(0.75)
    rows = max(draw.nbytes // (2 * tables * cols), 2)
    count = max(round(rows * 2 ** draw.uniform(-8, 1)), 1) if is_sparse else rows
    weights, grads = [], []
    for salt in range(tables):
        weights.append(draw.filled([rows, cols], ROW_MAJOR, dtype, salt).div_(64))
        grad = draw.filled([count, cols], ROW_MAJOR, dtype, salt + 1).div_(256)
        if is_sparse:
            places = in_backend("torch", draw.rng.integers(0, rows, (1, count), np.int64))
            grad = torch.sparse_coo_tensor(places, grad, (rows, cols), check_invariants=False)
        grads.append(grad)
    wide = [weight.to(torch.float32, copy=True) for weight in weights]
    theirs = "Adam" if name == "SparseAdam" and not is_sparse else name
    ours = partial(_stepped, getattr(hc.optim, name)(weights, **options), weights, grads)
    peer = partial(_stepped, getattr(torch.optim, theirs)(wide, **options), wide, [x.float() for x in grads])
    gradient = f"{count} rows" if is_sparse else "dense"
    described = f"{name}{' with momentum' * ('momentum' in options)}, {gradient}: {tables} of {rows, cols}"
    return draw.case(f"{described} {dtype}", Contest("torch", ours, {"torch": peer}, close))
