"""``Batcher``: the columns that fields and options make, checked before any row is read."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from halfcat.backends import backend_of_dtype
from halfcat.batches.options import (
    IGNORED,
    PACKED_ROLES,
    TARGETS,
    TOKENS,
    Options,
    check_packable,
    check_packed,
    convention_error,
    fills_of,
    masked_field,
)
from halfcat.batches.results import dtype_in, is_floating, is_numeric, name_of
from halfcat.data.fields import Fields
from halfcat.errors import ShapeError
from halfcat.kernels.gather.state import BOUNDS, LABELS, MASK, PADDED, ROWS, VALUES
from halfcat.sources import Ragged
from halfcat.sources.columns import Column, fill_bytes
from halfcat.sources.gathering import Allocate, Gather
from halfcat.sources.rows import RowMap


def plain_column(source: Any, dtype: Any = None) -> Column:
    """The rows as they are, or for a Ragged their values. ``dtype`` may be of either library."""
    values, offsets = (source.values, source.offsets) if isinstance(source, Ragged) else (source, None)
    rows = RowMap.of(values)
    column = Column(rows, offsets, ROWS if offsets is None else VALUES, rows.dtype)
    return column if dtype is None else _as(column, dtype)


def _as(column: Column, dtype: Any, **changes: Any) -> Column:
    return column._replace(dtype=dtype_beside(column.dtype, dtype), **changes)


def dtype_beside(model: Any, dtype: Any) -> Any:
    """``dtype``, which may be a name or of either library, in the library of the dtype ``model``."""
    if not isinstance(model, np.dtype):
        return dtype_in("torch", dtype)
    try:
        return np.dtype(dtype) if type(dtype).__module__ != "torch" else dtype_in("numpy", dtype)
    except TypeError:  # perhaps a name that ml_dtypes has yet to register
        return dtype_in("numpy", dtype)


def casts_of(fields: Fields, dtype: Any) -> dict[Any, Any]:
    """The dtype of each field that is cast, from a mapping or from one dtype for the floating fields."""
    if isinstance(dtype, Mapping):
        if unknown := [name for name in dtype if name not in fields.names]:
            raise ValueError(f"dtype names the field {unknown[0]!r}, but the fields are {list(fields.names)}")
        return dict(dtype)
    named = zip(fields.names, fields.sources, strict=True)
    return {name: dtype for name, x in named if dtype is not None and x is not None and is_floating(x.dtype)}


class Batcher:
    """``casts`` has the dtype of each field that is cast."""

    def __init__(self, fields: Fields, options: Options, casts: Mapping[Any, Any]) -> None:
        self._arguments = fields, options, casts
        if options.pack or options.mask:
            if fields.kind is None:
                (source,) = fields.sources
                fields, casts = Fields({TOKENS: source}, fields.indices), {TOKENS: casts.get(None)}
            elif fields.kind is not dict:
                raise TypeError("pack and mask need named fields: give a dict, not a tuple")
        self.fields, self._options = fields, options
        named = zip(fields.names, fields.sources, strict=True)
        columns = {name: None if x is None else plain_column(x, casts.get(name)) for name, x in named}
        columns = self._packed(columns) if options.pack else self._padded(columns)
        present = {name: column for name, column in columns.items() if column}
        self._names = tuple(columns) if options.pack or options.mask else None
        self._absent = [i for i, column in enumerate(columns.values()) if column is None]
        dtypes = [self._result_dtype(name, column) for name, column in present.items()]
        self._gather = Gather(list(present.values()), dtypes)
        #: For an average row.
        self.row_bytes = sum(column.row_bytes for column in present.values())
        self._arrays = [x for rows in {column.source for column in present.values()} for x in rows.arrays]
        self.source_bytes = sum(x.nbytes for x in self._arrays)
        self.width = len(present)

    def __call__(
        self, rows: np.ndarray, batch_size: int, allocate: Allocate | None = None, is_cold: bool = False
    ) -> Iterable[Any]:
        """The batches of these rows of the sources, ``batch_size`` at a time."""
        parts = self._gather(rows, batch_size, allocate, is_cold)
        for i in self._absent:
            parts.insert(i, repeat(None))
        if self._names is None:
            return self.fields.each_rebuilt(parts)
        batches = map(dict, map(zip, repeat(self._names), zip(*parts, strict=False)))
        return map(check_packed, batches) if self._options.pack else batches

    def requires_grad(self) -> bool:
        return any(getattr(array, "requires_grad", False) for array in self._arrays)

    def __reduce__(self) -> Any:
        return Batcher, self._arguments

    def _result_dtype(self, name: Any, column: Column) -> Any:
        to = self._options.style.to
        if is_numeric(column.dtype):
            return dtype_in(to, column.dtype)
        if backend_of_dtype(column.dtype).name != to:
            raise TypeError(f"{self.fields.label(name)} has dtype {column.dtype}, which {to} does not have")
        return column.dtype

    def _lengths(self, column: Column) -> np.ndarray:
        """Of all the rows that can be asked for."""
        if column.offsets is None:
            return np.broadcast_to(column.source.row_shape[0], self.fields.length)
        return np.diff(column.offsets) if self.fields.indices is None else column.lengths(self.fields.indices)

    def _padded(self, columns: dict[Any, Column | None]) -> dict[Any, Column | None]:
        style, fills, mask = self._options.style, fills_of(self._options), self._options.mask
        sequences = {}
        for name, column in columns.items():
            if column is None:
                continue
            if is_numeric(column.dtype):
                columns[name] = column = _as(column, name_of(column.dtype))  # in the machine's byte order
            if column.offsets is not None or column.source.row_shape:
                fill = fills.get(name, style.fill)
                columns[name] = self._padded_field(name, column, fill, is_named=name in fills)
                if fill is not None:
                    sequences[name] = column
        if mask and columns.get(mask) is None:
            model = sequences[masked_field(sequences, mask)]
            columns[mask] = _as(model, "int64", role=MASK, side=style.side, multiple=style.multiple)
        return columns

    def _padded_field(self, name: Any, column: Column, fill: Any, *, is_named: bool) -> Column:
        style, label = self._options.style, self.fields.label(name)
        multiple = 1 if fill is None else style.multiple
        refusal: Exception | None = None
        if fill is None:
            refusal = ShapeError(
                f"{label} has rows of several lengths: give it a fill with pad=, or pack=True"
            )
        elif not is_named:
            refusal = convention_error(name, fill)
        if refusal and len(lengths := self._lengths(column)):
            first = lengths[0]
            if first % multiple or (column.offsets is not None and (lengths != first).any()):
                raise refusal
        try:
            if fill is not None:
                fill_bytes(fill, column.dtype)
        except ValueError as error:
            raise ValueError(f"in {label}, {error}") from None
        if column.offsets is None and column.source.row_shape[0] % multiple == 0:
            return column
        return column._replace(
            role=PADDED, fill=0 if fill is None else fill, side=style.side, multiple=multiple
        )

    def _packed(self, columns: dict[Any, Column | None]) -> dict[Any, Column | None]:
        present = {name: column for name, column in columns.items() if column}
        check_packable(present)
        tokens, labels = present[TOKENS], present.get(TARGETS, present[TOKENS])
        for name, column in ((TOKENS, tokens), (TARGETS, labels)):
            if len(column.source.row_shape) != (column.offsets is None) or "int" not in name_of(column.dtype):
                raise TypeError(f"pack=True needs a sequence of integers in each row of field {name!r}")
        if labels is not tokens:
            counts, lengths = self._lengths(labels), self._lengths(tokens)
            for i in np.flatnonzero(counts != lengths)[:1]:
                raise ShapeError(f"row {i} has {counts[i]} {TARGETS}, but {lengths[i]} {TOKENS}")
        return {
            name: _as(
                labels if role == LABELS else tokens,
                "int32" if role == BOUNDS else "int64",
                role=role,
                fill=IGNORED,
            )
            for name, role in PACKED_ROLES.items()
        }
