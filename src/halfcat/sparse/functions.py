"""The functions of ``hc.sparse``. Every sparse result is coalesced. Other dtypes go to torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from halfcat.backends.torch.backend import HALVES, TORCH
from halfcat.core.shapes import checked_axes, checked_axis
from halfcat.errors import ShapeError
from halfcat.joins import UNSET, either_name
from halfcat.math.reductions import Dims
from halfcat.ops.indexing import vector_of
from halfcat.ops.math import real
from halfcat.sparse import halves
from halfcat.sparse.entries import check_indices, wrapped
from halfcat.sparse.halves import merged

Tensor = torch.Tensor
Backward = Callable[..., list[Tensor]]


def _require_sparse(value: Any, name: str) -> None:
    if not isinstance(value, Tensor) or not value.is_sparse:
        found = f"has layout {value.layout}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise TypeError(f"{name} {found}, but a sparse COO torch tensor is needed")


def _require_alike(input: Tensor, other: Tensor) -> None:
    if other.shape != input.shape:
        raise ShapeError(
            f"other has shape {tuple(other.shape)}, but the input's {tuple(input.shape)} is needed"
        )
    if other.device != input.device:
        raise RuntimeError(f"other is on {other.device}, but the input is on {input.device}")
    if input.is_sparse and other.sparse_dim() != input.sparse_dim():
        raise ShapeError(
            f"other has {other.sparse_dim()} sparse dims, but the input's {input.sparse_dim()} are needed"
        )


class _Recorded(torch.autograd.Function):
    """The gradient of a sparse input is sparse."""

    @staticmethod
    def forward(ctx: Any, ours: Callable[..., Tensor], backward: Backward, *tensors: Tensor) -> Tensor:
        result, ctx.gradients = ours(*tensors), backward
        ctx.save_for_backward(result if result.is_sparse else None, *tensors)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, *tensors = ctx.saved_tensors
        if grad.is_sparse != (result is not None):
            grad = halves.densified(grad) if grad.is_sparse else halves.sampled(grad, result)
        return None, None, *ctx.gradients(grad, *tensors)


def _either(
    ours: Callable[..., Tensor], backward: Backward, theirs: Callable[..., Tensor], *tensors: Tensor
) -> Tensor:
    """``ours(*tensors)`` for halves, with the gradients ``backward(grad, *tensors)``; else ``theirs``."""
    first, last = tensors[0], tensors[-1]
    if first.dtype in HALVES and last.dtype == first.dtype:
        records = (first.requires_grad or last.requires_grad) and torch.is_grad_enabled()
        return _Recorded.apply(ours, backward, *tensors) if records else ours(*tensors)
    for tensor in tensors:
        if tensor.is_sparse:
            check_indices(tensor._indices(), tensor.shape)
    result = theirs(*tensors)
    return result.coalesce() if result.is_sparse else result


def coalesce(input: Tensor) -> Tensor:
    """The same tensor with its indices sorted and distinct. A coalesced one is returned as it is.

    >>> ones = torch.ones(4096, dtype=torch.float16)
    >>> repeated = torch.sparse_coo_tensor([[1] * 4096], ones, (3,), check_invariants=True)
    >>> hc.sparse.coalesce(repeated).values()
    tensor([4096.], dtype=torch.float16)
    """
    _require_sparse(input, "input")
    return input if input.is_coalesced() else _either(merged, lambda grad, a: [grad], Tensor.coalesce, input)


def add(input: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    """``input + alpha * other`` for a sparse ``other``. The result is dense if ``input`` is."""
    _require_sparse(other, "other")
    if TORCH.array(input, "input").layout != torch.strided:
        _require_sparse(input, "input")
    _require_alike(input, other)
    alpha = real(alpha, "alpha")

    def backward(grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        return [grad, merged(grad, alpha=alpha) if grad.is_sparse else halves.sampled(grad, b, alpha)]

    ours = partial(merged if input.is_sparse else halves.add_into, alpha=alpha)
    return _either(ours, backward, partial(torch.add, alpha=alpha), input, other)


def mul(input: Tensor, other: Tensor | float) -> Tensor:
    """The product with a number, or with a sparse tensor: then it has the entries that both have."""
    _require_sparse(input, "input")
    if isinstance(other, Tensor) and (other.is_sparse or other.ndim or other.requires_grad):
        _require_sparse(other, "other")
        _require_alike(input, other)
        times = partial(merged, product=True)
        return _either(times, lambda grad, a, b: [times(grad, b), times(grad, a)], torch.mul, input, other)
    factor = real(other.item() if isinstance(other, Tensor) else other, "other")
    scaled = partial(merged, alpha=factor)
    return _either(scaled, lambda grad, a: [scaled(grad)], lambda a: a * factor, input)


def sum(input: Tensor, dim: Dims = None, *, axis: Dims = UNSET) -> Tensor:
    """The sum over some dims or all. As with ``torch.sparse.sum``, it is dense if no sparse dim is left."""
    _require_sparse(input, "input")
    dim = dim if axis is UNSET else either_name(dim, axis, None)
    axes = (() if dim is None else checked_axes(dim, input.ndim)) or tuple(range(input.ndim))
    return _either(
        lambda a: halves.summed(a, axes),
        lambda grad, a: [halves.unsummed(grad, a, axes)],
        lambda a: torch.sparse.sum(a, axes if len(axes) < a.ndim else None),
        input,
    )


def index_select(input: Tensor, dim: int, index: Any) -> Tensor:
    """The slices along a sparse or dense ``dim`` that the vector ``index`` names."""
    _require_sparse(input, "input")
    axis = checked_axis(dim, input.ndim, "the input")
    index, size = vector_of(TORCH.indices(index, input)).to(input.device), input.shape[axis]
    index = wrapped(index, size, axis)
    return _either(
        lambda a: halves.selected(a, axis, index),
        lambda grad, a: [halves.unselected(grad, a.shape, axis, index)],
        lambda a: a.index_select(axis, index),
        input,
    )


def to_dense(input: Tensor) -> Tensor:
    """The dense tensor of the same values."""
    _require_sparse(input, "input")
    return _either(halves.densified, lambda grad, a: [halves.sampled(grad, a)], Tensor.to_dense, input)
