"""torch's dtypes and rules, and the work that torch does itself."""

import math
from functools import cache
from importlib import import_module
from operator import call
from typing import Any

import torch
from torch.autograd import forward_ad

from halfcat import settings
from halfcat.backends.base import Backend, is_traced
from halfcat.backends.binding import Arrays
from halfcat.backends.torch import autograd, internals
from halfcat.core.shapes import Shape
from halfcat.core.status import (
    DETACHED,
    INPUT_BYTES,
    MODE_ACTIVE,
    OK,
    ON_DEVICE,
    REQUIRES_GRAD,
    STACK,
    TINY,
    UNAVAILABLE,
    UNSUPPORTED,
)
from halfcat.core.table import encode_dtype
from halfcat.kernels.cuda.regimes import DEFAULT_CUTS, DEFAULT_JOINS
from halfcat.runtime import control

#: A Python autograd function costs about what copying this many bytes saves, and this many more an input.
RECORDED_BYTES, RECORDED_INPUT_BYTES = 8 * 1024 * 1024, 64 * 1024

# While any of these is true, torch has to see the call.
_MODE_TESTS = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._is_any_autocast_enabled,
)
_DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
_settings = settings.current


def _is_plain(tensor: Any) -> bool:
    plain = type(tensor) in TorchBackend.plain_types and tensor.layout is torch.strided
    return plain and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested


def _check_devices(arrays: Arrays, out: Any) -> None:
    named = [(f"input {i}", tensor) for i, tensor in enumerate(arrays)] + [("out", out)]
    for name, tensor in named:
        if isinstance(tensor, torch.Tensor) and tensor.device != arrays[0].device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but input 0 is on {arrays[0].device}: devices cannot be mixed"
            ) from None


def _check_writable(targets: Arrays, sources: Arrays) -> None:
    for i, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if torch.is_grad_enabled() and (target.requires_grad or source.requires_grad):
            raise RuntimeError(f"out= cannot record gradients, but the input or out {i} requires them")
        if target.device != source.device:
            raise RuntimeError(f"out {i} is on {target.device}, but the input is on {source.device}")
        repeats = any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True))
        if (repeats and target.numel()) or (
            not is_traced() and target.is_inference() and not torch.is_inference_mode_enabled()
        ):
            raise RuntimeError(f"out {i} cannot be written: it is expanded, or an inference tensor")


@cache
def _device() -> Any:
    return import_module("halfcat.backends.torch.cuda")


class TorchBackend(Backend):
    name = title = "torch"
    array_type, int32, int64 = torch.Tensor, torch.int32, torch.int64
    plain_types = (torch.Tensor, torch.nn.Parameter)
    plain_joins = (torch.cat, torch.stack)

    def glance(self, arrays: Arrays, work: int) -> int:
        try:
            if arrays[0].is_cuda:
                return ON_DEVICE
            work += (arrays[0].nbytes + INPUT_BYTES) * len(arrays)
            if work < self.tiny_bytes:
                return TINY
        except (AttributeError, RuntimeError, TypeError):  # not a tensor, or one without a size in bytes
            return UNSUPPORTED
        if self.in_mode():
            return MODE_ACTIVE
        return OK if _is_plain(arrays[0]) else UNSUPPORTED

    def in_mode(self) -> bool:
        return is_traced() or forward_ad._current_level >= 0 or any(map(call, _MODE_TESTS))

    def tries_device(self) -> bool:
        return not _settings.delegate or bool(DEFAULT_JOINS or DEFAULT_CUTS)

    def run_on_device(self, entry: str, *arguments: Any) -> Any:
        if self.parameters is None:
            if self.in_mode():
                return MODE_ACTIVE
            self.link_once()
        return UNAVAILABLE if self.parameters is None else _device().run(*self.parameters, entry, *arguments)

    def link(self) -> tuple[Any, ...] | None:
        from halfcat.jit import loader

        found = internals.discover()
        if found is None:
            return None
        library = internals.library()
        for name, exported in internals.FUNCTIONS.items():
            loader.publish(f"halfcat_torch_{name}", library[exported])
        objects = {
            "Tensor": torch.Tensor,
            "Parameter": torch.nn.Parameter,
            "mode_tests": _MODE_TESTS,
            "inference": torch.is_inference_mode_enabled,
            "forward_ad": vars(forward_ad),
            "forward_level": "_current_level",
            "increment_version": torch.autograd.graph.increment_version,
        }
        for name, value in objects.items():
            loader.publish_object(f"halfcat_torch_{name}", value)
        control.share_torch_threads()
        return (found,)

    def dtype_codes(self) -> dict[Any, int]:
        library, dtypes = internals.library(), {name: getattr(torch, name) for name in _DTYPES}
        return {
            dtype: encode_dtype(name, dtype.itemsize, library[f"aoti_torch_dtype_{name}"]())
            for name, dtype in dtypes.items()
        }

    def promote(self, first: Any, second: Any) -> Any:
        return torch.promote_types(first, second)

    def can_cast(self, source: Any, target: Any) -> bool:
        """``torch.can_cast``, which torch.compile cannot read."""
        source_level, target_level = (
            3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
            for dtype in (source, target)
        )
        return source_level <= target_level

    def shapes(self, arrays: Arrays, label: str = "input") -> list[Shape]:
        for i, tensor in enumerate(arrays):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"{label} {i} is a {type(tensor).__name__}, but the first input is a torch tensor: "
                    "arrays and tensors cannot be mixed"
                )
        return [tuple(tensor.shape) for tensor in arrays]

    def may_overlap(self, first: Arrays, second: Arrays) -> bool:
        def spans(tensors: Arrays) -> list[tuple[int, int]]:
            storages = (tensor.untyped_storage() for tensor in tensors)
            return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

        if self.in_mode() or not all(map(_is_plain, (*first, *second))):
            return True
        read = spans(first)
        return any(a < end and start < b for start, end in spans(second) for a, b in read)

    def checked_dtype(self, dtype: Any) -> Any:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype for torch inputs, not {dtype!r}")
        return dtype

    def is_resized(self, out: Any) -> bool:
        return True

    def join_itself(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        if dtype is not None:
            self.checked_dtype(dtype)
            if len({getattr(tensor, "dtype", None) for tensor in arrays}) == 1:  # one cast, not one an input
                return self.join_itself(arrays, dim, mode, None, None).to(dtype)
            self.shapes(arrays)
            arrays = [tensor.to(dtype) for tensor in arrays]
        join: Any = self.plain_joins[mode]
        try:
            return join(arrays, dim) if out is None else join(arrays, dim, out=out)
        except RuntimeError:
            _check_devices(arrays, out)
            raise

    def cut_itself(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        views = whole.unbind(axis) if mode & STACK else whole.split_with_sizes(extents, axis)
        order = torch.contiguous_format if whole.layout is torch.strided else None
        return tuple([view.clone(memory_format=order) for view in views])

    def fill_pieces(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        _check_writable(out, [whole] * len(out))
        if mode & STACK:
            torch.unbind_copy(whole, axis, out=list(out))
        else:
            torch.split_with_sizes_copy(whole, extents, axis, out=list(out))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        if isinstance(value, torch.Tensor):
            return value if dtype is None else value.to(dtype)
        return torch.tensor(value, dtype=dtype, device="cpu")

    def held(self, fill: Any, dtype: Any) -> Any:
        """In plain Python, so that it works under any mode."""
        fill = fill.item() if hasattr(fill, "item") else fill
        if not isinstance(fill, int | float):
            return fill if isinstance(fill, complex) and dtype.is_complex else None
        if not (dtype.is_floating_point or dtype.is_complex):
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            return int(fill) if low <= fill <= high and fill == int(fill) else None
        limits = torch.finfo(dtype)
        if fill != fill or (abs(fill) == math.inf and "fn" not in str(dtype)):  # "fn": finite or NaN
            return fill
        rounds = abs(fill) < limits.max * (1 + limits.eps / 4) or abs(fill) <= limits.max
        return float(max(min(fill, limits.max), limits.min)) if rounds else None

    def pad_itself(self, array: Any, shape: Shape, box: tuple[slice, ...], fill: Any) -> Any:
        padded = array.new_full(shape, fill)
        padded[box] = array
        return padded

    def record_padding(self, result: Any, arrays: Arrays, boxes: list[tuple[slice, ...]]) -> Any:
        return autograd.padded(result, arrays, boxes)

    def assign(self, targets: Arrays, sources: Arrays) -> None:
        _check_writable(targets, sources)
        for target, source in zip(targets, sources, strict=True):
            (target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)

    def is_worth_recording(self, arrays: Arrays, pieces: int) -> bool:
        try:
            nbytes = sum([tensor.nbytes for tensor in arrays])
        except (AttributeError, RuntimeError):  # not a tensor, or one without a size in bytes
            return False
        return not _settings.delegate or nbytes >= RECORDED_BYTES + pieces * RECORDED_INPUT_BYTES

    def join_recorded(self, arrays: Arrays, dim: int, mode: int, dtype: Any) -> Any:
        inputs = tuple(arrays)
        if not self.is_worth_recording(inputs, len(inputs)):
            return REQUIRES_GRAD
        result = self.run("copy", inputs, dim, mode | DETACHED, dtype, None)
        if not isinstance(result, torch.Tensor):
            return result
        return autograd.joined(result, inputs, dim, stacked=bool(mode & STACK))

    def cut_recorded(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        if not self.is_worth_recording([whole], 0):
            return REQUIRES_GRAD
        pieces = self.cut_on_kernels(whole, axis, mode | DETACHED, extents)
        if type(pieces) is int:
            return pieces
        return autograd.cut(pieces, whole, lambda grads: self.join(grads, axis, mode, None, None))


TORCH = TorchBackend()
