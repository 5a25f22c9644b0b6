"""Casts between dense buffers whose dtypes are only named, so that bfloat16 needs no import of ml_dtypes."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from halfcat import dispatch
from halfcat.core.table import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, KIND_NAMES
from halfcat.kernels.cpu.registry import kernel_unit
from halfcat.kernels.cpu.state import CONVERT, FIRST, SECOND, THIRD, CopyBlock

_FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
#: By the names of the two dtypes. Releases of ml_dtypes differ in how they round float64 to bfloat16.
_KEYS = {
    (KIND_NAMES[source], KIND_NAMES[target]): CONVERT + source * FIRST + target * SECOND + THIRD
    for source in _FLOATS
    for target in _FLOATS
    if source != target and (source, target) != (FLOAT64, BFLOAT16)
}
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(CopyBlock))
_kernels: dict[int, Callable[..., Any]] = {}


def convert(source: np.ndarray, source_name: str, target: np.ndarray, target_name: str) -> bool:
    """Cast as NumPy does, in the machine's byte order. False, with nothing written, if there is no kernel."""
    key = _KEYS.get((source_name, target_name), 0)

    def link() -> None:
        from halfcat.jit import loader

        (_kernels[key],) = map(_KERNEL, loader.link(kernel_unit(key)).values())

    if key and key not in _kernels:
        dispatch.load(lambda: [kernel_unit(key)], link, dispatch.should_wait())
    if key not in _kernels:
        return False
    _kernels[key](CopyBlock(target=target.ctypes.data, source=source.ctypes.data, rows=1, cols=source.size))
    return True
