"""Stops torch's Adagrad and SparseAdam before they ruin a float16 table.

They keep squares of gradients in the parameter's dtype. In float16 those and ``eps`` round to zero, and the
first step divides by it.
"""

from typing import Any

import torch

#: An ``eps`` or a first accumulator of at most this is zero in float16.
_VANISHES = 2.0**-25


def _check(optimizer: torch.optim.Optimizer) -> None:
    """A dense gradient passes if the options keep the divisor above zero, or the step is fused."""
    name = "Adagrad" if isinstance(optimizer, torch.optim.Adagrad) else "SparseAdam"
    for group in optimizer.param_groups:
        floor = max(group["eps"], group.get("initial_accumulator_value", 0))
        for param in group["params"]:
            if param.dtype != torch.float16 or param.grad is None:
                continue
            if param.grad.is_sparse or (floor <= _VANISHES and not group.get("fused")):
                raise RuntimeError(
                    f"torch.optim.{name} keeps float16 state for the float16 parameter of shape "
                    f"{tuple(param.shape)}, and its step would divide by squares that round to zero. "
                    f"Use hc.optim.{name}, which takes the same arguments and keeps float32 state."
                )


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """A hook for every optimizer. ``args`` start with the optimizer."""
    if not isinstance(optimizer, torch.optim.Adagrad | torch.optim.SparseAdam):
        return None
    closure = args[1] if args[1:] else kwargs.get("closure")
    if closure is None:
        return _check(optimizer)

    def checked() -> Any:
        loss = closure()
        _check(optimizer)
        return loss

    return ((optimizer, checked, *args[2:]), kwargs) if args[1:] else (args, {**kwargs, "closure": checked})
