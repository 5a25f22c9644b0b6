"""``cat`` and ``stack`` against each backend's own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import BACKENDS, dtype_in, filled, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest, Settings, Target
from halfcat.bench.workloads import MB, Work, workloads

TARGETS = (
    Target("torch inputs against torch", 5, lambda row: row.backend == "torch"),
    Target("NumPy inputs against NumPy", 7, lambda row: row.backend == "numpy"),
    Target("against the faster library", 2, value=lambda row: row.fastest_backend / row.ours),
    Target("many small inputs, torch", 2, lambda row: (row.group, row.backend) == ("many small", "torch")),
    Target("many small inputs, NumPy", 5, lambda row: (row.group, row.backend) == ("many small", "numpy")),
    Target("worst case", 0.9, combine=min),
    Target(
        "share of the copy limit, contiguous from 4 MB",
        0.85,
        lambda row: row.group in ("long runs", "large") and row.nbytes >= 4 * MB,
        lambda row: (row.limit or 0) / row.ours,
    ),
)


def backend_join(backend: str, stack: bool) -> Any:
    return ((torch.cat, torch.stack) if backend == "torch" else (np.concatenate, np.stack))[stack]


def contest(backend: str, work: Work, inputs: list[Any]) -> Contest:
    ours, theirs = hc.stack if work.stack else hc.cat, backend_join(backend, work.stack)
    if work.dtype is None:
        return Contest(backend, partial(ours, inputs, work.dim), {backend: partial(theirs, inputs, work.dim)})
    dtype = dtype_in(backend, work.dtype)
    cast = partial(ours, inputs, work.dim, dtype=dtype)
    if backend == "numpy":
        return Contest(backend, cast, {backend: partial(theirs, inputs, work.dim, dtype=dtype)})
    shape = cast().shape
    peers: dict[str, Call] = {
        "torch, then to": lambda: theirs(inputs, work.dim).to(dtype),
        "torch, casting out": lambda: theirs(inputs, work.dim, out=torch.empty(shape, dtype=dtype)),
    }
    return Contest(backend, cast, peers)


def plain_copies(nbytes: int) -> list[Call]:
    """One contiguous copy between arrays that exist already, by each library."""
    source, target = filled((nbytes,), "uint8"), filled((nbytes,), "uint8")
    copies: list[Call] = [partial(np.copyto, target, source), partial(hc.cat, [source], out=target)]
    if torch:
        copies.append(partial(torch.from_numpy(target).copy_, torch.from_numpy(source)))
    return copies


def case_of(regime: str, work: Work, contests: list[Contest]) -> Case:
    nbytes = sum(x.size for x in work.inputs) * (2 if work.dtype else max(x.itemsize for x in work.inputs))
    return Case(regime, f"{work.name}: {len(work.inputs)} of {work.inputs[0].shape}", nbytes, contests)


def hosted(backend: str, work: Work) -> list[Any]:
    return [in_backend(backend, array) for array in work.inputs]


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings):
        case = case_of(regime, work, [contest(backend, work, hosted(backend, work)) for backend in BACKENDS])
        case.limits = plain_copies(case.nbytes)
        yield case
