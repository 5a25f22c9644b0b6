"""Joins the values that the samples of a batch have in one field: arrays, tensors or numbers."""

import struct
from collections.abc import Sequence
from operator import attrgetter, countOf
from typing import Any, Literal, NamedTuple

import numpy as np

from halfcat.backends import backend_of, is_tensor
from halfcat.backends.numpy.backend import NUMPY
from halfcat.batches.results import (
    SHARED_BYTES,
    allocate,
    dtype_in,
    is_floating,
    is_numeric,
    is_plain,
    library,
    with_content,
)
from halfcat.core.shapes import Shape, padded_shape
from halfcat.joins import stack
from halfcat.padding import pad_stack

_dtype_of = attrgetter("dtype")


class Style(NamedTuple):
    """A Collator's options, as they apply to one field."""

    fill: Any = None  # None where the field is not padded
    side: Literal["left", "right"] = "right"
    multiple: int = 1
    dtype: str | None = None
    to: str = "torch"


def _join(samples: Sequence[Any], style: Style, **target: Any) -> Any:
    if style.fill is None or not samples[0].ndim:
        return stack(samples, **target)
    return pad_stack(samples, fill=style.fill, side=style.side, multiple=style.multiple, **target)


def _batch_shape(samples: Sequence[Any], style: Style) -> Shape:
    first = samples[0]
    if style.fill is None or not first.ndim:
        return (len(samples), *first.shape)
    if first.ndim == 1:  # a count is read several times as fast as a shape
        shapes = [(max(map(type(first).numel if is_tensor(first) else len, samples)),)]
    else:
        shapes = [sample.shape for sample in samples]
    return (len(samples), *padded_shape(shapes, style.multiple))


def have_one_dtype(samples: Sequence[Any]) -> bool:
    try:
        return countOf(map(_dtype_of, samples), samples[0].dtype) == len(samples)
    except (AttributeError, TypeError):  # a list, or an array of the other backend
        return False


def converted(sample: Any, to: str) -> Any:
    if backend_of(sample).name == to and hasattr(sample, "dtype"):
        return sample
    if not hasattr(sample, "dtype"):
        return library(to).asarray(sample, device="cpu")
    return arrays([sample if is_tensor(sample) else np.asarray(sample)], Style(to=to), None)[0, ...]


def _finished(result: Any, style: Style, outbox: Any) -> Any:
    """What the backend has joined by its own rules of promotion, cast and moved to where it belongs."""
    if style.dtype and is_floating(result.dtype):
        dtype = dtype_in(style.to, style.dtype)
        result = result.to(dtype) if style.to == "torch" else result.astype(dtype)
    if outbox and style.to == "torch" and is_plain(result) and result.nbytes >= SHARED_BYTES:
        return _into_new([result], Style(to=style.to), outbox)[0]
    return result


def _into_new(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    """Samples of one dtype, read once and cast on the way."""
    backend, own = backend_of(samples[0]), samples[0].dtype
    dtype = dtype_in(backend.name, style.dtype if style.dtype and is_floating(own) else own)
    if backend is NUMPY and own != dtype and not backend.can_cast(own, dtype):  # as from bfloat16 to float16
        samples = [sample.astype(dtype) for sample in samples]
    if backend.name == style.to and not outbox:
        return _join(samples, style, dtype=dtype)
    result, out = allocate(_batch_shape(samples, style), dtype, style.to, backend.name, outbox)
    _join(samples, style, out=out)
    return result


def _within_backend(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    first = samples[0]
    if not (style.dtype or outbox):
        return _join(samples, style)
    if is_plain(first):
        if not style.dtype and style.fill is None and first.nbytes * len(samples) < SHARED_BYTES:
            return _join(samples, style)
        if have_one_dtype(samples):
            return _into_new(samples, style, outbox)
    return _finished(_join(samples, style), style, outbox)


def _between_backends(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    first = samples[0]
    if not is_numeric(first.dtype):
        raise TypeError(f"samples of dtype {first.dtype} cannot be converted to {style.to}")
    if not have_one_dtype(samples):
        return _finished(_join([converted(sample, style.to) for sample in samples], style), style, outbox)
    if style.to == "torch" and not is_plain(first):
        samples = list(map(np.asarray, samples))
    return _into_new(samples, style, outbox)


def is_empty(sample: Any) -> bool:
    """Whether it is ``[]``, or an array made from that, whose dtype and rank mean nothing."""
    return not sample if type(sample) in (list, tuple) else getattr(sample, "shape", None) == (0,)


def _with_like_empties(samples: Sequence[Any]) -> Sequence[Any]:
    """Give each empty sample the library, dtype and rank of the others."""
    try:
        if all(map(type(samples[0]).numel if is_tensor(samples[0]) else len, samples)):
            return samples
    except TypeError:  # samples of rank 0, or of several kinds
        pass
    model = next((x for x in samples if hasattr(x, "shape") and not is_empty(x)), None)
    if model is None or not model.ndim:
        return samples
    empty = model[(slice(0),) * model.ndim]
    return [empty if is_empty(sample) else sample for sample in samples]


def arrays(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    """Stack or pad arrays or tensors. ``outbox`` is None outside a worker."""
    if style.fill is not None:
        samples = _with_like_empties(samples)
    backend = backend_of(samples[0])
    backend.note_slow_call()  # a loader is running, and many more will follow
    result = (_within_backend if backend.name == style.to else _between_backends)(samples, style, outbox)
    # Pickling it would fail in a thread that nobody watches, and the trainer would wait for ever.
    if outbox and getattr(result, "requires_grad", False):
        raise RuntimeError("the samples require gradients, which cannot leave a worker: detach them")
    return result


def _packed(samples: Sequence[Any]) -> tuple[Any, bytes] | None:
    """The dtype and bytes of scalars, unless they need promotion."""
    kind, size = type(samples[0]), len(samples)
    try:
        if issubclass(kind, float):
            return "float64", struct.pack(f"{size}d", *samples)
        if kind is int:
            return "int64", struct.pack(f"{size}q", *samples)
    except struct.error:  # a float among integers, an integer beyond 64 bits, or no number at all
        return None
    if countOf(map(type, samples), kind) == size:
        if kind is bool:
            return "bool", bytes(samples)
        if isinstance(samples[0], np.generic) and is_numeric(samples[0].dtype):
            return kind, np.fromiter(samples, kind, size).tobytes()
    return None


def numbers(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    """Python or NumPy scalars, in the dtype that ``default_collate`` gives them."""
    if packed := _packed(samples):
        dtype, content = packed
        result = with_content(style.to, dtype, content)
    elif isinstance(samples[0], np.generic):
        return arrays(samples, style, outbox)
    elif style.to == "torch":
        result = library("torch").tensor(samples, device="cpu")
    else:
        result = as_array(samples)
        if not is_numeric(result.dtype):
            raise TypeError("the samples are not all numbers of at most 64 bits")
    return _finished(result, style, outbox)


def as_array(values: Sequence[Any]) -> np.ndarray:
    """Numbers, or nested sequences of them. Integers stay exact, or the call raises."""
    if packed := _packed(values) if len(values) else None:
        return np.frombuffer(packed[1], packed[0])
    array = np.array(values)
    if array.dtype.kind in "fuO" and array.size:  # NumPy's homes for integers that int64 might not hold
        leaves = np.array(values, object).ravel()
        is_exact = array.dtype.kind == "u" and int not in map(type, leaves)
        if not is_exact and all(isinstance(leaf, int | np.integer | np.bool_) for leaf in leaves):
            return np.array([*map(int, leaves)], np.int64).reshape(array.shape)
    return array


def number_lists(samples: Sequence[Any], style: Style, outbox: Any) -> Any:
    """Pad lists or tuples of numbers, which may be nested."""
    rows = [sample if hasattr(sample, "dtype") else as_array(sample) for sample in samples]
    dtypes = {row.dtype for row in rows if 0 not in row.shape}
    if not dtypes:
        rows = [np.empty(row.shape, np.array(style.fill).dtype) for row in rows]
    elif {getattr(dtype, "kind", None) for dtype in dtypes} >= {"i", "u"} and np.dtype("uint64") in dtypes:
        rows = [as_array(row.tolist()) for row in rows]  # NumPy would promote the two to float64
    return arrays(rows, style, outbox)
