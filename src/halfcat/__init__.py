"""Fast joins, cuts and batches of NumPy arrays and PyTorch tensors, half precision first."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from halfcat.batches import Collator, collate
from halfcat.buffer import Buffer
from halfcat.copying import contiguous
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
    from halfcat import optim as optim
    from halfcat import sparse as sparse
    from halfcat.data import ArrayDataset, Loader, Ragged, Shards, take
    from halfcat.overrides import enable
    from halfcat.warming import warm_up

__all__ = [
    "ArrayDataset",
    "AxisError",
    "Buffer",
    "Collator",
    "Loader",
    "Ragged",
    "ShapeError",
    "Shards",
    "cat",
    "chunk",
    "collate",
    "contiguous",
    "empty_cache",
    "enable",
    "explain",
    "options",
    "pad_stack",
    "split",
    "stack",
    "take",
    "unstack",
    "warm_up",
]
_LAZY_MODULES = ("caffe2", "distributed", "files", "math", "optim", "sparse")
#: The module of each name that is imported on first use.
_LAZY_NAMES = {
    **dict.fromkeys(("ArrayDataset", "Loader", "Ragged", "Shards", "take"), "data"),
    "enable": "overrides",
    "warm_up": "warming",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _LAZY_MODULES:
        return import_module(f"halfcat.{name}")
    if name in _LAZY_NAMES:
        value = globals()[name] = getattr(import_module(f"halfcat.{_LAZY_NAMES[name]}"), name)
        return value
    raise AttributeError(f"module 'halfcat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES, *_LAZY_NAMES})
