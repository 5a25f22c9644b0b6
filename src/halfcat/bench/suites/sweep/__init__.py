"""Calls of every function in memory, drawn at random from no model at all, to find slow corners."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from halfcat.bench.inputs import BACKENDS
from halfcat.bench.measure import WORST_CASE, Case, Settings, Target
from halfcat.bench.suites.sweep import batches, copies, math, optim, rows, sparse
from halfcat.bench.suites.sweep.draws import Draw

#: For each family of functions: what draws a case of it, and its weight.
FAMILIES = {
    "joins": (copies.join, 28),
    "cuts": (copies.cut, 13),
    "contiguous": (copies.copy, 5),
    "take": (rows.taken, 5),
    "Loader": (rows.loaded, 4),
    "pad_stack": (batches.padded, 5),
    "collate": (batches.collated, 5),
    "Buffer": (batches.appended, 3),
    "elementwise": (math.elementwise, 13),
    "reductions": (math.reduction, 10),
    "searching": (math.searching, 5),
    "indexing": (math.indexing, 12),
    "sparse": (sparse.operation, 6),
    "optim": (optim.step, 4),
}
NEED_TORCH = ("Loader", "collate", "sparse", "optim")
#: Cases for each unit of weight.
CASES, QUICK_CASES = 6, 0.6
SECONDS = 0.1
PEERS_COMPLAINTS = (
    "The given NumPy array is not writable",
    "overflow encountered",
    "Sparse invariant checks",
)


def _family_target(family: str) -> Target:
    return Target(f"{family} against NumPy or torch", 1, lambda row: row.group == family)


TARGETS = (
    *map(_family_target, FAMILIES),
    Target("all against NumPy or torch", 1),
    Target(
        "% of cases above 20 µs under 0.9",
        1,
        WORST_CASE.select,
        lambda row: 100 * (row.ratio < 0.9),
        fmean,
        True,
    ),
    replace(WORST_CASE, goal=0.6),
)


def case(family: str, number: int, settings: Settings) -> Case:
    """Each has a generator of its own, so that it can be made again alone."""
    draw = Draw(f"{family} {number} {settings.seed or 0}", quick=settings.quick)
    drawn = FAMILIES[family][0](draw)
    drawn.group, drawn.name, drawn.seconds = family, f"{number}: {drawn.name}", SECONDS
    return drawn


def cases(settings: Settings) -> Iterator[Case]:
    for complaint in PEERS_COMPLAINTS:
        warnings.filterwarnings("ignore", complaint)
    for family, (_, weight) in FAMILIES.items():
        if settings.includes(family) and ("torch" in BACKENDS or family not in NEED_TORCH):
            for number in range(round(weight * (QUICK_CASES if settings.quick else CASES))):
                yield case(family, number, settings)
