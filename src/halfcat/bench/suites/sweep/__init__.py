"""Calls of every function in memory, drawn at random from no model at all, to find slow corners."""

import warnings
from collections.abc import Iterator

from halfcat.bench.inputs import BACKENDS
from halfcat.bench.measure import WORST_CASE, Case, Settings, Target
from halfcat.bench.suites.sweep import batches, copies, math, sparse
from halfcat.bench.suites.sweep.draws import Draw

#: For each family of functions: what draws a case of it, and how many cases in a hundred are of it.
FAMILIES = {
    "joins": (copies.join, 28),
    "cuts": (copies.cut, 13),
    "pad_stack": (batches.padded, 5),
    "collate": (batches.collated, 5),
    "Buffer": (batches.appended, 3),
    "elementwise": (math.elementwise, 13),
    "reductions": (math.reduction, 10),
    "searching": (math.searching, 5),
    "indexing": (math.indexing, 12),
    "sparse": (sparse.operation, 6),
}
CASES, QUICK_CASES = 600, 60
SECONDS = 0.1


def _family_target(family: str) -> Target:
    return Target(f"{family} against NumPy or torch", 1, lambda row: row.group == family)


TARGETS = (
    *map(_family_target, FAMILIES),
    Target("all against NumPy or torch", 1),
    Target(
        "cases above 20 µs that are under 0.9", 0, WORST_CASE.select, lambda row: row.ratio < 0.9, sum, True
    ),
    WORST_CASE,
)


def case(family: str, number: int, settings: Settings) -> Case:
    """Each has a generator of its own, so that it can be made again alone."""
    draw = Draw(f"{family} {number} {settings.seed or 0}", quick=settings.quick)
    drawn = FAMILIES[family][0](draw)
    drawn.group, drawn.name, drawn.seconds = family, f"{number}: {drawn.name}", SECONDS
    return drawn


def cases(settings: Settings) -> Iterator[Case]:
    for peers_complaint in ("The given NumPy array is not writable", "overflow encountered"):
        warnings.filterwarnings("ignore", peers_complaint)
    for family, (_, share) in FAMILIES.items():
        if "torch" in BACKENDS or family not in ("collate", "sparse"):
            for number in range(round(share * (QUICK_CASES if settings.quick else CASES) / 100)):
                yield case(family, number, settings)
