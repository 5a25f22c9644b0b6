"""Calls operations on ``Shards``: a shard at a time where that is possible, and else on their join."""

from collections.abc import Callable
from typing import Any

from halfcat.backends import BY_TYPE, backend_for
from halfcat.dispatch import Arguments, Operation, call
from halfcat.joins import cat
from halfcat.ops.math import result_array, written
from halfcat.sources import Shards


def joined(value: Any) -> Any:
    return cat(value.arrays) if isinstance(value, Shards) else value


def evaluate(operation: Operation, out: Any, args: Arguments) -> Any:
    """Call an operation on the backend of its arguments."""
    backend = BY_TYPE.get(type(args[0]))
    if backend is None:
        args = tuple([joined(value) for value in args])
        backend = backend_for(*args, out)
    return call(operation, backend, out, args)


def with_rows(shards: Shards) -> list[Any]:
    """The shards that are not empty."""
    return [shard for shard in shards.arrays if len(shard)]


def row_by_row(function: Callable[[Any, Any], Any], shards: Shards, out: Any, *others: Any) -> Any:
    """The join of ``function(shard, out)``, which gives a row for each row. It reads ``others`` too."""
    backend, pieces = backend_for(shards.arrays[0]), with_rows(shards)
    inputs = [*pieces, *others]
    if not pieces or backend.needs_gradient(inputs) or not all(backend.is_eager(x) for x in inputs):
        return written(backend, out, cat([function(shard, None) for shard in shards.arrays]))
    row = function(pieces[0][:1], None)
    result, start = result_array(backend, out, (len(shards), *row.shape[1:]), row.dtype, inputs), 0
    for shard in pieces:
        function(shard, result[start : start + len(shard)])
        start += len(shard)
    return written(backend, out, result)
