"""The numeric and list columns of Arrow tables and Hugging Face datasets, as views of their buffers."""

import sys
from typing import Any

import numpy as np

from halfcat.sources import Ragged, Shards


def is_instance(value: object, module: str, *names: str) -> bool:
    """Whether ``value`` is of one of these classes, from a module that the program may not have loaded."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _is_list(kind: Any) -> bool:
    return is_instance(kind, "pyarrow", "ListType", "LargeListType", "FixedSizeListType") and not is_instance(
        kind, "pyarrow", "MapType"
    )


def _stored(array: Any) -> Any:
    return getattr(array, "storage", array)  # of an extension type


def _is_readable(kind: Any) -> bool:
    kind, types = getattr(kind, "storage_type", kind), sys.modules["pyarrow"].types
    if _is_list(kind):
        return _is_readable(kind.value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _has_nulls(array: Any) -> bool:
    array = _stored(array)
    # Not flatten(), which imports pyarrow.compute.
    return array.null_count > 0 or (_is_list(array.type) and _has_nulls(_split(array)[0]))


def _split(lists: Any) -> tuple[Any, np.ndarray]:
    """The values that an array of lists spans, and the offsets of its rows among them."""
    if size := getattr(lists.type, "list_size", None):
        return lists.values.slice(lists.offset * size, len(lists) * size), np.arange(len(lists) + 1) * size
    if not len(lists) or size == 0:
        return lists.values[:0], np.zeros(len(lists) + 1, np.int64)
    width = 8 if is_instance(lists.type, "pyarrow", "LargeListType") else 4
    offsets = np.frombuffer(lists.buffers()[1], f"i{width}", len(lists) + 1, lists.offset * width)
    return lists.values[offsets[0] : offsets[-1]], offsets - offsets[0]


def _dense(array: Any, name: str) -> np.ndarray:
    """A chunk whose lists, if it has any, are of one length on each level."""
    kind, array = array.type, _stored(array)
    if not _is_list(array.type):
        dtype = np.dtype(array.type.to_pandas_dtype())
        if not len(array):
            return np.empty(0, dtype)
        if dtype.kind == "b":  # Arrow packs them into bits
            return array.fill_null(False).to_numpy(zero_copy_only=False)
        return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    values, offsets = _split(array)
    lengths = np.diff(offsets)
    if (lengths != lengths[:1]).any():
        raise TypeError(f"{name} has inner lists of several lengths, but only the outermost may vary")
    inner = _dense(values, name)
    if is_instance(kind, "pyarrow", "FixedShapeTensorType"):
        if (order := kind.permutation or []) != sorted(order):  # pyarrow does not read back what it wrote
            raise TypeError(f"{name} holds tensors with permuted axes, but row-major ones are needed")
        return inner.reshape(len(array), *kind.shape)
    return inner.reshape(len(array), lengths.max(initial=0), *inner.shape[1:])


def _joined(chunks: list[Any], name: str) -> Any:
    arrays = [_dense(chunk, name) for chunk in [chunk for chunk in chunks if len(chunk)] or chunks[:1]]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise TypeError(f"{name} has inner lists of several lengths, but only the outermost may vary")
    return arrays[0] if len(arrays) == 1 else Shards(arrays)


def column_source(column: Any, name: str, rows: np.ndarray | None = None) -> Any:
    """An array, Shards or Ragged, or None for a column of nulls. Only ``rows`` will be read, if given."""
    pyarrow = sys.modules["pyarrow"]
    if len(column) and column.null_count == len(column):
        return None
    if not _is_readable(column.type):
        raise TypeError(f"{name} has type {column.type}, but numbers or lists of them are needed")
    chunks = getattr(column, "chunks", [column]) or [pyarrow.array([], column.type)]
    if any(map(_has_nulls, chunks)):
        used = chunks if rows is None else pyarrow.chunked_array(chunks).take(rows).chunks
        if any(map(_has_nulls, used)):
            raise ValueError(f"{name} has missing values: fill them, or filter their rows out")
    kind = _stored(chunks[0]).type
    if not _is_list(kind) or hasattr(kind, "list_size"):
        return _joined(chunks, name)
    values, offsets, done = [], np.zeros(len(column) + 1, np.int64), 0
    for chunk in chunks:
        part, ends = _split(_stored(chunk))
        values.append(part)
        offsets[done : done + len(ends)] = ends + offsets[done]
        done += len(chunk)
    return Ragged(_joined(values, name), offsets)


def table_sources(table: Any, names: list[str], rows: np.ndarray | None = None) -> dict[str, Any]:
    columns = {name: table.column(name) for name in names}
    unread = [name for name, x in columns.items() if not (_is_readable(x.type) or x.null_count == len(x) > 0)]
    if unread:
        listed = ", ".join(f"{name!r} ({columns[name].type})" for name in unread)
        raise TypeError(
            f"only columns of numbers or lists of them can be read, so remove the others: {listed}"
        )
    return {name: column_source(column, f"column {name!r}", rows) for name, column in columns.items()}


def dataset_sources(dataset: Any) -> tuple[dict[str, Any], np.ndarray | None]:
    """The columns of a ``datasets.Dataset``, and the rows that ``select`` or the like chose."""
    if dataset.format["type"] == "custom":
        raise TypeError(
            "the dataset has a transform, which would not be run: apply it with map, or reset_format"
        )
    shown = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
    return table_sources(dataset.data, [name for name in dataset.column_names if name in shown], rows), rows
