"""``split`` and ``unstack`` against the fastest way that each backend has to make the same copies."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import BACKENDS, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest, Settings, Target
from halfcat.bench.suites.joins import backend_join, case_of
from halfcat.bench.workloads import workloads

TARGETS = (
    Target("torch inputs against torch", 3, lambda row: row.backend == "torch"),
    Target("NumPy inputs against NumPy", 3, lambda row: row.backend == "numpy"),
    Target("worst case", 0.9, combine=min),
)
_GROUPS = {
    "narrow": "narrow",
    "interleaved": "de-interleaving",
    "many small": "many pieces",
    "large": "large",
}


def numpy_views(x: np.ndarray, dim: int, sizes: list[int] | None) -> Call:
    """A call that gives the pieces as views. Their slices are made beforehand."""
    if sizes is None:
        return partial(np.moveaxis, x, dim, 0)
    parts = [(*[slice(None)] * dim, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]
    return partial(map, x.__getitem__, parts)


def contest(backend: str, x: Any, dim: int, sizes: list[int] | None) -> Contest:
    ours = partial(hc.unstack, x, dim) if sizes is None else partial(hc.split, x, sizes, dim)
    peers: dict[str, Any]
    if backend == "torch":
        fused, views = (
            (torch.unbind_copy, torch.unbind) if sizes is None else (torch.split_with_sizes_copy, torch.split)
        )
        arguments = ours.args
        peers = {
            f"torch {fused.__name__}": partial(fused, *arguments),
            "torch views, cloned": lambda: [
                view.clone(memory_format=torch.contiguous_format) for view in views(*arguments)
            ],
        }
    else:
        views = numpy_views(x, dim, sizes)
        peers = {"numpy views, copied": lambda: [view.copy() for view in views()]}
    return Contest(backend, ours, peers)


def cases(settings: Settings) -> Iterator[Case]:
    """Each undoes one of the joins."""
    for regime, work in workloads(settings, tuple(_GROUPS)):
        whole = backend_join("numpy", work.stack)(work.inputs, work.dim)
        sizes = None if work.stack else [piece.shape[work.dim] for piece in work.inputs]
        contests = [
            contest(backend, in_backend(backend, whole), work.dim % whole.ndim, sizes) for backend in BACKENDS
        ]
        yield case_of(_GROUPS[regime], work, contests)
