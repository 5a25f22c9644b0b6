"""torch's dtypes and rules, and the work that torch does itself."""

import math
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from halfcat import settings
from halfcat.backends.base import Arrays, Backend, Box, is_traced, ready_to_round
from halfcat.backends.torch import internals
from halfcat.core.modes import STACK
from halfcat.core.shapes import Shape
from halfcat.core.status import INPUT_BYTES, MODE_ACTIVE, OK, ON_DEVICE, TINY, UNSUPPORTED
from halfcat.core.table import encode_dtype
from halfcat.kernels.cuda.regimes import DEFAULT_CUTS, DEFAULT_JOINS
from halfcat.kernels.math.state import DROPPED_BITS
from halfcat.runtime import control

HALVES = (torch.float16, torch.bfloat16)
_DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
_settings, _probed_offsets = settings.current, cache(internals.probe)
# Older releases of torch do not say whether oneDNN has instructions for products of bfloat16.
_capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
_HAS_BFLOAT16_DOT = torch.backends.mkldnn.is_available() and bool(_capabilities.get("avx512_bf16"))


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


class TorchBackend(Backend):
    name, title, library = "torch", "torch", torch
    array_type, int32, int64 = torch.Tensor, torch.int32, torch.int64
    plain_types = (torch.Tensor, torch.nn.Parameter)
    plain_joins = (internals.original("cat"), internals.original("stack"))
    resizes_out = True

    def precheck(self, arrays: Arrays, work: int) -> int:
        try:
            if arrays[0].is_cuda:
                return ON_DEVICE
            work += (arrays[0].nbytes + INPUT_BYTES) * len(arrays)
            if work < self.tiny_bytes:
                return TINY
        except (AttributeError, RuntimeError, TypeError):  # not a tensor, or one without a size in bytes
            return UNSUPPORTED
        if self.defers_loading():
            return MODE_ACTIVE
        return OK if _is_plain(arrays[0]) else UNSUPPORTED

    def in_mode(self) -> bool:
        return is_traced() or internals.in_mode()

    def defers_loading(self) -> bool:
        return self.in_mode() and not internals.MODE_TESTS_FAILURE  # which the probe has to report

    def has_values(self, x: Any) -> bool:
        return self.is_eager(x) and not internals.hides_values()

    def is_eager(self, x: Any) -> bool:
        if not super().is_eager(x) or x.is_meta or torch.jit.is_tracing():
            return False
        try:
            x.untyped_storage().data_ptr()
        except RuntimeError:  # it is sparse, or is a wrapper such as a batched gradient
            return False
        return True

    def needs_gradient(self, values: Arrays) -> bool:
        return torch.is_grad_enabled() and any(torch.is_tensor(x) and x.requires_grad for x in values)

    def tries_device(self) -> bool:
        return not _settings.delegate or bool(DEFAULT_JOINS or DEFAULT_CUTS)

    def run_on_device(self, name: str, mode: int, out: Any, args: tuple[Any, ...], wait: bool) -> Any:
        if not self._is_linked:
            if self.defers_loading():
                return MODE_ACTIVE
            self.link()
        route = import_module("halfcat.backends.torch.cuda")
        return route.run(self.probe(), name, mode, out, args, wait=wait)

    def probe(self) -> tuple[Any, ...]:
        return _probed_offsets()

    def publish(self) -> None:
        from halfcat.jit import loader

        self.probe()
        library = internals.library()
        for name, exported in internals.FUNCTIONS.items():
            loader.publish(f"halfcat_torch_{name}", library[exported])
        for name, value in internals.OBJECTS.items():
            loader.publish_object(f"halfcat_torch_{name}", value)
        control.share_torch_threads()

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

    def is_half(self, dtype: Any) -> bool:
        return dtype in HALVES

    def half_result(self, operands: Arrays) -> Any:
        """Tensors of rank 0 count only if all are."""
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
        dtypes = {x.dtype for x in inexact if x.ndim or x.is_complex()} or {x.dtype for x in inexact}
        has_complex = any(type(value) is complex for value in operands)
        return next(iter(dtypes)) if len(dtypes) == 1 and dtypes <= set(HALVES) and not has_complex else None

    def array(self, value: Any, name: str) -> Any:
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but a torch tensor is needed: "
                "arrays and tensors cannot be mixed"
            )
        return value

    def operand(self, value: Any, name: str) -> Any:
        return value.item() if isinstance(value, np.generic) else self.array(value, name)

    def indices(self, value: Any, like: Any) -> Any:
        if isinstance(value, int | list | tuple | range):
            value = torch.tensor(value, device=like.device)
        index = self.array(value, "index")
        inexact = index.is_floating_point() or index.is_complex()
        if (inexact or index.dtype in (torch.bool, torch.uint64)) and index.numel():
            raise TypeError(f"index has dtype {index.dtype}, but integers that int64 holds are needed")
        return index if index.dtype == torch.int64 else index.long()

    def row_major(self, x: Any) -> Any:
        return x.contiguous()

    def is_row_major(self, x: Any) -> bool:
        return x.is_contiguous()

    def join(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        if dtype is not None:
            self.checked_dtype(dtype)
            if len({getattr(tensor, "dtype", None) for tensor in arrays}) == 1:  # one cast, not one an input
                return self.join(arrays, dim, mode, None, None).to(dtype)
            self.shapes(arrays)
            arrays = [tensor.to(dtype) for tensor in arrays]
        join: Any = self.plain_joins[mode]
        try:
            return join(arrays, dim) if out is None else join(arrays, dim, out=out)
        except RuntimeError:
            _check_devices(arrays, out)
            if not torch.is_autocast_enabled("cpu"):
                raise
        # Autocast changes no join's result, but refuses the half type that is not its own.
        with torch.autocast("cpu", enabled=False):
            return self.join(arrays, dim, mode, None, out)

    def cut(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        views = whole.unbind(axis) if mode & STACK else whole.split_with_sizes(extents, axis)
        order = torch.contiguous_format if whole.layout is torch.strided else None
        return tuple([view.clone(memory_format=order) for view in views])

    def cut_into(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        _check_writable(out, [whole] * len(out))
        if mode & STACK:
            torch.unbind_copy(whole, axis, out=list(out))
        else:
            torch.split_with_sizes_copy(whole, extents, axis, out=list(out))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        if isinstance(value, torch.Tensor):
            return value if dtype is None else value.to(dtype)
        return torch.tensor(value, dtype=dtype, device="cpu")

    def representable(self, fill: Any, dtype: Any) -> Any:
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

    def pad(self, array: Any, shape: Shape, box: Box, fill: Any) -> Any:
        padded = array.new_full(shape, fill)
        padded[box] = array
        return padded

    def assign(self, targets: Arrays, sources: Arrays) -> None:
        _check_writable(targets, sources)
        for target, source in zip(targets, sources, strict=True):
            (target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)

    def update(self, out: Any, result: Any) -> None:
        if out.device != result.device:
            raise RuntimeError(f"out is on {out.device}, but the result is on {result.device}")
        (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    def astype(self, x: Any, dtype: Any) -> Any:
        return x.to(self.checked_dtype(dtype), copy=True)

    def wide_dtype(self, x: Any) -> Any:
        return torch.float32 if x.is_mps else torch.float64

    def widen(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        # On the CPU, only the casts to and from float32 are vectorized.
        return (value.float() if value.is_cpu and value.dtype in HALVES else value).to(self.wide_dtype(value))

    def narrow(self, wide: Any, dtype: Any) -> Any:
        """It is differentiable. torch's own cast would round to float32 first."""
        if wide.dtype != torch.float64 or dtype not in HALVES:
            return wide.to(dtype)
        if wide.requires_grad or not self.is_eager(wide) or internals.in_forward_ad():
            plain = wide.detach() if wide.requires_grad or self.in_mode() else wide
            return ready_to_round(torch, wide, plain).to(dtype)
        bits = wide.view(torch.int64)
        odd = (bits & DROPPED_BITS).add_(DROPPED_BITS).bitwise_or_(bits).bitwise_and_(~DROPPED_BITS)
        return odd.view(torch.float64).float().to(dtype)

    def matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        device = a.device.type
        if a.is_meta or not torch.is_autocast_enabled(device):
            return torch.matmul(a, b, out=out)
        with torch.autocast(device, enabled=False):
            return torch.matmul(a, b, out=out)

    def multiplies_halves(self, x: Any) -> bool:
        return not x.is_cpu or (
            x.dtype == torch.bfloat16 and _HAS_BFLOAT16_DOT and bool(torch.backends.mkldnn.enabled)
        )

    def top_indices(self, x: Any, k: int, largest: bool) -> Any:
        return x.topk(k, largest=largest, sorted=False).indices

    def take_along(self, x: Any, index: Any, axis: int) -> Any:
        return x.gather(axis, index)


TORCH = TorchBackend()
