"""``Fields``: sources of one length, from whatever the user has them in."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from itertools import repeat
from typing import Any

import numpy as np

from halfcat.data.arrow import column_source, dataset_sources, is_instance, table_sources
from halfcat.errors import ShapeError
from halfcat.sources import Ragged, Shards
from halfcat.sources.checks import as_rows, checked_array, checked_rows
from halfcat.sources.mapped import by_reference

_TORCH_DATA = "torch.utils.data"


def _source(value: Any, label: str) -> Any:
    if value is None or isinstance(value, Shards | Ragged):
        return value
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return column_source(value, label)
    return checked_array(value, label)


def overrides_getitem(dataset: Any) -> bool:
    """Whether a subclass has a ``__getitem__`` of its own, which reading the arrays would bypass."""
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind))
    return not owner.__module__.startswith((_TORCH_DATA, "halfcat."))


def _unwrapped(given: Any) -> tuple[Any, np.ndarray | None]:
    """A source or a container of them, and which of their rows count, if not all."""
    if is_instance(given, "datasets", "Dataset"):
        return dataset_sources(given)
    if is_instance(given, "pyarrow", "Table", "RecordBatch"):
        return table_sources(given, given.column_names), None
    wrapped = getattr(given, "fields", None)
    if not (isinstance(wrapped, Fields) or is_instance(given, _TORCH_DATA, "TensorDataset", "Subset")):
        return given, None
    if overrides_getitem(given):
        raise TypeError(f"{type(given).__name__} has its own __getitem__, which would not be run")
    if isinstance(wrapped, Fields):
        return wrapped.rebuilt(wrapped.sources), wrapped.indices
    if hasattr(given, "tensors"):
        return tuple(given.tensors), None
    whole = Fields(given.dataset)
    return whole.rebuilt(whole.sources), whole.rows(checked_rows(given.indices, whole.length))


class Fields:
    """``sources`` are arrays, tensors, Shards, Ragged or None, and ``names`` their keys or positions."""

    def __init__(self, given: Any, indices: np.ndarray | None = None) -> None:
        #: A Hugging Face dataset pickles as the names of its files, which is less than even the offsets.
        #: It is copied, since ``set_format`` changes one in place.
        self._dataset = copy(given) if is_instance(given, "datasets", "Dataset") else None
        given, chosen = _unwrapped(given)
        #: The sources' row for each of ours, or None if they are the same.
        self.indices = chosen if indices is None else indices
        self.kind: Any = (
            dict if isinstance(given, Mapping) else type(given) if isinstance(given, tuple) else None
        )
        if self.kind is dict:
            items = dict(given.items())
        elif self.kind:
            items = dict(zip(getattr(given, "_fields", range(len(given))), given, strict=True))
        else:
            items = {None: given}
        self.names = tuple(items)
        self.sources = [_source(value, self.label(name)) for name, value in items.items()]
        lengths = [(name, len(x)) for name, x in zip(self.names, self.sources, strict=True) if x is not None]
        if not lengths:
            raise ShapeError("there are no fields with rows")
        first, needed = lengths[0]
        for name, length in lengths:
            if length != needed:
                raise ShapeError(
                    f"{self.label(name)} has {length} rows, but {self.label(first)} has {needed}"
                )
        self.length = needed if self.indices is None else len(self.indices)

    def label(self, name: Any) -> str:
        return f"field {name!r}" if self.kind else "the source"

    def rows(self, index: Any) -> np.ndarray:
        """The sources' rows for an index of ours, in the form of ``as_rows``."""
        if self.indices is None:
            return as_rows(index, self.length)
        return self.indices[checked_rows(index, self.length)]

    def each_rebuilt(self, parts: Iterable[Iterable[Any]]) -> Iterator[Any]:
        """Containers like the given one, from a sequence of values for each field."""
        groups = zip(*parts, strict=False)
        if self.kind is dict:
            return map(dict, map(zip, repeat(self.names), groups))
        if self.kind is None:
            return (value for (value,) in groups)
        return map(self.kind._make, groups) if hasattr(self.kind, "_make") else groups

    def rebuilt(self, values: Iterable[Any]) -> Any:
        return next(self.each_rebuilt(zip(values)))

    def __reduce__(self) -> Any:
        if self._dataset is not None:
            return Fields, (self._dataset,)
        return Fields, (self.rebuilt(by_reference(self.sources)), self.indices)
