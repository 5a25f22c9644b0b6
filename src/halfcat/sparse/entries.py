"""Merges the entries of sparse tensors: on the kernels, or with torch's operations on any device."""

import torch

from halfcat.backends.torch.backend import TORCH
from halfcat.core.shapes import Shape
from halfcat.dispatch import call
from halfcat.ops.indexing import check_range
from halfcat.ops.sparse import CHECK, COPY, GROUP, INTERSECT, LOCATE, MATCH, MERGE, SEARCH

Tensor = torch.Tensor
#: Indices and values, with a column of the one and a row of the other for each entry.
Entries = tuple[Tensor, Tensor]


def entries_of(tensor: Tensor) -> Entries:
    return tensor._indices(), tensor._values()


def as_tensor(entries: Entries, shape: Shape) -> Tensor:
    """The sparse tensor of sorted, distinct entries."""
    device = entries[1].device
    return torch.sparse_coo_tensor(*entries, shape, device=device, is_coalesced=True, check_invariants=False)


def with_values(sparse: Tensor, values: Tensor) -> Tensor:
    """The entries of a coalesced tensor, with other values."""
    indices, shape = sparse._indices(), (*sparse.shape[: sparse.sparse_dim()], *values.shape[1:])
    if (copy := call(COPY, TORCH, None, (shape, indices))) is None:
        check_indices(indices, shape)
        copy = indices.clone()
    return as_tensor((copy, values.contiguous()), shape)


def check_indices(indices: Tensor, shape: Shape) -> None:
    """torch builds a sparse tensor without looking at its indices."""
    if call(CHECK, TORCH, None, (shape, indices)) is None and TORCH.has_values(indices):
        for d, row in enumerate(indices):
            check_range(row, shape[d], f"sparse dim {d}")


def wrapped(index: Tensor, size: int, axis: int) -> Tensor:
    """A vector of indices into a dim, checked, and counted from the front."""
    if call(CHECK, TORCH, None, ((size,), index[None])) is not None:
        return index.clone()  # the backward pass reads it, after the caller may have changed it
    check_range(index, size, f"dim {axis}", wraps=True)
    return index.where(index >= 0, index + size)


def positions(indices: Tensor, shape: Shape) -> Tensor:
    """Each entry's position once the sparse dims are flattened."""
    if (found := call(LOCATE, TORCH, None, (shape, indices))) is None:
        check_indices(indices, shape)
        found = indices.new_zeros(indices.shape[1])
        for row, size in zip(indices, shape, strict=False):
            torch.add(row, found, alpha=size, out=found)
    return found


def _matches(row: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The pairs of positions at which two vectors are equal, in order."""
    if found := call(MATCH, TORCH, None, (row, wanted)):
        return found
    # Sorted, the places that name one key are a run.
    keys, places = wanted.sort(stable=True)
    first = torch.searchsorted(keys, row)
    counts = torch.searchsorted(keys, row, right=True) - first
    sources = torch.repeat_interleave(counts)
    runs = (first - counts.cumsum(0) + counts)[sources] + torch.arange(len(sources), device=row.device)
    return sources, places[runs]


def named_entries(sparse: Tensor, axis: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """For each place of ``index`` and each entry that it names on a sparse dim: the entry, and the place."""
    indices, shape = sparse._indices(), sparse.shape
    row, is_sorted = indices[axis].contiguous(), axis == 0 and sparse.is_coalesced()
    found = call(SEARCH, TORCH, None, (row, index, shape[0])) if is_sorted else None
    if not found or sparse.sparse_dim() > 1:  # the search checks the ends of its row, and so all of that row
        check_indices(indices, shape)
    return found or _matches(row, index)


def places_of(indices: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """The distinct columns in order, and for each column its place among them."""
    if found := call(GROUP, TORCH, None, (shape, indices)):
        return found
    check_indices(indices, shape)
    count = indices.shape[1]
    order = torch.arange(count, device=indices.device)
    for row in reversed(indices.unbind()):  # a dim at a time, since one key for all could overflow
        order = order[row[order].argsort(stable=True)]
    ordered, opens = indices[:, order], torch.ones(count, dtype=torch.bool, device=indices.device)
    opens[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(0)
    return ordered[:, opens], torch.empty_like(order).scatter_(0, order, opens.cumsum(0) - 1)


def wide_sums(count: int, places: Tensor, terms: Tensor) -> Tensor:
    """``count`` totals of wide terms. Unlike ``index_add_``, this adds in a fixed order on CUDA too."""
    totals = terms.new_full((count, *terms.shape[1:]), -0.0)
    return totals.index_add_(0, places, terms) if terms.is_cpu else totals.index_put_((places,), terms, True)


def merge_in_torch(
    shape: Shape, lists: list[Entries], alpha: float, dtype: torch.dtype, product: bool
) -> Entries:
    """``merge`` for any device and shape, whose values may already be wide."""
    indices, places = places_of(torch.cat([indices for indices, _ in lists], 1), shape)
    terms, count = [TORCH.widen(values) for _, values in lists], indices.shape[1]
    if product:
        sides = places.split([len(side) for side in terms])
        shared = (sides[0].bincount(minlength=count) > 0) & (sides[1].bincount(minlength=count) > 0)
        first, second = (wide_sums(count, *side)[shared] for side in zip(sides, terms, strict=True))
        return indices[:, shared], TORCH.narrow(first * second, dtype)
    terms[-1] = terms[-1] if alpha == 1 else terms[-1] * alpha
    totals = wide_sums(count, places, torch.cat(terms) if terms[1:] else terms[0])
    return indices, TORCH.narrow(totals, dtype)


def merge(shape: Shape, lists: list[Entries], alpha: float = 1, *, product: bool = False) -> Entries:
    """The sum of one or two lists, of which the last counts ``alpha`` times, or the product of two."""
    filled = [entries for entries in lists if len(entries[1])]
    if len(lists) == 1 and not filled:
        return lists[0][0].clone(), lists[0][1].clone()
    if len(lists) == 2 and len(filled) < 2 and not product:
        return merge(shape, lists[:1]) if len(lists[0][1]) else merge(shape, lists[1:], alpha)
    pairs = [part for indices, values in reversed(lists) for part in (indices, values.contiguous())]
    result = call(INTERSECT if product else MERGE, TORCH, None, (shape, alpha, *pairs))
    return result or merge_in_torch(shape, lists, alpha, lists[0][1].dtype, product)
