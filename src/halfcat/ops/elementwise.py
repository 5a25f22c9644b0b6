"""Elementwise operations, whose operands broadcast. Any but one may be a Python number."""

import math
from collections.abc import Mapping
from typing import Any

from halfcat.backends.base import Backend, is_traced
from halfcat.core.shapes import broadcasts
from halfcat.dispatch import Arguments
from halfcat.errors import ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import BOUNDS, EXACT_NUMBERS, HALF_RESULT, SCALED
from halfcat.ops import rounding
from halfcat.ops.math import (
    CPU_SLICE,
    WALK,
    MathBuiltin,
    MathOperation,
    is_number,
    real,
    slices_to_widen,
    unit,
)
from halfcat.ops.reduction import summed_to

#: From this size, it pays to find out whether float32 will do for a number.
TRIED_ELEMENTS = 32 * 1024


def _check_broadcast(arrays: list[tuple[str, Any]]) -> None:
    for i, (name, array) in enumerate(arrays):
        for before, other in arrays[:i]:
            for d in range(-1, -1 - min(array.ndim, other.ndim), -1):
                if not broadcasts(array.shape[d], other.shape[d]):
                    shapes = f"its shape is {tuple(array.shape)} and that of {before} is {tuple(other.shape)}"
                    raise ShapeError(
                        f"{name} has size {array.shape[d]} in dim {d}, but size {other.shape[d]} or 1 is "
                        f"needed: {shapes}"
                    )


def _is_array(operand: Any) -> bool:
    """torch.compile cannot look for an attribute of a number that it holds as a symbol."""
    return operand is not None and not is_number(operand)


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _is_real(value: Any) -> bool:
    """Whether it is a real number whose value may be read, which is not so for a trace's symbols."""
    return type(value) in (int, float) and not is_traced()


def _is_exact(value: Any, dtype: Any) -> bool:
    """Whether an operand is of the half ``dtype``, or is a number that it holds."""
    if type(value) in (int, float):
        return not is_traced() and rounding.nearest(value, rounding.format_of(dtype)) == value
    return value is None or getattr(value, "dtype", None) == dtype


class Elementwise(MathOperation):
    """``formula`` is a key of a table in ``kernels.math.formulas``, by default ``name``.

    With ``exact_on_halves``, the libraries' own function rounds once if no operand has to be rounded first.
    """

    builtin = MathBuiltin(unit("pointwise", "pointwise"), (WALK,))
    casts_out = True

    def __init__(
        self,
        name: str,
        parameters: tuple[str, ...] = ("input", "other"),
        *,
        formula: str = "",
        exact_on_halves: bool = False,
        **record: Any,
    ) -> None:
        super().__init__(name, parameters, **record)
        self.formula, self.exact_on_halves = formula or name, exact_on_halves

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        scaled = bool(self.flags & SCALED)
        return unit("formulas", "formula", self.formula, len(self.parameters) - scaled, scaled, variant, kind)

    def _operand(self, backend: Backend, name: str, value: Any) -> Any:
        if name == "alpha":
            return real(value, name)
        is_missing_bound = value is None and self.flags & BOUNDS and name != "input"
        return value if is_number(value) or is_missing_bound else backend.operand(value, name)

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        operands = [self._operand(backend, name, x) for name, x in zip(self.parameters, args, strict=True)]
        arrays = [(name, x) for name, x in zip(self.parameters, operands, strict=True) if _is_array(x)]
        if not arrays:
            raise TypeError(f"{self.name} needs an array or a tensor, but was given only numbers")
        _check_broadcast(arrays)
        return tuple(operands)

    def in_library(self, backend: Backend, args: Arguments) -> Any:
        if backend.name == "torch" and is_number(args[0]):  # which most of torch's functions refuse
            like = next(x for x in args if _is_array(x))
            dtype = like.dtype if like.is_floating_point() and type(args[0]) is not complex else None
            args = (backend.library.tensor(args[0], dtype=dtype, device=like.device), *args[1:])
        return super().in_library(backend, args)

    def wide(self, backend: Backend, args: Arguments) -> Any:
        """The result of operands that have been widened."""
        return self.in_library(backend, args)

    def _suits_float32(self, backend: Backend, args: Arguments, dtype: Any) -> bool:
        """Whether arithmetic on these operands rounds to the same halves from float32 as from float64."""
        if not backend.is_half(dtype) or self.flags & BOUNDS or is_traced():
            return False
        half, inexact = rounding.format_of(dtype), [i for i in (0, 1) if not _is_exact(args[i], dtype)]
        if self.flags & SCALED:
            return not inexact and _is_real(args[2]) and rounding.alpha_suits_float32(args[2], half)
        if not inexact:  # a remainder. torch's is wrong where the quotient overflows float32
            return half == rounding.FLOAT16
        number, x = args[inexact[0]], args[1 - inexact[0]]
        if len(inexact) > 1 or not _is_real(number) or (backend.is_eager(x) and _size(x) < TRIED_ELEMENTS):
            return False
        # torch's CUDA kernel divides by a number by multiplying with its reciprocal.
        is_ieee = self.formula != "div" or getattr(x, "is_cpu", True)
        return is_ieee and rounding.number_suits_float32(self.formula, number, inexact == [0], half)

    def _rounded_once(self, backend: Backend, args: Arguments, dtype: Any) -> Any:
        in_float32 = self._suits_float32(backend, args, dtype)

        def widened(x: Any) -> Any:
            is_single = in_float32 and hasattr(x, "ndim")
            return backend.astype(x, backend.library.float32) if is_single else backend.widen(x)

        def part(operands: Any) -> Any:
            result = self.wide(backend, tuple([widened(x) for x in operands]))
            return backend.astype(result, dtype) if in_float32 else backend.narrow(result, dtype)

        arrays, library = [x for x in args if _is_array(x)], backend.library
        if not all(backend.is_eager(x) for x in arrays) or math.prod(map(_size, arrays)) < CPU_SLICE:
            return part(args)
        shape = library.broadcast_shapes(*[x.shape for x in arrays])
        first = next((x for x in arrays if x.shape == shape), None)
        first = library.broadcast_to(next(x for x in arrays if x.ndim), shape) if first is None else first
        axis, slices = slices_to_widen(backend, [first, *arrays])
        if not slices:
            return part(args)
        result, last = library.empty_like(first, dtype=dtype), axis - len(shape)
        # A function of one half has few enough values to look up. Only torch's float32 is faster than that.
        if len(arrays) == 1 and not (in_float32 and backend.name == "torch"):
            every = backend.astype(library.arange(1 << 16, device=first.device), library.int16).view(dtype)
            table = part([every if x is first else x for x in args])
            for at in slices:
                result[at] = table[backend.astype(first[at].view(library.int16), backend.int32)]
            return result
        is_cut = [getattr(x, "ndim", 0) >= -last and x.shape[last] > 1 for x in args]
        for at in slices:
            where = (..., at[axis], *[slice(None)] * (-1 - last))
            result[at] = part([x[where] if cut else x for x, cut in zip(args, is_cut, strict=True)])
        return result

    def _rounded_dtype(self, backend: Backend, args: Arguments) -> Any:
        """The result's dtype if the kernels would take these dtypes, or None."""
        if self.flags & HALF_RESULT and backend.is_half(args[0].dtype):
            return args[0].dtype
        half = backend.half_result(args)
        if half is not None or not self.flags & EXACT_NUMBERS:
            return half
        dtypes = [x.dtype for x in args if _is_array(x)]
        single = [dtype for dtype in dtypes if dtype == backend.library.float32]
        return single[0] if single and any(backend.is_half(dtype) for dtype in dtypes) else None

    def compute(self, backend: Backend, args: Arguments) -> Any:
        dtype = self._rounded_dtype(backend, args)
        if dtype is None:
            return self.in_library(backend, args)
        if self.flags & BOUNDS:  # rounding keeps the order of values, so it may come first
            half = rounding.format_of(dtype)
            args = tuple([rounding.nearest(x, half) if _is_real(x) else x for x in args])
        with backend.quietly():
            is_exact = not backend.is_half(dtype) or all(_is_exact(x, dtype) for x in args)
            if self.rounds and not (self.exact_on_halves and is_exact):
                return self._rounded_once(backend, args, dtype)
            result = self.in_library(backend, args)
            # Some of ml_dtypes' functions give float32.
            return backend.astype(result, dtype) if self.rounds and result.dtype != dtype else result

    def over_batch(self, args: list[Any], batched: list[bool]) -> Arguments | None:
        ranks = [x.ndim - has for x, has in zip(args, batched, strict=True) if _is_array(x)]
        if 0 in ranks and len({x.dtype for x in args if _is_array(x)}) > 1:  # rank 0 promotes in its own way
            return None
        return tuple(
            x[(slice(None), *[None] * (max(ranks) + 1 - x.ndim))] if has else x
            for x, has in zip(args, batched, strict=True)
        )

    def gradient(self, name: str, grad: Any, values: Mapping[str, Any]) -> Any:
        """A derivative gives the result's shape, which is summed here over the axes that were broadcast."""
        return summed_to(super().gradient(name, grad, values), values["shape"])
