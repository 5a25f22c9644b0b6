"""What compiled code is told about a backend's dtypes."""

from collections.abc import Callable
from ctypes import Structure, c_int64
from functools import reduce
from itertools import combinations
from typing import Any

from halfcat.core.table import KIND_MASK, KIND_NAMES, KIND_SHIFT, NUMBER_SHIFT, OPAQUE, UINT8

#: Above the number of any dtype that the kernels move. NumPy numbers added dtypes from 256.
NUMBERS = 512
KINDS = len(KIND_NAMES) + 1


class DtypeTable(Structure):
    """Dtype codes, where 0 stands for what the kernels leave to NumPy or torch."""

    _fields_ = (
        ("by_number", c_int64 * NUMBERS),
        ("promoted", c_int64 * (1 << KINDS)),  # by the set of the inputs' kinds
        ("accepted", c_int64 * KINDS),  # by the target's kind, the set of kinds that may be cast to it
    )


def fill_table(
    table: DtypeTable, codes: dict[Any, int], promote: Callable[..., Any], can_cast: Callable[..., bool]
) -> None:
    dtypes: dict[int, Any] = {}
    for dtype, code in codes.items():
        table.by_number[code >> NUMBER_SHIFT] = code
        dtypes.setdefault(code >> KIND_SHIFT & KIND_MASK, dtype)
    del dtypes[OPAQUE]
    clashes = [1 << a | 1 << b for a, b in combinations(dtypes, 2) if promote(dtypes[a], dtypes[b]) is None]
    for kinds in range(2, 1 << KINDS, 2):
        members = [dtype for kind, dtype in dtypes.items() if kinds >> kind & 1]
        # With a pair that has no common dtype, the outcome depends on the order of the inputs.
        if members and not any(kinds & pair == pair for pair in clashes):
            table.promoted[kinds] = codes.get(reduce(promote, members), 0)
    for target in dtypes.keys() - {UINT8}:
        sources = (kind for kind, dtype in dtypes.items() if can_cast(dtype, dtypes[target]))
        table.accepted[target] = sum(1 << kind for kind in sources)
