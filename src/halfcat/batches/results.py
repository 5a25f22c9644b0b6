"""The dtype and memory of a field, whose samples may be NumPy's and whose batch torch's, or the reverse."""

import ctypes
import math
import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from halfcat.backends import backend_of_dtype, is_tensor
from halfcat.core.shapes import Shape
from halfcat.ops.copy import empty

#: From this size a field goes into a worker's shared memory. Trades a block's upkeep against the pipe.
SHARED_BYTES = 32 * 1024

# Bytes at an address. One type serves for every length, since ctypes would make a class for each.
_Memory: Any = ctypes.c_char * (sys.maxsize // 2)


@cache
def library(backend: str) -> Any:
    try:
        return import_module(backend)
    except ModuleNotFoundError as error:
        error.add_note('Batches are torch tensors by default. hc.Collator(to="numpy") needs no torch.')
        raise


@cache
def name_of(dtype: Any) -> str:
    """The name that a dtype, a scalar type or a name has in both backends."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return np.dtype(dtype).name


@cache
def dtype_in(backend: str, dtype: Any) -> Any:
    """The backend's dtype of the same name, in the machine's byte order."""
    name = name_of(dtype)
    if backend == "torch":
        found = getattr(library("torch"), name, None)
    else:  # ml_dtypes takes half a second to import
        kind = getattr(np, name, None) or getattr(import_module("ml_dtypes"), name, None)
        found = np.dtype(kind) if isinstance(kind, type) else None
    if not isinstance(found, library(backend).dtype):
        raise TypeError(f"{backend} has no dtype {name}")
    return found


@cache
def is_floating(dtype: Any) -> bool:
    return name_of(dtype).startswith(("float", "bfloat"))


@cache
def is_numeric(dtype: Any) -> bool:
    return is_floating(dtype) or name_of(dtype).startswith(("bool", "int", "uint", "complex"))


def is_plain(array: Any) -> bool:
    """Whether bytes in CPU memory are all that there is to it."""
    if not is_tensor(array):
        return is_numeric(array.dtype) and (type(array) is np.ndarray or type(array) is np.memmap)
    torch = library("torch")
    plain = type(array) is torch.Tensor and array.is_cpu and array.layout is torch.strided
    return plain and not (array.requires_grad or array.is_nested or array.is_quantized)


def worker_outbox() -> ModuleType | None:
    """The ``outbox`` module, in a DataLoader worker."""
    data = sys.modules.get("torch.utils.data")
    if data is None or data.get_worker_info() is None:
        return None
    return _outbox()


@cache
def _outbox() -> ModuleType:
    outbox = import_module("halfcat.batches.outbox")
    outbox.start()
    return outbox


def with_content(backend: str, dtype: Any, content: bytes) -> Any:
    """A vector that owns a copy of these bytes."""
    dtype = dtype_in(backend, dtype)
    if backend == "numpy":
        return np.frombuffer(content, dtype).copy()
    return library(backend).frombuffer(bytearray(content), dtype=dtype).clone()


def _typed(backend: str, raw: np.ndarray, shape: Shape, dtype: Any) -> Any:
    if backend == "numpy":
        return np.ndarray(shape, dtype_in(backend, dtype), raw)
    return library(backend).frombuffer(raw, dtype=dtype_in(backend, dtype)).view(shape)


def allocate(shape: Shape, dtype: Any, to: str, source: str, outbox: Any) -> tuple[Any, Any]:
    """A row-major array of backend ``to``, and one of backend ``source`` to fill it through and then drop.

    In a worker, only a tensor is made in shared memory: torch shares what it sends, and NumPy copies it.
    """
    dtype = dtype_in(to, dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if outbox and to == "torch" and nbytes >= SHARED_BYTES and outbox.start():
        raw = outbox.take(nbytes)
        result = _typed(to, raw, shape, dtype)
        return result, result if source == to else _typed(source, raw, shape, dtype)
    result = empty(backend_of_dtype(dtype), shape, dtype)
    if source == to:
        return result, result
    if to == "numpy" and nbytes:
        return result, _typed(source, result.reshape(-1).view(np.uint8), shape, dtype)
    if to == "torch" and (address := result.data_ptr()):  # after .numpy(), a tensor could never be resized
        return result, np.ndarray(shape, dtype_in(source, dtype), _Memory.from_address(address))
    return result, library(source).empty(shape, dtype=dtype_in(source, dtype), device="cpu")
