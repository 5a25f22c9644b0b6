"""Gives an unchanged DataLoader halfcat's collation, and whole batches of a TensorDataset.

``default_collate`` still walks the samples, and only the functions for its leaves are replaced. Whatever
halfcat declines or fails at goes to torch's function, so an error is always torch's own.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial, wraps
from operator import countOf, itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from halfcat.backends.torch.backend import TORCH
from halfcat.batches import Collator, collate, fields
from halfcat.batches.results import is_plain, worker_outbox
from halfcat.overrides.patches import replace

_LEAVES = torch_collate.default_collate_fn_map


def route(ours: Callable[[], Any], theirs: Callable[[], Any], nbytes: int) -> Any:
    """``ours()``, or ``theirs()`` if that gives None. A report puts a timed version here."""
    result = ours()
    return theirs() if result is None else result


def _is_unchanged(leaves: dict[Any, Any] | None) -> bool:
    """Whether tensors, which torch also makes of arrays, would be stacked as usual."""
    stack = (leaves or {}).get(torch.Tensor)
    return getattr(stack, "__wrapped__", stack) is torch_collate.collate_tensor_fn and not TORCH.in_mode()


def _is_ours(first: Any) -> bool:
    if type(first) is torch.Tensor:  # outside a worker, torch.stack is all there is to it
        return is_plain(first) and first.is_contiguous() and worker_outbox() is not None
    if isinstance(first, np.generic):
        return True
    # torch stacks channels-last samples into a channels-last batch. It cannot read ml_dtypes' kind "V".
    channels_last = first.ndim in (4, 5) and 0 < first.strides[1] <= first.strides[-1]
    return is_plain(first) and not (channels_last and first.dtype.kind != "V")


def _stacked(samples: Sequence[Any], leaves: dict[Any, Any] | None) -> Any:
    """Samples of one type and dtype as a tensor, or None."""
    first = samples[0]
    with suppress(Exception):
        if not (_is_ours(first) and _is_unchanged(leaves)):
            return None
        if countOf(map(type, samples), type(first)) == len(samples) and fields.have_one_dtype(samples):
            return fields.arrays(list(samples), fields.Style(), worker_outbox())
    return None


def _collate_leaf(original: Any, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    nbytes = len(batch) * batch[0].nbytes if is_plain(batch[0]) else 0
    theirs = partial(original, batch, collate_fn_map=collate_fn_map)
    return route(partial(_stacked, batch, collate_fn_map), theirs, nbytes)


def _leaf(original: Callable[..., Any]) -> Callable[..., Any]:
    """It can be pickled, since a collate function for spawned workers may hold a copy of torch's table."""
    leaf = partial(_collate_leaf, original)
    # With torch's module, `collate` does not take it for a function that the program has registered.
    vars(leaf).update(__module__=torch_collate.__name__, __wrapped__=original)
    return leaf


def _refuse(batch: Sequence[Any], collate_fn_map: object) -> Any:
    """What torch does with a type that it has no function for."""
    return torch_collate.collate(batch)


def _is_just(dataset: Any, kind: Any) -> bool:
    """Whether samples are read from it exactly as from a ``kind``."""
    own = type(dataset)
    same = getattr(own, "__getitem__", None) is kind.__getitem__
    getitems = getattr(dataset, "__getitems__", None) if same else None
    return same and getattr(getitems, "__func__", getitems) is getattr(kind, "__getitems__", None)


def _tensors_of(dataset: Any) -> Sequence[torch.Tensor]:
    """The tensors whose rows are this dataset's samples, if they are plain ones."""
    while _is_just(dataset, Subset):
        dataset = dataset.dataset
    tensors = dataset.tensors if _is_just(dataset, TensorDataset) else ()
    # Rows of rank 4 or 5 may be stacked channels-last.
    plain = all(
        type(x) is torch.Tensor and is_plain(x) and (x.ndim < 5 or x.is_contiguous()) for x in tensors
    )
    return tensors if plain else ()


def _picked(chosen: Any, indices: Any) -> Any:
    """``itemgetter``'s loop is short enough for the cache misses in a long list to overlap."""
    if isinstance(chosen, np.ndarray | torch.Tensor):
        return chosen[indices]
    return list(itemgetter(*indices)(chosen)) if len(indices) > 1 else [chosen[index] for index in indices]


def _whole_batch(fetcher: Any, tensors: Sequence[torch.Tensor], indices: Any) -> Any:
    """The batch, read from the tensors with no object for each sample; or None."""
    from halfcat.data import ArrayDataset

    with suppress(Exception):
        dataset = fetcher.dataset
        while _is_just(dataset, Subset):
            indices, dataset = _picked(dataset.indices, indices), dataset.dataset
        # The program may replace or resize a tensor between two batches.
        state = [(id(x), x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors]
        if vars(fetcher).get("_halfcat_state") != state:
            fetcher._halfcat_dataset, fetcher._halfcat_state = ArrayDataset(tuple(tensors)), state
        collator = collate if fetcher.collate_fn is default_collate else fetcher.collate_fn
        return collator(fetcher._halfcat_dataset.__getitems__(indices))
    return None


def _reads_whole_batches(collate_fn: Any) -> bool:
    return (collate_fn in (default_collate, collate) or type(collate_fn) is Collator) and _is_unchanged(
        _LEAVES
    )


def install(undo: ExitStack) -> None:
    original = _MapDatasetFetcher.fetch

    @wraps(original)
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        indices = possibly_batched_index
        batched = self.auto_collation and (type(indices) is list or getattr(indices, "ndim", 0) == 1)
        if batched and (tensors := _tensors_of(self.dataset)) and _reads_whole_batches(self.collate_fn):
            nbytes = len(indices) * sum(x.nbytes // max(len(x), 1) for x in tensors)
            return route(
                partial(_whole_batch, self, tensors, indices), partial(original, self, indices), nbytes
            )
        return original(self, indices)

    replace(undo, _MapDatasetFetcher, "fetch", fetch)
    own = {
        torch.Tensor: torch_collate.collate_tensor_fn,
        np.ndarray: torch_collate.collate_numpy_array_fn,
        np.generic: _refuse,  # it comes last in the table, and so gets only scalars such as bfloat16's
    }
    for kind, function in own.items():
        if _LEAVES.get(kind, _refuse) is function:
            replace(undo, _LEAVES, kind, _leaf(function))
