"""Fast joins, cuts and batches of NumPy arrays and PyTorch tensors, half precision first."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from halfcat.batches import Collator, collate
from halfcat.buffer import Buffer
from halfcat.cuts import chunk, split, unstack
from halfcat.errors import AxisError, ShapeError
from halfcat.explanation import explain
from halfcat.joins import cat, stack
from halfcat.padding import pad_stack
from halfcat.runtime.control import empty_cache
from halfcat.settings import options

if TYPE_CHECKING:
    from halfcat import caffe2 as caffe2
    from halfcat import distributed as distributed
    from halfcat import files as files
    from halfcat import math as math
    from halfcat import sparse as sparse

__all__ = [
    "AxisError",
    "Buffer",
    "Collator",
    "ShapeError",
    "cat",
    "chunk",
    "collate",
    "empty_cache",
    "explain",
    "options",
    "pad_stack",
    "split",
    "stack",
    "unstack",
]
_LOADED_ON_FIRST_USE = ("caffe2", "distributed", "files", "math", "sparse")


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_FIRST_USE:
        return import_module(f"halfcat.{name}")
    raise AttributeError(f"module 'halfcat' has no attribute {name!r}")
