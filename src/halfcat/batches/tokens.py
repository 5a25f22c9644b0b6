"""Masks and packed batches for a Collator, from the columns that a Loader is made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.batches import fields
from halfcat.batches.fields import Style
from halfcat.batches.options import IGNORED, PACKED_ROLES, TARGETS, TOKENS, check_packed
from halfcat.batches.results import dtype_in, library, name_of
from halfcat.errors import ShapeError
from halfcat.joins import cat
from halfcat.kernels.gather.state import MASK
from halfcat.sources.columns import LENGTH_ROLES, from_lengths, packed


def _beside(array: Any, model: Any) -> Any:
    """A NumPy array as the kind of array that ``model`` is, on its device."""
    if type(array) is int or not is_tensor(model):
        return array
    return library("torch").asarray(array, device=model.device, copy=True)


def mask_for(sequences: Sequence[Any], padded: Any, style: Style) -> Any:
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return _beside(from_lengths(MASK, lengths, style.side, style.multiple), padded)


def _end_to_end(sequences: Sequence[Any], name: str, to: str) -> tuple[Any, np.ndarray]:
    """The int64 values of all the sequences, and the length of each."""
    rows = []
    for i, sequence in enumerate(sequences):
        row = fields.as_array(sequence) if isinstance(sequence, list | tuple) else sequence
        if getattr(row, "ndim", 0) != 1 or not (len(row) == 0 or "int" in name_of(row.dtype)):
            raise TypeError(
                f"pack=True needs a sequence of integers in field {name!r}, but sample {i} has none"
            )
        rows.append(row)
    values = fields.converted(cat([row for row in rows if len(row)] or [np.empty(0, np.int64)]), to)
    return cat([values], dtype=dtype_in(to, "int64")), np.fromiter(map(len, rows), np.int64, len(rows))


def pack(columns: Mapping[str, Sequence[Any]], to: str) -> dict[str, Any]:
    """``columns`` has the samples' tokens, and their labels if they have any."""
    values = {}
    values[TOKENS], lengths = _end_to_end(columns[TOKENS], TOKENS, to)
    if TARGETS in columns:
        values[TARGETS], counts = _end_to_end(columns[TARGETS], TARGETS, to)
        for i in np.flatnonzero(counts != lengths)[:1]:
            raise ShapeError(f"sample {i} has {counts[i]} {TARGETS}, but {lengths[i]} {TOKENS}")
    else:
        values[TARGETS] = cat([values[TOKENS]])
    batch = {}
    for name, role in PACKED_ROLES.items():
        if role in LENGTH_ROLES:
            batch[name] = _beside(from_lengths(role, lengths), values[TOKENS])
        else:
            batch[name] = packed(role, values[name], lengths, IGNORED)
    return check_packed(batch)
