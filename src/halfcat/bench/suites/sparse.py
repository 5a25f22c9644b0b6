"""``hc.sparse`` against torch. torch cannot add sparse float16 tensors, so its float32 add stands in."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import torch
from halfcat.bench.measure import WORST_CASE, Case, Contest, Settings, Target
from halfcat.bench.suites.math import close

TARGETS = (
    Target("coalesce against torch", 6, lambda row: row.group == "coalesce"),
    Target("add against torch's float32 add", 2, lambda row: row.group.startswith("add")),
    WORST_CASE,
)
#: Entries, sparse dims, and values in an entry.
_SHAPES = [(4096, 2, 1), (64, 1, 64), (4096, 1, 64), (250_000, 2, 1), (20_000, 1, 256)]
_LARGE_SHAPES = [(200_000, 1, 64), (4_000_000, 3, 1), (500_000, 1, 128)]


def drawn(rng: np.random.Generator, count: int, rank: int, width: int, spread: int = 2) -> Any:
    """Uniform entries among ``spread`` times as many places. With 2, about a fifth are duplicates."""
    side, dense = round((spread * count) ** (1 / rank)), (width,) * (width > 1)
    values = torch.from_numpy(rng.random((count, *dense), np.float32)).half()
    indices = torch.tensor(rng.integers(0, side, (rank, count)))
    return torch.sparse_coo_tensor(indices, values, (side,) * rank + dense, check_invariants=False)


def agree(ours: Any, theirs: Any) -> bool:
    if not ours.is_sparse:
        return close(ours, theirs)
    theirs = theirs.coalesce()
    if ours._nnz() != theirs._nnz():  # torch's product keeps entries that are zero
        return close(ours.to_dense(), theirs.to_dense())
    return torch.equal(ours.indices(), theirs.indices()) and close(ours.values(), theirs.values())


def cases(settings: Settings) -> Iterator[Case]:
    """On uncoalesced inputs torch's add leaves duplicates unmerged, and so does less than halfcat's."""
    rng = np.random.default_rng(settings.seed or 0)
    for count, rank, width in (_SHAPES if settings.quick else _SHAPES + _LARGE_SHAPES) if torch else ():
        if settings.seed is not None:
            count, width = int(count * rng.uniform(0.3, 1)), int(width * rng.uniform(0.5, 1.5)) or 1
        a, b = drawn(rng, count, rank, width), drawn(rng, count, rank, width)
        c, d = hc.sparse.coalesce(a), hc.sparse.coalesce(b)
        work = {
            "coalesce": (partial(hc.sparse.coalesce, a), a.coalesce),
            "add, coalesced": (partial(hc.sparse.add, c, d), partial(torch.add, c.float(), d.float())),
            "add, uncoalesced": (partial(hc.sparse.add, a, b), partial(torch.add, a.float(), b.float())),
            "to_dense": (partial(hc.sparse.to_dense, a), a.to_dense),
        }
        for group, (ours, peer) in work.items():
            name = f"{count} entries of {width}, in {rank}-d"
            yield Case(group, name, a._values().nbytes, [Contest("torch", ours, {"torch": peer}, agree)])
