"""Sparse gradients on their way to a step, and the sums that torch cannot make of float16 ones."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from halfcat import sparse
from halfcat.sparse.entries import positions

Tensor = torch.Tensor


def rows_and_values(grad: Tensor, rowwise: bool) -> tuple[Tensor | None, Tensor]:
    """The gradient as an ``Update`` has it."""
    if not grad.is_sparse:
        return None, grad.contiguous()
    rank = grad.sparse_dim()
    if rank == 1:
        return grad._indices().contiguous(), grad._values().contiguous()
    if rank == 0:
        return None, sparse.to_dense(grad)
    if grad._nnz() == 0:  # as `zero_grad(set_to_none=False)` leaves it
        return grad._indices()[0], grad._values().new_empty((0, *grad.shape[1:]))
    if rowwise:
        raise RuntimeError(f"a gradient has {rank} sparse dims, but rowwise=True needs whole rows, and so 1")
    return positions(grad._indices(), grad.shape), grad._values().contiguous()


def merge_sparse(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is not None and param.grad.is_sparse:
            param.grad = sparse.coalesce(param.grad)


def _add_to_grad(param: Tensor, grads: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Take away the present gradient, and give autograd the sum to store in its place."""
    old, (new,) = param.grad, grads
    if old is None or new is None or not (old.is_sparse and new.is_sparse) or old._nnz() == 0:
        return None
    total, param.grad = sparse.add(old, new), None
    return (total,)


def _before_accumulation(param: Tensor, grad: Tensor | None) -> None:
    """``autograd.grad`` runs a tensor's hooks too, so the sum is left to a hook of the node that accumulates.

    That node must not outlive its graph, since it remembers the shape that the parameter had.
    """
    if grad is not None and grad.is_sparse and param.grad is not None:
        node: Any = torch.autograd.graph.get_gradient_edge(param).node
        if __name__ not in node.metadata:
            node.metadata[__name__] = node.register_prehook(partial(_add_to_grad, param))


class SparseAccumulation:
    """Lets float16 CPU tables accumulate sparse gradients, for as long as it lives."""

    def __init__(self) -> None:
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def include(self, params: Iterable[Tensor]) -> None:
        for param in params:
            is_new = param.dtype == torch.float16 and param not in self._hooks
            if is_new and param.is_cpu and param.requires_grad and param.is_leaf and not is_lazy(param):
                hook = unserializable_hook(partial(_before_accumulation, param))
                self._hooks[param] = param.register_hook(hook)

    def __del__(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
