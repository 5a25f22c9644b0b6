"""Gradients for results that the kernels have already computed. Each backward is differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from halfcat.core.shapes import is_skipped


class _Recorded(torch.autograd.Function):
    """``apply((result, distribute), *inputs)``, where ``distribute(*grads)`` gives the inputs' gradients."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Any, Callable[..., Any]], *inputs: torch.Tensor) -> Any:
        result, ctx.distribute = made
        ctx.set_materialize_grads(False)  # optimizers tell an undefined gradient from a zero one
        return result

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return (None, *ctx.distribute(*grads))


def joined(result: torch.Tensor, inputs: Sequence[torch.Tensor], dim: int, *, stacked: bool) -> torch.Tensor:
    """The gradient of each input is a view of the result's, as in torch."""
    if stacked:
        return _Recorded.apply((result, lambda grad: grad.unbind(dim)), *inputs)
    shapes = [tensor.shape for tensor in inputs]
    skipped = [is_skipped(shape, len(shape)) for shape in shapes]
    extents = [0 if skip else shape[dim] for shape, skip in zip(shapes, skipped, strict=True)]

    def distribute(grad: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(grad.split_with_sizes(extents, dim), skipped, strict=True)
        return [part.reshape(0) if skip else part for part, skip in parts]

    return _Recorded.apply((result, distribute), *inputs)


def padded(
    result: torch.Tensor, inputs: Sequence[torch.Tensor], boxes: list[tuple[slice, ...]]
) -> torch.Tensor:
    """The gradient of each input is a view of its box of the result's."""

    def inside(row: torch.Tensor, box: tuple[slice, ...]) -> torch.Tensor:
        for dim, part in enumerate(box):  # indexing makes an alias of a full box, which cannot be batched
            row = row.narrow(dim, part.start, part.stop - part.start)
        return row

    return _Recorded.apply((result, lambda grad: map(inside, grad.unbind(), boxes)), *inputs)


def cut(pieces: tuple[torch.Tensor, ...], whole: torch.Tensor, join: Callable[..., torch.Tensor]) -> Any:
    """The gradient of the whole is the join of the pieces', with zeros for those that were not used."""
    shapes = [piece.shape for piece in pieces]

    def distribute(*grads: torch.Tensor | None) -> list[torch.Tensor]:
        zero = next(grad for grad in grads if grad is not None).new_zeros(())
        return [
            join([zero.expand(s) if grad is None else grad for grad, s in zip(grads, shapes, strict=True)])
        ]

    return _Recorded.apply((pieces, distribute), whole)
