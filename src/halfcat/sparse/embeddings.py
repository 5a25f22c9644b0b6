"""The gradients of half embedding tables. Each function has the arguments of the torch operator it serves,
and gives None for what it leaves to torch.
"""

import torch

from halfcat import math as hm
from halfcat.backends.torch.backend import HALVES, TORCH
from halfcat.sparse.entries import wide_sums

Tensor = torch.Tensor
SUM, MEAN = 0, 1  # torch's numbers for EmbeddingBag's modes


def embedding_dense_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor | None:
    if grad.dtype not in HALVES or grad.numel() == 0:
        return None
    index, terms = indices.reshape(-1).long(), grad.reshape(-1, grad.shape[-1]).contiguous()
    if by_frequency:
        counts = index.bincount(minlength=rows).clamp(min=1)
        result = TORCH.narrow(wide_sums(rows, index, terms.double()) / counts[:, None], grad.dtype)
    else:
        result = hm.index_add(grad.new_zeros(()).expand(rows, grad.shape[-1]), 0, index, terms)
    if 0 <= padding < rows:
        result[padding] = 0
    return result


def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    maxima: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    padding: int = -1,
) -> Tensor | None:
    """Bags are averaged, and padding is dropped, before the gradient is repeated for each index.

    ``bags`` has the bag of each index, or is empty if the forward pass did not need that.
    """
    only_repeats = sparse and mode == SUM and padding < 0  # which torch does as fast
    if grad.dtype not in HALVES or mode not in (SUM, MEAN) or only_repeats or by_frequency:
        return None
    if indices.ndim != 1 or grad.numel() == 0 or indices.numel() == 0:
        return None
    count = len(indices)
    if len(bags) == 0:
        bags = offsets[1:].bincount(minlength=count)[:count].cumsum(0)
    if mode == MEAN:
        grad = (grad.float() / bag_sizes[: len(grad), None]).to(grad.dtype)
    if padding >= 0:
        kept = (indices != padding).nonzero().view(-1)
        indices, bags = indices.index_select(0, kept), bags.index_select(0, kept)
        sample_weights = None if sample_weights is None else sample_weights.index_select(0, kept)
    terms = hm.index_select(grad, 0, bags)
    if sample_weights is not None:
        hm.mul(terms, sample_weights[:, None], out=terms)
    if sparse:
        return torch.sparse_coo_tensor(
            indices.long()[None], terms, (rows, grad.shape[1]), check_invariants=False
        )
    return embedding_dense_backward(terms, indices, rows, padding, False)
