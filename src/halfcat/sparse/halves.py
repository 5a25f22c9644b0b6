"""The operations on checked sparse half tensors, without autograd, and the pieces of their gradients."""

import math

import torch

from halfcat import math as hm
from halfcat.backends.torch.backend import TORCH
from halfcat.joins import stack
from halfcat.sparse.entries import (
    as_tensor,
    check_indices,
    entries_of,
    merge,
    merge_in_torch,
    named_entries,
    positions,
    with_values,
)

Tensor = torch.Tensor


def merged(*tensors: Tensor, alpha: float = 1, product: bool = False) -> Tensor:
    """The sum of one or two tensors, of which the last counts ``alpha`` times, or the product of two."""
    shape = tensors[0].shape
    if len(tensors) == 1 and tensors[0].is_coalesced():
        return with_values(tensors[0], hm.mul(tensors[0]._values(), alpha))
    return as_tensor(merge(shape, [entries_of(tensor) for tensor in tensors], alpha, product=product), shape)


def add_into(dense: Tensor, sparse: Tensor, alpha: float, out: Tensor | None = None) -> Tensor:
    """``dense + alpha * sparse``. ``out`` may be ``dense``."""
    (indices, values), shape, rank = entries_of(sparse), sparse.shape, sparse.sparse_dim()
    if rank == 1:
        return hm.index_add(dense, 0, indices[0], values, alpha=alpha, out=out)
    rows, flat = positions(indices, shape), (math.prod(shape[:rank]), *shape[rank:])
    if out is not None and out.is_contiguous():
        target = out.view(flat)
        hm.index_add(
            target if out is dense else dense.reshape(flat), 0, rows, values, alpha=alpha, out=target
        )
        return out
    result = hm.index_add(dense.reshape(flat), 0, rows, values, alpha=alpha).resize_(shape)
    return result if out is None else out.copy_(result)


def densified(sparse: Tensor) -> Tensor:
    zero = torch.zeros((), dtype=sparse.dtype, device=sparse.device)
    return add_into(zero.expand(sparse.shape), sparse, 1)


def sampled(dense: Tensor, pattern: Tensor, alpha: float = 1) -> Tensor:
    """``alpha * dense``, only where ``pattern`` has entries."""
    indices = merged(pattern)._indices()
    values = dense[tuple(indices)] if len(indices) else dense.expand(indices.shape[1], *dense.shape)
    return as_tensor((indices, hm.mul(values, alpha)), pattern.shape)


def summed(sparse: Tensor, axes: tuple[int, ...]) -> Tensor:
    (indices, values), rank = entries_of(sparse), sparse.sparse_dim()
    kept, dense_axes = [d for d in range(rank) if d not in axes], [d - rank + 1 for d in axes if d >= rank]
    if 0 < len(kept) == rank and sparse.is_coalesced():
        return with_values(sparse, hm.sum(values, tuple(dense_axes)))
    check_indices(indices, sparse.shape)
    if not kept:
        return hm.sum(values, (0, *dense_axes))
    shape = tuple([size for d, size in enumerate(sparse.shape) if d not in axes])
    indices = indices[kept[0] : kept[-1] + 1] if kept[-1] - kept[0] < len(kept) else indices[kept]
    if not dense_axes:
        return as_tensor(merge(shape, [(indices, values)]), shape)
    wide = (indices, hm.sum(values, tuple(dense_axes), dtype=TORCH.wide_dtype(values)))
    return as_tensor(merge_in_torch(shape, [wide], 1, values.dtype, product=False), shape)


def unsummed(grad: Tensor, sparse: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The gradient of ``summed``."""
    if grad.is_sparse:
        return torch.ops.aten._sparse_sum_backward(merged(grad), merged(sparse), axes)
    kept = [1 if d in axes else size for d, size in enumerate(sparse.shape)]
    return sampled(grad.reshape(kept).expand(sparse.shape), sparse)


def selected(sparse: Tensor, axis: int, index: Tensor) -> Tensor:
    (indices, values), rank = entries_of(sparse), sparse.sparse_dim()
    shape = (*sparse.shape[:axis], len(index), *sparse.shape[axis + 1 :])
    if axis >= rank:
        check_indices(indices, sparse.shape)
        return as_tensor(merge(shape, [(indices, hm.index_select(values, axis - rank + 1, index))]), shape)
    sources, places = named_entries(sparse, axis, index)
    chosen = stack([places if d == axis else indices[d].take(sources) for d in range(rank)])
    return as_tensor(merge(shape, [(chosen, hm.index_select(values, 0, sources))]), shape)


def unselected(grad: Tensor, shape: torch.Size, axis: int, index: Tensor) -> Tensor:
    """The gradient of ``selected``."""
    (indices, values), rank = entries_of(grad), grad.sparse_dim()
    if axis >= rank:
        zeros = values.new_zeros(()).expand(len(values), *shape[rank:])
        values = hm.index_add(zeros, axis - rank + 1, index, values)
    else:
        indices = indices.clone()
        indices[axis] = index[indices[axis]]
    return as_tensor(merge(shape, [(indices, values)]), shape)
