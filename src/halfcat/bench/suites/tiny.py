"""Joins of a few bytes. Run alone, this suite never loads the kernels; after another, it uses them."""

from collections.abc import Iterator

from halfcat.bench.inputs import BACKENDS, filled
from halfcat.bench.measure import Case, Settings, Target
from halfcat.bench.suites.joins import case_of, contest, hosted
from halfcat.bench.workloads import Work

TARGETS = (
    Target(
        "most µs over NumPy or torch",
        1,
        value=lambda row: 1e6 * (row.ours - min(row.peers.values())),
        combine=max,
        at_most=True,
    ),
)


def cases(settings: Settings) -> Iterator[Case]:
    for count, shape, dim, stack in (
        (2, (4,), 0, False),
        (3, (2, 8), 1, False),
        (8, (4, 4), 0, False),
        (2, (16,), 0, True),
    ):
        work = Work("stack" if stack else "cat", [filled(shape, salt=i) for i in range(count)], dim, stack)
        yield case_of("tiny", work, [contest(backend, work, hosted(backend, work)) for backend in BACKENDS])
