"""The route of a call: straight to a builtin, or else checked, and then to a builtin or to the backend."""

from sys import modules
from typing import Any

from halfcat.backends import is_tensor
from halfcat.backends.base import DYNAMO, is_traced
from halfcat.core.status import OVERLAP, REQUIRES_GRAD, UNSUPPORTED, UNSUPPORTED_OUT
from halfcat.errors import CastError, ShapeError
from halfcat.math import checks, engine, on_numpy
from halfcat.math.engine import builtins
from halfcat.math.operations import Arguments, Operation

#: For each type that the kernels have taken: the address that the builtins know its backend by.
_known: dict[type, int] = {}


def side_of(*values: Any) -> Any:
    if not any(is_tensor(value) for value in values):
        return on_numpy
    from halfcat.math import on_torch

    return on_torch


def run(operation: Operation, out: Any, args: Arguments) -> Any:
    link = None if DYNAMO in modules and is_traced() else _known.get(type(args[0]))
    if link:
        result = builtins[operation.builtin](link, operation.number, out, args)
        if type(result) is not int:
            return result
    return _run_checked(operation, out, args)


def _on_kernels(side: Any, operation: Operation, out: Any, args: Arguments) -> Any:
    result = engine.call(side.BACKEND, operation.builtin, operation.number, out, args)
    if type(result) is not int and hasattr(args[0], "dtype"):
        _known[type(args[0])] = engine.links[side.BACKEND]
    return result


def _run_checked(operation: Operation, out: Any, args: Arguments) -> Any:
    side = side_of(*args, out)
    args = checks.checked(side, operation, args)
    result: Any = UNSUPPORTED
    if not is_traced() and side.suits_kernels(args):
        result = _on_kernels(side, operation, out, args)
        if type(result) is not int:
            return result
        if result in (UNSUPPORTED_OUT, OVERLAP):
            result = _on_kernels(side, operation, None, args)
        elif result == REQUIRES_GRAD:
            from halfcat.math.gradients import recorded

            result = recorded(operation, out, args)
    if type(result) is int:
        if operation.builtin == "indexed" and side.is_readable(args[2]):
            place = "an input" if operation.name == "put" else f"dim {args[1]}"
            checks.check_range(args[2], args[0].shape[args[1]], place, wraps=operation.wraps)
        result = side.compute(operation, args)
    return result if out is None else written(side, out, result, casts=operation.builtin == "pointwise")


def written(side: Any, out: Any, result: Any, *, casts: bool = False) -> Any:
    """``out``, once it holds ``result``. torch resizes an empty one."""
    (shape,), needed = side.BACKEND.shapes([out], "out"), tuple(result.shape)
    if shape != needed and not (0 in shape and side.BACKEND.is_resized(out)):
        raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
    if not side.same_dtype(out, result) and not (casts and side.BACKEND.can_cast(result.dtype, out.dtype)):
        raise CastError(f"out has dtype {out.dtype}, but {result.dtype} is needed")
    side.assign(out, result)
    return out
