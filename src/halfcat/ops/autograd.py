"""Records a math operation's result with torch's autograd, by the operation's own derivatives."""

from dataclasses import dataclass
from typing import Any

import torch

from halfcat.backends.base import Backend
from halfcat.backends.torch.internals import MODE_TESTS, in_forward_ad
from halfcat.dispatch import Arguments, call
from halfcat.ops.math import MathOperation, first_half, needs_of

Tensor = torch.Tensor


@dataclass(frozen=True)
class _Request:
    operation: MathOperation
    backend: Backend
    #: The parameters whose values the backward pass needs.
    needed: set[str]


def _compute(request: _Request, *args: Any) -> Tensor:
    return call(request.operation, request.backend, None, args)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    request, *args = inputs
    named = dict(zip(request.operation.parameters, args, strict=True))
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    ctx.operation, ctx.shapes = request.operation, {name: tensor.shape for name, tensor in tensors.items()}
    ctx.others = {name: value for name, value in named.items() if name not in tensors}
    ctx.names = [name for name in tensors if name in request.needed]
    ctx.save_for_backward(*[tensors[name] for name in ctx.names])


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _compute(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, operation = ctx.others | dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.operation
        return None, *(
            operation.gradient(name, grad, values | {"shape": ctx.shapes[name]}) if wanted else None
            for name, wanted in zip(operation.parameters, ctx.needs_input_grad[1:], strict=True)
        )


class _Transformed(_Recorded):
    """The form that ``torch.func`` takes, which costs more to apply."""

    generate_vmap_rule = True
    forward: Any = staticmethod(_compute)
    setup_context = staticmethod(_save)


def recorded(operation: MathOperation, backend: Backend, out: Any, args: Arguments) -> Any:
    """The result of normalized arguments that require gradients, or None if torch has to record it."""
    if first_half(backend, args) is None or in_forward_ad() or torch.jit.is_tracing():
        return None
    if operation.derivatives is None:
        return call(operation, backend, None, tuple(x.detach() if isinstance(x, Tensor) else x for x in args))
    named = dict(zip(operation.parameters, args, strict=True))
    operands = {name: named[name] for name in operation.derivatives if isinstance(named[name], Tensor)}
    if not all(type(x) in backend.plain_types and x.is_floating_point() for x in operands.values()):
        return None
    # Under nested transforms, `requires_grad` speaks only for the innermost.
    wanted = [name for name, x in operands.items() if x.requires_grad or MODE_TESTS.is_transformed()]
    needed = {need for name in wanted for need in needs_of(operation.derivatives[name])}
    # The backward pass needs an input as it is now, and not as `out` will leave it.
    args = tuple(
        x.clone() if x is out and x is not None and name in needed else x for name, x in named.items()
    )
    function = _Transformed if backend.in_mode() else _Recorded
    return function.apply(_Request(operation, backend, needed), *args)
