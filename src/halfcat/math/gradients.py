"""Gradients for the kernels' results: torch's formulas, on ``hc.math`` so that their sums are wide too."""

from math import prod
from typing import Any

import torch

from halfcat import math as hm
from halfcat.core.status import REQUIRES_GRAD
from halfcat.math import operations as ops
from halfcat.math.operations import Arguments, Operation
from halfcat.math.route import run

Tensor = torch.Tensor
# The gradients of these need their inputs' shapes and not their values, which may then change in place.
_LINEAR = (ops.ADD, ops.SUB, ops.ADD_SCALED, ops.SUM, ops.MEAN)


def _clamp(i: int, grad: Tensor, *operands: Any) -> Tensor:
    """By torch's own derivative, whose value where an element equals a bound differs between releases."""
    as_tensors = any(isinstance(bound, Tensor) for bound in operands[1:])

    def prepared(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.detach().expand_as(grad)
        rounded = torch.tensor(x, dtype=torch.float64).to(grad.dtype)  # torch refuses a bound that overflows
        return rounded.to(grad.device) if as_tensors else rounded.item()

    like: list[Any] = [None if x is None else prepared(x) for x in operands]
    with torch.enable_grad():
        like[i].requires_grad_()
        clamped = torch.clamp(*like)
    return torch.autograd.grad(clamped, like[i], grad, create_graph=torch.is_grad_enabled())[0]


def _pointwise(operation: Operation, i: int, grad: Tensor, a: Any, b: Any, third: Any = None) -> Tensor:
    """The gradient of argument ``i``, in the result's shape."""
    if operation is ops.CLAMP:
        return _clamp(i, grad, a, b, third)
    if operation is ops.MUL:
        return hm.mul(grad, a if i else b)
    if operation is ops.DIV:
        return hm.mul(-grad, hm.div(hm.div(a, b), b)) if i else hm.div(grad, b)
    if i == 0 or operation is ops.ADD:
        return grad
    if operation is ops.SUB:
        return -grad
    if operation is ops.ADD_SCALED:
        return hm.mul(grad, third)
    dividend = a.double() if isinstance(a, Tensor) else a
    times = torch.div(dividend, b.double(), rounding_mode="trunc" if operation is ops.FMOD else "floor")
    return (-grad * times).to(grad.dtype)


def _summed_to(grad: Tensor, shape: torch.Size) -> Tensor:
    if grad.shape == shape:
        return grad
    added = grad.ndim - len(shape)
    axes = tuple(d for d in range(grad.ndim) if d < added or shape[d - added] == 1)
    return hm.sum(grad, axes, True).view(shape)


def _reduction(operation: Operation, grad: Tensor, shape: torch.Size, x: Any, dims: Any) -> Tensor:
    axes = tuple(range(len(shape))) if dims is None else dims
    grad = grad.reshape([1 if d in axes else size for d, size in enumerate(shape)])
    if operation is ops.SUM:
        return grad.expand(shape)
    if operation is ops.MEAN:
        return hm.div(grad, prod(shape[d] for d in axes)).expand(shape)
    ties = hm.eq(x, run(operation, None, (x.detach(), dims, True)))
    return (grad.float() / ties.sum(axes, keepdim=True)).to(grad.dtype) * ties


def _indexed(
    operation: Operation, i: int, grad: Tensor, shape: torch.Size, dim: int, index: Tensor
) -> Tensor:
    if operation.wraps:
        index = index.remainder(max(grad.shape[dim], 1))
    if operation is ops.GATHER or operation is ops.INDEX_SELECT:
        spread = hm.scatter_add if operation is ops.GATHER else hm.index_add
        zeros = grad.new_zeros(()).expand(shape)
        return spread(zeros, dim, index, grad)
    if i == 0:
        erase = hm.index_fill if operation is ops.INDEX_FILL else hm.scatter
        return grad if operation.rounds else erase(grad, dim, index, 0)
    if operation is ops.INDEX_FILL:
        return hm.sum(hm.index_select(grad, dim, index.unique()))
    if operation is ops.INDEX_ADD:
        return hm.index_select(grad, dim, index)
    picked = hm.gather(grad, dim, index)
    margins = [side for d in reversed(range(len(shape))) for side in (0, shape[d] - index.shape[d])]
    return torch.nn.functional.pad(picked, margins) if any(margins) else picked


def _gradient(operation: Operation, i: int, grad: Tensor, shape: torch.Size, args: list[Any]) -> Tensor:
    if operation.builtin == "pointwise":
        return _summed_to(_pointwise(operation, i, grad, *args), shape)
    if operation is ops.DOT:
        return hm.mul(args[1 - i], grad)
    if operation.builtin == "reduction":
        return _reduction(operation, grad, shape, *args[:2])
    result = _indexed(operation, i, grad, shape, *args[1:3])
    return hm.mul(result, args[4]) if i and operation is ops.INDEX_ADD and args[4] != 1 else result


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *args: Any) -> Tensor:
        tensors = [value if isinstance(value, Tensor) else None for value in args]
        ctx.operation, ctx.shapes = operation, [None if x is None else x.shape for x in tensors]
        ctx.others = [value if x is None else None for value, x in zip(args, tensors, strict=True)]
        if operation.builtin == "indexed":
            tensors = [x if i == 2 else None for i, x in enumerate(tensors)]
        ctx.save_for_backward(*([None] * len(args) if operation in _LINEAR else tensors))
        return run(operation, None, args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = enumerate(ctx.needs_input_grad[1:])
        return None, *(
            _gradient(ctx.operation, i, grad, ctx.shapes[i], args) if on else None for i, on in wanted
        )


def recorded(operation: Operation, out: Any, args: Arguments) -> Any:
    """The result of checked arguments that require gradients, or a status if they are for the backend."""
    if not operation.keeps_dtype:
        return run(operation, None, tuple(x.detach() if isinstance(x, Tensor) else x for x in args))
    operands = [
        x for i, x in enumerate(args) if isinstance(x, Tensor) and (operation.builtin, i) != ("indexed", 2)
    ]
    if any(x.dtype != operands[0].dtype or type(x) not in (Tensor, torch.nn.Parameter) for x in operands):
        return REQUIRES_GRAD
    if out is not None and operation not in _LINEAR and operation.builtin != "indexed":
        args = tuple(x.clone() if x is out else x for x in args)  # backward needs it as it is now
    return _Recorded.apply(operation, *args)
