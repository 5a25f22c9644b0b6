"""Arrays for the suites: one description, the same values and strides in each installed backend."""

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

torch: Any = import_module("torch") if find_spec("torch") else None
BACKENDS = ("numpy", "torch") if torch else ("numpy",)

_NOISE = np.random.default_rng(0).uniform(0, 255, 100_003).astype(np.float32)


def dtype_in(backend: str, name: str) -> Any:
    if backend == "torch":
        return getattr(torch, name)
    return np.dtype(getattr(import_module("ml_dtypes"), name) if name == "bfloat16" else name)


def filled(shape: tuple[int, ...], dtype: str = "float16", salt: int = 0) -> np.ndarray:
    """Values from 0 to 255 that differ with ``salt`` and repeat with a long prime period."""
    count = math.prod(shape)
    values = _NOISE.take(np.arange(salt * 101, salt * 101 + min(count, len(_NOISE))), mode="wrap")
    typed = values > 100 if dtype == "bool" else values.astype(dtype_in("numpy", dtype))
    return np.resize(typed, shape).copy()


def in_backend(backend: str, array: np.ndarray) -> Any:
    """``array`` itself, or a tensor with the same values and strides in memory that torch allocated."""
    if backend == "numpy":
        return array
    if array.flags.c_contiguous:
        raw = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return raw.view(dtype_in(backend, array.dtype.name)).clone()
    strides = [stride // array.itemsize for stride in array.strides]
    span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    raw = np.lib.stride_tricks.as_strided(array.view(f"u{array.itemsize}"), (span,), (array.itemsize,))
    memory = torch.tensor(raw.view(np.uint8)).view(dtype_in(backend, array.dtype.name))
    return memory.as_strided(array.shape, strides)


def same_bits(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(same_bits, ours, theirs))
    if (type(ours), ours.dtype, ours.shape) != (type(theirs), theirs.dtype, theirs.shape):
        return False
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}"))
    integers = getattr(torch, f"int{8 * ours.itemsize}")
    return torch.equal(ours.detach().view(integers), theirs.detach().view(integers))
