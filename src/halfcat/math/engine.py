"""Loads the compiled math code piece by piece, as calls need it, and makes those calls."""

import ctypes
from collections.abc import Callable
from typing import Any

from halfcat.backends.base import Backend
from halfcat.core.status import KERNEL, NO_MEMORY, UNAVAILABLE, UNSUPPORTED_DTYPE
from halfcat.core.table import FLOAT16
from halfcat.kernels.math import state
from halfcat.runtime import control

# For each builtin's module, the (module, function) of the tasks that it hands to threads.
_WALK, _SORT, _SEGMENTS = ("iterator", "walk"), ("grouping", "sort_list"), ("segments", "segment_task")
_TASKS = {
    "pointwise": [_WALK],
    "reduction": [("reduction", "reduce_task")],
    "indexed": [_WALK, _SORT, _SEGMENTS],
    "merge": [_SORT, _SEGMENTS],
    "coordinates": [_SORT, ("coordinates", "scan_task")],
    "nonzero": [],
}


def _not_loaded(*arguments: Any) -> int:
    return UNAVAILABLE


builtins: dict[str, Callable[..., Any]] = dict.fromkeys(_TASKS, _not_loaded)
#: The address of each linked backend's ``BackendCalls``, or 0 where compiled code cannot run.
links: dict[Backend, int] = {}
_kernels = (state.Kernel * state.SLOTS)()


def _load(module: str, unit: str, *parameters: Any) -> list[int]:
    from halfcat.jit import loader

    return list(loader.load(f"halfcat.kernels.math.{module}", f"{unit}_unit", *parameters).values())


def _link(backend: Backend) -> int:
    from halfcat.jit import loader

    backend.load()
    if backend.parameters is None:
        return 0
    codes, functions = backend.dtype_codes(), _load("call", "backend", backend.name, *backend.parameters)
    boolean = next(code for dtype, code in codes.items() if str(dtype) in ("bool", "torch.bool"))
    calls = state.BackendCalls(*functions, codes[backend.int64], boolean, backend.name == "numpy")
    return ctypes.addressof(loader.keep_forever(calls))


def _load_builtin(name: str) -> Callable[..., Any]:
    from halfcat.jit import loader

    loader.publish("halfcat_math_kernels", _kernels)
    for module, task in _TASKS[name]:
        loader.publish(f"halfcat_math_{task}", *_load(module, task))
    return loader.builtin(name, *_load(name, name))


def _load_kernel(slot: int) -> None:
    operation, rest = divmod(slot, state.VARIANTS * state.HALF_KINDS)
    variant, kind = rest // state.HALF_KINDS, FLOAT16 + rest % state.HALF_KINDS
    if operation < state.SUM:
        functions = _load(
            "formulas", "formula", operation, variant, FLOAT16 if operation == state.COPY else kind
        )
    elif operation <= state.DOT:
        functions = _load("reduce", "reduce", operation, kind)
    elif operation == state.GATHER:
        functions = _load("gather_scatter", "move")
    elif operation == state.SCATTER_ADD:
        functions = (
            _load("scatter_add_few", "owned_add", kind)
            if variant
            else _load("scatter_add", "scatter_add", kind)
        )
    elif operation == state.NONZERO:
        functions = _load("nonzero", "search")
    elif operation == state.MERGE and variant:
        functions = _load("segments", "column", kind)
    else:
        functions = _load("segments", "segment", operation, variant, kind)
    _kernels[slot] = state.Kernel(*functions)


def call(backend: Backend, builtin: str, operation: int, out: Any, args: Any) -> Any:
    """The result or final status of a builtin, once all that it asks for is loaded."""
    if backend not in links or builtins[builtin] is _not_loaded:
        from halfcat.jit import loader

        with loader.lock:
            if backend not in links:
                links[backend] = _link(backend)
            if links[backend] and builtins[builtin] is _not_loaded:
                builtins[builtin] = _load_builtin(builtin)
    if not links[backend]:
        return UNAVAILABLE
    trimmed = False
    while type(result := builtins[builtin](links[backend], operation, out, args)) is int:
        if result < 0:
            _load_kernel(~result)
        elif result == NO_MEMORY:
            if trimmed:
                raise MemoryError("there is not enough memory for the result or for its working space")
            control.empty_cache()
            trimmed = True
        elif (result < KERNEL and result != UNSUPPORTED_DTYPE) or not backend.supply(result):
            break
    return result
