"""``collate`` and ``Collator``: the walk over the samples' structure, and errors that say where it broke."""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from numbers import Number
from operator import attrgetter, index
from typing import Any, Literal

import numpy as np

from halfcat.backends import is_tensor
from halfcat.batches import fields
from halfcat.batches.fields import Style
from halfcat.batches.results import dtype_in, is_floating, name_of, worker_outbox
from halfcat.errors import ShapeError
from halfcat.padding import padding_mode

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


def _registered_with_torch() -> tuple[Any, ...]:
    """The types for which the program has put functions of its own in ``default_collate_fn_map``."""
    table, known = getattr(sys.modules.get(_TORCH_COLLATE), "default_collate_fn_map", {}), _last_seen[0]
    if table != known[0]:
        own = [kind for kind, join in table.items() if getattr(join, "__module__", "") != _TORCH_COLLATE]
        known = _last_seen[0] = dict(table), tuple(own)
    return known[1]


def _place(path: Path) -> str:
    return f"field {'.'.join(map(str, path))!r}" if path else "the batch"


def _is_number(value: Any) -> bool:
    return isinstance(value, Number | np.generic) and not isinstance(value, str | bytes)


def _holds_numbers(value: Any) -> bool:
    """Whether it is a list of numbers, or of such lists."""
    if type(value) is not list:
        return False
    kinds = dict(zip(map(type, value), value, strict=True))  # an example of each
    return all(_is_number(item) or _holds_numbers(item) for item in kinds.values())


def _misfit(samples: Sequence[Any], padded: bool, path: Path) -> Exception | None:
    """Why arrays or numbers could not be joined, if a sample is the cause."""
    needed = tuple(np.shape(samples[0]))
    for i, sample in enumerate(samples):
        if not (_is_number(sample) or hasattr(sample, "shape") or _holds_numbers(sample)):
            return _wrong_kind(samples, i, path)
        shape = tuple(np.shape(sample))
        if len(shape) != len(needed) or (shape != needed and not padded):
            advice = "; hc.Collator(pad=...) can pad it" if len(shape) == len(needed) else ""
            return ShapeError(
                f"in {_place(path)}, sample {i} has shape {shape}, but sample 0 has {needed}{advice}"
            )
    return None


def _wrong_kind(samples: Sequence[Any], i: int, path: Path) -> TypeError:
    kind, needed = type(samples[i]).__name__, type(samples[0]).__name__
    return TypeError(f"in {_place(path)}, sample {i} has type {kind}, but sample 0 has {needed}")


def _column(samples: Sequence[Any], path: Path) -> list[Any]:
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
            if type(value) in (
                dict,
                list,
                OrderedDict,
            ):  # where it keeps its items, which are still the sample's
                clone.__dict__[name] = copy.copy(value)
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            clone[key] = part
    except TypeError:
        return parts
    return clone


class _Walk:
    """The collation of one batch."""

    def __init__(self, fills: Mapping[Any, Any], to: str) -> None:
        self.fills, self.outbox = fills, worker_outbox()
        self.registered = _registered_with_torch() if to == "torch" else ()

    def field(self, samples: Sequence[Any], style: Style, path: Path) -> Any:
        if self.fills and path and path[-1] in self.fills:
            style = style._replace(fill=self.fills[path[-1]])
        join = self._join_for(samples, style)
        if join is None:
            return self._container(samples, style, path)
        try:
            return join(samples, style, self.outbox)
        except Exception as error:
            cause = _misfit(samples, style.fill is not None, path) if join in _JOINS.values() else None
            if cause:
                raise cause from None
            if path:
                error.add_note(f"This was in {_place(path)}.")
            raise

    def _join_for(self, samples: Sequence[Any], style: Style) -> Join | None:
        first = samples[0]
        kind = type(first)
        if isinstance(first, self.registered):
            return _by_torch
        if kind in _JOINS:
            return _JOINS[kind]
        if is_tensor(first):
            return fields.arrays
        if kind is list and style.fill is not None:
            return fields.number_lists if _holds_numbers(next(filter(None, samples), first)) else None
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
            return _rebuilt(first, self._named(samples, first, _column, style, path))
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


class Collator:
    """A ``collate_fn`` with options. It can be pickled.

    ``pad`` is the fill for every field of arrays or lists of numbers, or a mapping from the names of the
    fields to pad to their fills. ``side`` and ``multiple`` are those of ``pad_stack``. ``dtype`` casts the
    floating fields in the same pass. With ``to="numpy"`` the batch holds arrays, and torch is not needed.

    >>> collator = hc.Collator(pad={"ids": -1}, to="numpy")
    >>> collator([{"ids": [4, 5, 6], "label": 1}, {"ids": [7], "label": 0}])
    {'ids': array([[ 4,  5,  6],
           [ 7, -1, -1]]), 'label': array([1, 0])}
    """

    def __init__(
        self,
        *,
        pad: Any = None,
        side: Literal["left", "right"] = "right",
        multiple: int = 1,
        dtype: Any = None,
        to: Literal["torch", "numpy"] = "torch",
    ) -> None:
        if to not in ("torch", "numpy"):
            raise ValueError(f"to must be 'torch' or 'numpy', not {to!r}")
        padding_mode(side, multiple)
        if pad is None and (side, multiple) != ("right", 1):
            raise ValueError("side and multiple apply to padded fields, but pad is not given")
        if dtype is not None:
            dtype = name_of(dtype_in(to, dtype))
            if not is_floating(dtype):
                raise TypeError(f"dtype is for the floating fields, so it must be floating, not {dtype}")
        self._fills, everywhere = (dict(pad), None) if isinstance(pad, Mapping) else ({}, pad)
        for fill in (everywhere, *self._fills.values()):
            if not (fill is None or _is_number(fill)):
                raise TypeError(f"pad must be a number or a mapping from field names to numbers, not {pad!r}")
        self._style = Style(everywhere, side, index(multiple), dtype, to)

    def __call__(self, batch: Sequence[Any]) -> Any:
        if type(batch) is not list and isinstance(batch, Mapping | str):
            raise TypeError(f"the batch must be a sequence of samples, not a {type(batch).__name__}")
        if not len(batch):
            raise ShapeError("the batch has no samples")
        samples = batch if type(batch) is tuple else list(batch)
        return _Walk(self._fills, self._style.to).field(samples, self._style, ())

    def __repr__(self) -> str:
        fill, side, multiple, dtype, to = self._style
        return f"Collator(pad={self._fills or fill!r}, {side=}, {multiple=}, {dtype=}, {to=})"


_PLAIN = Collator()


def collate(batch: Sequence[Any]) -> Any:
    """Make a batch of tensors from a list of samples, in place of torch's ``default_collate``.

    >>> hc.collate([(np.ones(2, np.float16), 3), (np.zeros(2, np.float16), 4)])
    [tensor([[1., 1.],
            [0., 0.]], dtype=torch.float16), tensor([3, 4])]
    """
    return _PLAIN(batch)
