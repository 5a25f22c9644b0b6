"""Loads the compiled math code piece by piece, as calls need it, and makes those calls."""

import ctypes
from collections.abc import Callable
from typing import Any

from halfcat.cpu import runtime
from halfcat.hosts.base import Host
from halfcat.math.native import state
from halfcat.plan.table import FLOAT16
from halfcat.plan.verdicts import ELEMENT, KERNEL, NO_MEMORY, UNAVAILABLE

# For each builtin's module, the (module, function) of the tasks that it hands to threads.
_WALK, _SORT, _SEGMENTS = ("nest", "walk"), ("grouping", "sort_list"), ("segments", "segment_task")
_TASKS = {
    "pointwise": [_WALK],
    "reduction": [("reduction", "fold_task")],
    "indexed": [_WALK, _SORT, _SEGMENTS],
    "merge": [_SORT, _SEGMENTS],
    "coordinates": [_SORT, ("coordinates", "scan_task")],
    "nonzero": [],
}


def _not_loaded(*arguments: Any) -> int:
    return UNAVAILABLE


builtins: dict[str, Callable[..., Any]] = dict.fromkeys(_TASKS, _not_loaded)
#: The address of each linked host's ``HostCalls``, or 0 where compiled code cannot run.
links: dict[Host, int] = {}
_kernels = (state.Kernel * state.SLOTS)()


def _load(module: str, unit: str, *parameters: Any) -> list[int]:
    from halfcat.jit import loader

    return list(loader.load(f"halfcat.math.native.{module}", f"{unit}_unit", *parameters).values())


def _link(host: Host) -> int:
    from halfcat.jit import loader

    host.load()
    if host.parameters is None:
        return 0
    codes, functions = host.element_codes(), _load("call", "host", host.name, *host.parameters)
    boolean = next(code for dtype, code in codes.items() if str(dtype) in ("bool", "torch.bool"))
    calls = state.HostCalls(*functions, codes[host.int64], boolean, host.name == "numpy")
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
        functions = _load("folds", "fold", operation, kind)
    elif operation == state.GATHER:
        functions = _load("picks", "move")
    elif operation == state.SCATTER_ADD:
        functions = _load("owners", "owned_add", kind) if variant else _load("totals", "scatter_add", kind)
    elif operation == state.NONZERO:
        functions = _load("nonzero", "search")
    elif operation == state.MERGE and variant:
        functions = _load("segments", "column", kind)
    else:
        functions = _load("segments", "segment", operation, variant, kind)
    _kernels[slot] = state.Kernel(*functions)


def call(host: Host, builtin: str, operation: int, out: Any, args: Any) -> Any:
    """The result or final verdict of a builtin, once all that it asks for is loaded."""
    if host not in links or builtins[builtin] is _not_loaded:
        from halfcat.jit import loader

        with loader.lock:
            if host not in links:
                links[host] = _link(host)
            if links[host] and builtins[builtin] is _not_loaded:
                builtins[builtin] = _load_builtin(builtin)
    if not links[host]:
        return UNAVAILABLE
    trimmed = False
    while type(result := builtins[builtin](links[host], operation, out, args)) is int:
        if result < 0:
            _load_kernel(~result)
        elif result == NO_MEMORY:
            if trimmed:
                raise MemoryError("there is not enough memory for the result or for its working space")
            runtime.empty_cache()
            trimmed = True
        elif (result < KERNEL and result != ELEMENT) or not host.supply(result):
            break
    return result
