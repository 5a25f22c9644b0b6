"""``cat`` and ``stack`` against each host's own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import HOSTS, dtype_in, filled, in_host, torch
from halfcat.bench.measure import Call, Case, Contest, Settings, Target
from halfcat.bench.workloads import MB, Work, workloads

TARGETS = (
    Target("torch inputs against torch", 4, lambda row: row.host == "torch"),
    Target("NumPy inputs against NumPy", 4, lambda row: row.host == "numpy"),
    Target("against the faster host", 2, value=lambda row: row.fastest_host / row.ours),
    Target("many small inputs, torch", 2, lambda row: (row.group, row.host) == ("many small", "torch")),
    Target("many small inputs, NumPy", 5, lambda row: (row.group, row.host) == ("many small", "numpy")),
    Target("worst case", 0.9, combine=min),
    Target(
        "share of the copy limit, contiguous from 4 MB",
        0.85,
        lambda row: row.group in ("long runs", "large") and row.nbytes >= 4 * MB,
        lambda row: (row.limit or 0) / row.ours,
    ),
)


def host_join(host: str, stack: bool) -> Any:
    return ((torch.cat, torch.stack) if host == "torch" else (np.concatenate, np.stack))[stack]


def contest(host: str, work: Work, inputs: list[Any]) -> Contest:
    ours, theirs = hc.stack if work.stack else hc.cat, host_join(host, work.stack)
    if work.dtype is None:
        return Contest(host, partial(ours, inputs, work.dim), {host: partial(theirs, inputs, work.dim)})
    dtype = dtype_in(host, work.dtype)
    cast = partial(ours, inputs, work.dim, dtype=dtype)
    if host == "numpy":
        return Contest(host, cast, {host: partial(theirs, inputs, work.dim, dtype=dtype)})
    shape = cast().shape
    peers: dict[str, Call] = {
        "torch, then to": lambda: theirs(inputs, work.dim).to(dtype),
        "torch, casting out": lambda: theirs(inputs, work.dim, out=torch.empty(shape, dtype=dtype)),
    }
    return Contest(host, cast, peers)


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


def hosted(host: str, work: Work) -> list[Any]:
    return [in_host(host, array) for array in work.inputs]


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings):
        case = case_of(regime, work, [contest(host, work, hosted(host, work)) for host in HOSTS])
        case.limits = plain_copies(case.nbytes)
        yield case
