"""Takes a math call through torch's modes as one operation, so that the kernels can run it.

A mode is off while it handles an operation. The alternative is a dozen of torch's operations in float64.
"""

import json
from functools import partial
from typing import Any

import torch

from halfcat.backends.torch import internals
from halfcat.backends.torch.backend import TORCH
from halfcat.dispatch import Arguments, call
from halfcat.ops.math import OPERATIONS, Composite, MathOperation

Tensor = torch.Tensor
_TENSOR = "tensor"


def _encoded(value: Any) -> str:
    return _TENSOR if isinstance(value, Tensor) else str(value).removeprefix("torch.")


def _arguments(tensors: list[Tensor], text: str) -> Arguments:
    """``text`` lists them in JSON, where a string stands for the next tensor or names a dtype."""
    left = iter(tensors)
    return tuple(
        next(left) if value == _TENSOR else getattr(torch, value) if isinstance(value, str) else value
        for value in json.loads(text)
    )


def _compute(key: str, tensors: list[Tensor], text: str) -> Tensor:
    return call(OPERATIONS[key], TORCH, None, _arguments(tensors, text))


def _compute_into(key: str, tensors: list[Tensor], text: str, out: Tensor) -> None:
    call(OPERATIONS[key], TORCH, out, _arguments(tensors, text))


for _name, _rest, _function in (
    ("halfcat::math", ") -> Tensor", _compute),
    ("halfcat::math_into", ", Tensor(a!) out) -> ()", _compute_into),
):
    torch.library.define(_name, f"(str operation, Tensor[] tensors, str arguments{_rest}")
    torch.library.impl(_name, "cpu", _function)
    torch.library.register_fake(_name, _function)


def _on_whole_batch(operation: MathOperation, args: list[Any], batched: list[bool]) -> Any:
    whole = operation.over_batch(args, batched)
    return None if whole is None else call(operation, TORCH, None, whole)


def through_modes(operation: MathOperation, out: Any, args: Arguments) -> Any:
    """The result of normalized arguments, or None if it takes torch's own operations."""
    modes = internals.MODE_TESTS
    if modes.is_transformed():
        return internals.under_vmap(partial(_on_whole_batch, operation), args) if out is None else None
    tensors = [x for x in args if isinstance(x, Tensor)]
    touched = tensors if out is None else [*tensors, out]
    if internals.in_forward_ad() or not all(TORCH.is_eager(x) and x.is_cpu for x in touched):
        return None
    if modes.has_dispatch_mode():
        if isinstance(operation, Composite) or TORCH.needs_gradient(touched) or complex in map(type, args):
            return None
        described = operation.key, tensors, json.dumps(args, default=_encoded)
        if out is None:
            return torch.ops.halfcat.math(*described)
        torch.ops.halfcat.math_into(*described, out)
        return out

    def function(*given: Any) -> Any:
        return call(operation, TORCH, out, given)

    function.__name__ = function.__qualname__ = operation.name
    return torch.overrides.handle_torch_function(function, (), *args) if modes.has_function_mode() else None
