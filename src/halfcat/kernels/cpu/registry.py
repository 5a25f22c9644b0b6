"""Loads the CPU's copy engine, and each copy kernel when a call first needs it."""

from typing import Any

from halfcat.kernels.cpu import state
from halfcat.runtime import control

kernels = state.Kernels()


def start() -> None:
    from halfcat.jit import loader

    with loader.lock:
        if not kernels.count:
            control.start()
            loader.publish("halfcat_kernels", kernels)
            functions = loader.load("halfcat.kernels.cpu.execute", "execute_unit")
            loader.publish("halfcat_prepare", functions["prepare"])
            kernels.copy_tile = functions["copy_tile"]
            load_kernel(state.RUNS)


def _unit_of(key: int) -> tuple[Any, ...]:
    """The module of a kernel, its unit and the unit's parameters."""
    family = key & state.FAMILY_MASK
    first, second, third, fourth = (key // place % 256 for place in state.PARAMETERS)
    if family == state.RUNS:
        return "runs", "runs_unit"
    if family == state.LINE:
        return ("lines", "line_unit", first, second - state.STEP_BIAS)
    if family == state.CONVERT:
        return ("lines", "convert_unit", first, second, third)
    return ("transposes", "transpose_unit", family, first, second, third, fourth)


def load_kernel(key: int) -> None:
    from halfcat.jit import loader

    with loader.lock:
        if key not in kernels.keys[: kernels.count]:
            module, *unit = _unit_of(key)
            (address,) = loader.load(f"halfcat.kernels.cpu.copy.{module}", *unit).values()
            kernels.keys[kernels.count], kernels.addresses[kernels.count] = key, address
            kernels.count, kernels.spared = kernels.count + 1, 0
