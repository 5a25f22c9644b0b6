"""Finds the backend that an array belongs to, without importing torch if the program has not."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from halfcat.backends.base import Backend, is_tensor, is_traced
from halfcat.backends.numpy.backend import NUMPY
from halfcat.core.shapes import joined_shape

#: The plain array types that have been met, for callers that cannot afford a call.
BY_TYPE: dict[type, Backend] = {np.ndarray: NUMPY}


def torch_backend() -> Backend:
    from halfcat.backends.torch.backend import TORCH

    if not is_traced():
        BY_TYPE.update(dict.fromkeys(TORCH.plain_types, TORCH))
    return TORCH


def backend_of(array: object) -> Backend:
    """torch for a tensor. NumPy for all else, since it converts lists and dispatches on duck arrays."""
    return torch_backend() if is_tensor(array) else NUMPY


def backend_for(*values: object) -> Backend:
    """torch if any of these is a tensor."""
    return torch_backend() if any(is_tensor(value) for value in values) else NUMPY


def backend_of_dtype(dtype: object) -> Backend:
    return torch_backend() if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())) else NUMPY


def _listed(arrays: Iterable[Any]) -> list[Any]:
    if is_tensor(arrays) or isinstance(arrays, str | dict | set) or not isinstance(arrays, Iterable):
        raise TypeError(f"the inputs must be a sequence of arrays or tensors, not a {type(arrays).__name__}")
    return list(arrays)


def inputs_of(arrays: Iterable[Any]) -> tuple[Sequence[Any], Backend]:
    """The inputs of a join as a sequence, and the backend of the first."""
    inputs = arrays if isinstance(arrays, (list, tuple)) else _listed(arrays)
    if not inputs:
        joined_shape([], 0, stack=False)
    return inputs, BY_TYPE.get(type(inputs[0])) or backend_of(inputs[0])
