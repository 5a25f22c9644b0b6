"""The walk over the samples' structure, and errors that say where it broke."""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from operator import attrgetter, length_hint
from typing import Any

import numpy as np

from halfcat.backends import is_tensor
from halfcat.batches import fields
from halfcat.batches.fields import Style
from halfcat.batches.options import (
    Options,
    convention_error,
    fills_of,
    is_number,
)
from halfcat.batches.results import worker_outbox
from halfcat.errors import ShapeError

#: The keys, attribute names and positions that lead from a sample to one of its fields.
Path = tuple[Any, ...]
Join = Callable[[Sequence[Any], Style, Any], Any]

_TORCH_COLLATE = "torch.utils.data._utils.collate"
_last_seen: list[tuple[dict[Any, Any], tuple[Any, ...]]] = [({}, ())]


def _as_they_are(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    return samples


def _by_torch(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    return sys.modules[_TORCH_COLLATE].default_collate(samples)


_JOINS: dict[Any, Join] = {
    **dict.fromkeys((str, bytes), _as_they_are),
    **dict.fromkeys((int, float, bool, np.generic), fields.numbers),
    np.ndarray: fields.arrays,
}


def registered_with_torch() -> tuple[Any, ...]:
    """The types for which the program has put functions of its own in ``default_collate_fn_map``."""
    table, known = getattr(sys.modules.get(_TORCH_COLLATE), "default_collate_fn_map", {}), _last_seen[0]
    if table != known[0]:
        own = [kind for kind, join in table.items() if getattr(join, "__module__", "") != _TORCH_COLLATE]
        known = _last_seen[0] = dict(table), tuple(own)
    return known[1]


def has_own_join_for_arrays() -> bool:
    """Whether the program has registered a function for arrays, their scalars, or what holds them."""
    registered = registered_with_torch()
    if not registered:
        return False
    usual = (sys.modules["torch"].Tensor, np.ndarray, dict, tuple)
    return any(issubclass(kind, registered) for kind in usual) or any(
        issubclass(kind, np.generic) for kind in registered if isinstance(kind, type)
    )


def _place(path: Path) -> str:
    return f"field {'.'.join(map(str, path))!r}" if path else "the batch"


def holds_numbers(value: Any) -> bool:
    """Whether it is a list or plain tuple of numbers, or one of such sequences."""
    if type(value) not in (list, tuple):
        return False
    examples = dict(zip(map(type, value), value, strict=True)).values()
    return all(map(is_number, examples)) or all(map(holds_numbers, examples))


def _are_sequences(samples: Sequence[Any], first: tuple[Any, ...], is_named: bool) -> bool:
    """Whether the plain tuples of a padded field are sequences, and not records such as (height, width)."""
    if not holds_numbers(first):
        return False
    return (is_named and list not in map(type, first)) or len(set(map(length_hint, samples))) > 1


def _misfit(samples: Sequence[Any], padded: bool, path: Path) -> Exception | None:
    """Why arrays or numbers could not be joined, if a sample is the cause."""
    counted = [(i, sample) for i, sample in enumerate(samples) if not (padded and fields.is_empty(sample))]
    first, needed = (counted[0][0], tuple(np.shape(counted[0][1]))) if counted else (0, ())
    for i, sample in counted:
        if not (is_number(sample) or hasattr(sample, "shape") or holds_numbers(sample)):
            return _wrong_kind(samples, i, path)
        shape = tuple(np.shape(sample))
        if len(shape) != len(needed) or (shape != needed and not padded):
            advice = "; hc.Collator(pad=...) can pad it" if len(shape) == len(needed) else ""
            return ShapeError(
                f"in {_place(path)}, sample {i} has shape {shape}, but sample {first} has {needed}{advice}"
            )
    return None


def _wrong_kind(samples: Sequence[Any], i: int, path: Path) -> TypeError:
    kind, needed = type(samples[i]).__name__, type(samples[0]).__name__
    return TypeError(f"in {_place(path)}, sample {i} has type {kind}, but sample 0 has {needed}")


def column_of(samples: Sequence[Any], path: Path) -> list[Any]:
    """What each of these mappings has under the last key of ``path``."""
    key = path[-1]
    try:
        return [sample[key] for sample in samples]
    except (LookupError, TypeError):
        for i, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise _wrong_kind(samples, i, path[:-1]) from None
            if key not in sample:
                raise KeyError(f"sample {i} has no {_place(path)}, but sample 0 has") from None
        raise


def _attribute(samples: Sequence[Any], path: Path) -> list[Any]:
    try:
        return list(map(attrgetter(path[-1]), samples))
    except AttributeError as error:
        i = [hasattr(sample, path[-1]) for sample in samples].index(False)
        raise _wrong_kind(samples, i, path[:-1]) from error


def _columns(samples: Sequence[Any], path: Path) -> list[tuple[Any, ...]]:
    try:
        return list(zip(*samples, strict=True))
    except (TypeError, ValueError):
        for i, sample in enumerate(samples):
            if not isinstance(sample, Sequence):
                raise _wrong_kind(samples, i, path) from None
            if len(sample) != len(samples[0]):
                lengths = f"sample {i} has length {len(sample)}, but sample 0 has {len(samples[0])}"
                raise ShapeError(f"in {_place(path)}, {lengths}") from None
        raise


def _rebuilt(model: Any, parts: Any) -> Any:
    """A container of the type of ``model`` if that can hold ``parts``, a dict or a list; else ``parts``."""
    if type(model) is type(parts):
        return parts
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(parts)
        clone: Any = copy.copy(model)  # it may have attributes of its own
        for name, value in getattr(clone, "__dict__", {}).items():
            # It may keep its items in one of these, which it would share with the sample.
            if type(value) in (dict, list, OrderedDict):
                clone.__dict__[name] = copy.copy(value)
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            clone[key] = part
    except TypeError:
        return parts
    return clone


class Walk:
    """The collation of one batch."""

    def __init__(self, options: Options) -> None:
        self.fills, self.masks, self.outbox = fills_of(options), bool(options.mask), worker_outbox()
        self.registered = registered_with_torch() if options.style.to == "torch" else ()

    def field(self, samples: Sequence[Any], style: Style, path: Path) -> Any:
        if samples[0] is None and path and all(sample is None for sample in samples):
            return None
        is_named = bool(self.fills and path) and path[-1] in self.fills
        if is_named:
            style = style._replace(fill=self.fills[path[-1]])
        join = self._join_for(samples, style, is_named)
        if join is None:
            return self._container(samples, style, path)
        try:
            result = join(samples, style, self.outbox)
        except Exception as error:
            cause = _misfit(samples, style.fill is not None, path) if join in _JOINS.values() else None
            if cause:
                raise cause from None
            if path:
                error.add_note(f"This was in {_place(path)}.")
            raise
        if style.fill is not None and path and not is_named and getattr(result, "ndim", 0) > 1:
            refusal = convention_error(path[-1], style.fill)
            if refusal and any(np.shape(sample) != result.shape[1:] for sample in samples):
                raise refusal
        return result

    def _join_for(self, samples: Sequence[Any], style: Style, is_named: bool) -> Join | None:
        first = samples[0]
        if style.fill is not None and fields.is_empty(first):
            first = next((sample for sample in samples if not fields.is_empty(sample)), first)
        kind = type(first)
        if isinstance(first, self.registered):
            return _by_torch
        if kind in _JOINS:
            return _JOINS[kind]
        if is_tensor(first):
            return fields.arrays
        if kind is list and style.fill is not None:
            return fields.number_lists if holds_numbers(first) else None
        if kind is tuple and style.fill is not None:
            return fields.number_lists if _are_sequences(samples, first, is_named or self.masks) else None
        if kind is dict or kind is tuple:
            return None
        return next((join for base, join in _JOINS.items() if isinstance(first, base)), None)

    def _named(
        self, samples: Sequence[Any], names: Iterable[Any], column: Any, style: Style, path: Path
    ) -> dict[Any, Any]:
        parts = {}
        for name in names:
            inner = (*path, name)
            parts[name] = self.field(column(samples, inner), style, inner)
        return parts

    def _container(self, samples: Sequence[Any], style: Style, path: Path) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            return _rebuilt(first, self._named(samples, first, column_of, style, path))
        if isinstance(first, Sequence):
            is_named = isinstance(first, tuple) and hasattr(first, "_fields")
            names = first._fields if is_named else range(len(first))  # type: ignore[attr-defined]
            columns = zip(names, _columns(samples, path), strict=True)
            parts = [self.field(column, style, (*path, name)) for name, column in columns]
            if is_named:
                return type(first)(*parts)
            return parts if isinstance(first, tuple) else _rebuilt(first, parts)
        if dataclasses.is_dataclass(type(first)):
            clone = copy.copy(first)  # without __init__, whose checks are meant for one sample
            present = [field.name for field in dataclasses.fields(first) if hasattr(first, field.name)]
            for name, part in self._named(samples, present, _attribute, style, path).items():
                object.__setattr__(clone, name, part)
            return clone
        raise TypeError(
            f"in {_place(path)}, sample 0 has type {type(first).__name__}, but arrays, tensors, numbers, "
            "strings, or mappings, sequences or dataclasses of those are needed"
        )
