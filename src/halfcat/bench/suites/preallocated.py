"""The joins with ``out=`` on both sides, which takes allocation and page faults out of the comparison."""

from collections.abc import Iterator
from functools import partial

from halfcat.bench.inputs import BACKENDS
from halfcat.bench.measure import Case, Contest, Settings, Target
from halfcat.bench.suites.joins import backend_join, case_of, contest, hosted
from halfcat.bench.workloads import workloads
from halfcat.joins import cat, stack

TARGETS = (
    Target("torch inputs against torch", 1, lambda row: row.backend == "torch"),
    Target("NumPy inputs against NumPy", 1, lambda row: row.backend == "numpy"),
    Target("worst case", 0.9, combine=min),
)


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings):
        contests = []
        for backend in BACKENDS:
            inputs = hosted(backend, work)
            allocate = next(iter(contest(backend, work, inputs).peers.values()))
            outs = allocate(), allocate()
            outs[0][...] = 0
            ours = partial(stack if work.stack else cat, inputs, work.dim, out=outs[0])
            theirs = partial(backend_join(backend, work.stack), inputs, work.dim, out=outs[1])
            contests.append(Contest(backend, ours, {f"{backend}, out": theirs}))
        yield case_of(regime, work, contests)
