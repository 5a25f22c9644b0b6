"""The joins with ``out=`` on both sides, which takes allocation and page faults out of the comparison."""

from collections.abc import Iterator
from functools import partial

from halfcat.bench.inputs import HOSTS
from halfcat.bench.measure import Case, Contest, Settings, Target
from halfcat.bench.suites.joins import case_of, contest, host_join, hosted
from halfcat.bench.workloads import workloads
from halfcat.joins import cat, stack

TARGETS = (
    Target("torch inputs against torch", 1, lambda row: row.host == "torch"),
    Target("NumPy inputs against NumPy", 1, lambda row: row.host == "numpy"),
    Target("worst case", 0.9, combine=min),
)


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings):
        contests = []
        for host in HOSTS:
            inputs = hosted(host, work)
            allocate = next(iter(contest(host, work, inputs).peers.values()))
            outs = allocate(), allocate()
            outs[0][...] = 0
            ours = partial(stack if work.stack else cat, inputs, work.dim, out=outs[0])
            theirs = partial(host_join(host, work.stack), inputs, work.dim, out=outs[1])
            contests.append(Contest(host, ours, {f"{host}, out": theirs}))
        yield case_of(regime, work, contests)
