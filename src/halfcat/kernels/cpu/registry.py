"""Links the CPU's copy engine, and each copy kernel when a call first needs it."""

from halfcat.jit.unit import Unit
from halfcat.kernels.cpu import state
from halfcat.runtime import control

kernels = state.Kernels()


def kernel_unit(key: int) -> Unit:
    family = key & state.FAMILY_MASK
    first, second, third, fourth = (key // place % 256 for place in state.PARAMETERS)
    module, function, parameters = {
        state.RUNS: ("runs", "runs_unit", ()),
        state.SHUFFLE: ("shuffles", "shuffle_unit", ()),
        state.LINE: ("lines", "line_unit", (first, second - state.STEP_BIAS)),
        state.CONVERT: ("lines", "convert_unit", (first, second, third)),
    }.get(family, ("transposes", "transpose_unit", (family, first, second, third, fourth)))
    return Unit(f"halfcat.kernels.cpu.copy.{module}", function, parameters)


_EXECUTE = Unit("halfcat.kernels.cpu.execute", "execute_unit")
#: What ``start`` links.
UNITS = (*control.UNITS, _EXECUTE, kernel_unit(state.RUNS))


def start() -> None:
    from halfcat.jit import loader

    with loader.lock:
        if not kernels.count:
            control.start()
            loader.publish("halfcat_kernels", kernels)
            kernels.copy_tile = loader.link_shared(_EXECUTE)["copy_tile"]
            link_kernel(state.RUNS)


def link_kernel(key: int) -> None:
    from halfcat.jit import loader

    with loader.lock:
        if key not in kernels.keys[: kernels.count]:
            (address,) = loader.link(kernel_unit(key)).values()
            kernels.keys[kernels.count], kernels.addresses[kernels.count] = key, address
            kernels.count, kernels.generic_bytes = kernels.count + 1, 0
