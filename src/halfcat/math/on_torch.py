"""torch's side of ``hc.math``: its arguments, and the work that it does itself."""

from typing import Any

import numpy as np
import torch

from halfcat.backends.base import is_traced
from halfcat.backends.torch.backend import TORCH
from halfcat.math import operations as ops
from halfcat.math.operations import Arguments, Operation, is_number

BACKEND = TORCH
NO_DIMS_MEANS_ALL = True
HALVES = (torch.float16, torch.bfloat16)


def is_half(dtype: Any) -> bool:
    return dtype in HALVES


def array(value: Any, name: str) -> Any:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but a torch tensor is needed: "
            "arrays and tensors cannot be mixed"
        )
    return value


def operand(value: Any, name: str) -> Any:
    """A tensor, or a NumPy scalar as the Python number that torch takes it for."""
    return value.item() if isinstance(value, np.generic) else array(value, name)


def indices(value: Any, x: Any) -> Any:
    if isinstance(value, int | list | tuple | range):
        value = torch.tensor(
            value, dtype=torch.int64 if value in ([], (), range(0)) else None, device=x.device
        )
    index = array(value, "index")
    if index.is_floating_point() or index.is_complex() or index.dtype in (torch.bool, torch.uint64):
        raise TypeError(f"index has dtype {index.dtype}, but integers that int64 holds are needed")
    return index if index.dtype == torch.int64 else index.long()


def same_dtype(first: Any, second: Any) -> bool:
    return first.dtype == second.dtype


def row_major(x: Any) -> Any:
    return x.contiguous()


def is_row_major(x: Any) -> bool:
    return x.is_contiguous()


def is_readable(x: Any) -> bool:
    """Whether Python may branch on a tensor's values."""
    if is_traced() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return type(x) in BACKEND.plain_types and not x.is_meta and not torch._C._len_torch_dispatch_stack()


def _first_tensor(args: Arguments) -> torch.Tensor:
    return next(value for value in args if isinstance(value, torch.Tensor))


def suits_kernels(args: Arguments) -> bool:
    """Whether to load the kernels for these arguments, which cannot be done while a mode is active."""
    first = args[0] if isinstance(args[0], torch.Tensor) else _first_tensor(args)
    plain = first.dtype in HALVES and first.is_cpu and type(first) in BACKEND.plain_types
    return plain and (BACKEND.loaded or not BACKEND.in_mode())


def joins_to_cast(x: Any, dtype: Any) -> bool:
    """Whether a join of ``x`` alone is a faster ``astype``. It would not keep another memory order."""
    pair = (x.dtype, dtype)
    return torch.float32 in pair and any(map(is_half, pair)) and x.is_cpu and x.is_contiguous()


def astype(x: Any, dtype: Any) -> Any:
    BACKEND.checked_dtype(dtype)
    return x.to(dtype, copy=True)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float32 if x.is_mps else torch.float64)


def narrowed(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round once, and differentiably, where torch's own cast would round to float32 first."""
    return (ops.ready_to_round(torch, wide, wide.detach()) if wide.dtype == torch.float64 else wide).to(dtype)


def _itself(operation: Operation, args: Arguments) -> Any:
    function = getattr(torch, operation.name)
    if operation.builtin == "pointwise" and is_number(args[0]):
        like = _first_tensor(args)
        dtype = like.dtype if like.is_floating_point() and type(args[0]) is not complex else None
        args = (torch.tensor(args[0], dtype=dtype, device=like.device), *args[1:])
    if operation is ops.ADD_SCALED or operation is ops.INDEX_ADD:
        return function(*args[:-1], alpha=args[-1])
    if operation is ops.CLAMP and any(isinstance(bound, torch.Tensor) for bound in args[1:]):
        return args[0].clamp(min=args[1]).clamp(max=args[2]) if any(map(is_number, args)) else function(*args)
    if operation is ops.PUT or operation is ops.PUT_ADD:
        return function(args[0], args[2], args[3], operation is ops.PUT_ADD)
    if operation.builtin == "reduction" and args[1] is None:
        return function(args[0], tuple(range(args[0].ndim)), args[2])
    return function(*args)


def _half_result(args: Arguments) -> Any:
    """The half dtype that torch would give the result, or None. Tensors of rank 0 count only if all are."""
    inexact = [x for x in args if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]
    dtypes = {x.dtype for x in inexact if x.ndim or x.is_complex()} or {x.dtype for x in inexact}
    has_complex = any(type(value) is complex for value in args)
    return next(iter(dtypes)) if len(dtypes) == 1 and dtypes <= set(HALVES) and not has_complex else None


def compute(operation: Operation, args: Arguments) -> Any:
    """The result of checked arguments by torch's own functions, on halves widened where that matters."""
    if (
        operation in (ops.SCATTER, ops.INDEX_FILL)
        and is_half(args[0].dtype)
        and type(args[3]) in (int, float)
    ):
        # torch would round the number twice, and refuse one that overflows.
        value = narrowed(torch.tensor(args[3], dtype=torch.float64, device="cpu"), args[0].dtype).to(
            args[0].device
        )
        args = (*args[:3], value if operation.on_slices else value.expand(args[2].shape))
    dtype = _half_result(args) if operation.rounds else None
    alike = all(isinstance(value, torch.Tensor) and value.dtype == dtype for value in args)
    if dtype is None or (alike and operation in (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.CLAMP)):
        return _itself(operation, args)
    wide = [widened(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
    result = _itself(operation, tuple(wide))
    if operation is ops.REMAINDER:  # torch gives a zero the sign of the dividend
        result = torch.where(
            result == 0, result.copysign(wide[1]).detach() - (result.detach() - result), result
        )
    return narrowed(result, dtype)


def assign(out: Any, result: Any) -> None:
    """As an in-place operation does, this records gradients."""
    if out.device != result.device:
        raise RuntimeError(f"out is on {out.device}, but the result is on {result.device}")
    (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
