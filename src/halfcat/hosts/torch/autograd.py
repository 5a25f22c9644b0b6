"""Gradients for results that the kernels have already computed. Each backward is differentiable."""

from collections.abc import Callable
from typing import Any

import torch

from halfcat.plan.shapes import is_skipped


class Joined(torch.autograd.Function):
    """The gradient of each input is a view of the result's, as in torch."""

    @staticmethod
    def forward(ctx: Any, made: tuple[torch.Tensor, int, bool], *inputs: torch.Tensor) -> torch.Tensor:
        result, ctx.dim, stacked = made
        ctx.shapes = None if stacked else [tensor.shape for tensor in inputs]
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.shapes is None:
            return (None, *grad.unbind(ctx.dim))
        skipped = [is_skipped(shape, len(shape)) for shape in ctx.shapes]
        extents = [0 if skip else shape[ctx.dim] for shape, skip in zip(ctx.shapes, skipped, strict=True)]
        parts = grad.split_with_sizes(extents, ctx.dim)
        return (None, *(part.reshape(0) if skip else part for part, skip in zip(parts, skipped, strict=True)))


class Padded(torch.autograd.Function):
    """The gradient of each input is a view of its box of the result's."""

    @staticmethod
    def forward(ctx: Any, made: tuple[torch.Tensor, list[Any]], *inputs: torch.Tensor) -> torch.Tensor:
        result, ctx.boxes = made
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (None, *(row[box] for row, box in zip(grad.unbind(), ctx.boxes, strict=True)))


class Cut(torch.autograd.Function):
    """The gradient of the input is the join of the pieces', which autograd makes zeros where unused."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Any, Callable[..., torch.Tensor]], whole: torch.Tensor) -> Any:
        pieces, ctx.join = made
        return pieces

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, ctx.join(grads)
