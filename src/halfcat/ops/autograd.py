"""Records a math operation's result with torch's autograd, by the operation's own derivatives."""

from typing import Any

import torch

from halfcat.backends.base import Backend
from halfcat.dispatch import Arguments, call
from halfcat.ops.math import MathOperation, needs_of

Tensor = torch.Tensor


class _Recorded(torch.autograd.Function):
    """``apply((operation, backend, needed), *args)``, where ``needed`` names the arguments to save."""

    @staticmethod
    def forward(ctx: Any, request: tuple[MathOperation, Backend, set[str]], *args: Any) -> Tensor:
        operation, backend, needed = request
        named = dict(zip(operation.parameters, args, strict=True))
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        ctx.operation, ctx.shapes = operation, {name: tensor.shape for name, tensor in tensors.items()}
        ctx.others = {name: value for name, value in named.items() if name not in tensors}
        ctx.names = [name for name in tensors if name in needed]
        ctx.save_for_backward(*[tensors[name] for name in ctx.names])
        return call(operation, backend, None, args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, operation = ctx.others | dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.operation
        return None, *(
            operation.gradient(name, grad, values | {"shape": ctx.shapes[name]}) if wanted else None
            for name, wanted in zip(operation.parameters, ctx.needs_input_grad[1:], strict=True)
        )


def recorded(operation: MathOperation, backend: Backend, out: Any, args: Arguments) -> Any:
    """The result of normalized arguments that require gradients, or None if torch has to record it."""
    if operation.derivatives is None:
        return call(operation, backend, None, tuple(x.detach() if isinstance(x, Tensor) else x for x in args))
    named = dict(zip(operation.parameters, args, strict=True))
    operands = {name: named[name] for name in operation.derivatives if isinstance(named[name], Tensor)}
    if len({x.dtype for x in operands.values()}) > 1 or not all(
        type(x) in backend.plain_types for x in operands.values()
    ):
        return None
    derivatives = [operation.derivatives[name] for name, x in operands.items() if x.requires_grad]
    needed = {name for derivative in derivatives for name in needs_of(derivative)}
    # The backward pass needs an input as it is now, and not as `out` will leave it.
    args = tuple(
        x.clone() if x is out and x is not None and name in needed else x for name, x in named.items()
    )
    return _Recorded.apply((operation, backend, needed), *args)
