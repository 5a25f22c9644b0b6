"""Which of NumPy's functions are replaced, and by which driver and kernel."""

import ctypes
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.introspect import opt_func_info

from halfcat.backends.numpy import internals, slots
from halfcat.core.table import FLOAT16, KIND_NAMES
from halfcat.errors import KernelsUnavailable
from halfcat.jit.unit import Unit
from halfcat.kernels.ufuncs.state import (
    ARITHMETIC,
    FE_ERRORS,
    FE_INVALID,
    FORMULAS,
    MAX_LOOPS,
    WIDTHS,
    HalfKernels,
    Loop,
)
from halfcat.runtime import control

TABLES = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh"),
    *("arctanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "spacing"),
    *("deg2rad", "rad2deg", "degrees", "radians"),
)
PRODUCTS = ("matmul", "matvec", "vecmat", "vecdot")
#: Elements in about 5 µs of a simple kernel.
GRAIN = 1 << 16

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")
_COSTLY = (
    *("floor_divide", "remainder", "fmod", "divmod", "hypot", "power", "arctan2", "logaddexp", "logaddexp2"),
    *TABLES,
)
_BITWISE = (
    *("absolute", "fabs", "negative", "copysign", "sign", "signbit", "isnan", "isinf", "isfinite"),
    *("equal", "not_equal", "logical_not", "logical_and", "logical_or", "logical_xor"),
)
_UNITS = "halfcat.kernels.ufuncs.units"
_loops, _positions = (Loop * MAX_LOOPS)(), count()

#: The fields of a Loop, where a string stands for the address of that driver.
Fields = dict[str, Any]


class Replacement(NamedTuple):
    name: str
    slot: slots.Slot
    loop: Loop
    trampoline: int


def _function(address: int) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)


def _smallest(name: str, kind: int) -> int:
    """How many elements the original loop computes in the 70 ns that halfcat's takes to start."""
    if name in _BITWISE:
        return 96 if kind == FLOAT16 and name not in ("negative", "absolute") else 256
    return 32 if kind == FLOAT16 or name in _COSTLY or name in _EXTREMES else 96


def _elementwise(name: str, types: str, kind: int) -> Fields:
    chars = types.replace("->", "")
    fields: Fields = {
        "entry": "enter_ufunc",
        "run": "run_table" if name in TABLES else "run_elementwise",
        "part": "elementwise_part",
        "smallest": _smallest(name, kind),
        "grain": GRAIN // 4 if name in _COSTLY else GRAIN,
        "raises": FE_ERRORS & ~FE_INVALID if name in ARITHMETIC else 0,
        "inputs": types.index("-"),
        "operands": len(chars),
        "widths": tuple(WIDTHS[char] for char in chars),
    }
    if name in _EXTREMES:
        fields |= {"reduce": "reduce_extreme", "least": "min" in name, "skips_nan": name.startswith("f")}
    elif name == "add" and kind == FLOAT16:
        fields["reduce"] = "reduce_sum"
    return fields


def _fast_already() -> set[str]:
    """The float16 ufuncs for which NumPy has vector code on this CPU."""
    return {
        name
        for name, loops in opt_func_info(signature="float16").items()
        if any("baseline" not in targets["current"] for targets in loops.values())
    }


def _candidates(kind: int, kernels: HalfKernels) -> Iterator[tuple[str, slots.Slot | None, Fields]]:
    find, fast = (slots.float16_slot, _fast_already()) if kind == FLOAT16 else (slots.bfloat16_slot, set())
    formulas = dict(zip(FORMULAS, kernels.formulas, strict=True))
    formulas |= dict.fromkeys(((name, "e->e") for name in TABLES), formulas.pop(("lookup", "e->e")))
    for (name, types), formula in formulas.items():
        if name not in fast:
            slot = find(getattr(slots.umath, name), types)
            yield name, slot, _elementwise(name, types, kind) | {"formula": formula}
    float32, data = slots.builtin_loop(np.matmul, "ff->f")
    products = {"part": "dots_part", "grain": 2 * GRAIN, "float32": float32, "float32_data": data}
    for name in PRODUCTS if kind == FLOAT16 else ():  # NumPy multiplies bfloat16 matrices as float32
        slot = find(getattr(np, name), "ee->e") if hasattr(np, name) else None
        yield name, slot, products | {"entry": "enter_ufunc", "run": f"run_{name}"}
    dtype = np.dtype(KIND_NAMES[kind])
    yield "dot", slots.dtype_slot(dtype, "dot"), products | {"entry": "enter_dot"}
    for name in ("argmax", "argmin"):
        yield name, slots.dtype_slot(dtype, name), {"entry": "enter_arg", "least": name == "argmin"}


def units(kind: int) -> list[Unit]:
    if not FE_ERRORS:
        raise KernelsUnavailable("it does not know the floating-point flags of this kind of CPU")
    return [*control.UNITS, Unit(_UNITS, "drivers_unit"), Unit(_UNITS, "half_unit", (kind,))]


@cache
def replacements(kind: int) -> list[Replacement]:
    """Link the code for a half type, and prepare a Loop for each function. NumPy is not changed yet."""
    from halfcat.jit import loader

    internals.probe()
    control.start()
    loader.publish("halfcat_ufunc_loops", _loops)
    drivers, half = map(loader.link, units(kind)[-2:])
    kernels, prepared = loader.keep_forever(HalfKernels()), []
    _function(half["list_kernels"])(ctypes.addressof(kernels))
    with KernelsUnavailable.instead_of_errors(f"the loops of NumPy {np.__version__} cannot be replaced"):
        candidates = list(_candidates(kind, kernels))
    common = {"task": "run_task", "kind": kind, "kernels": ctypes.pointer(kernels)}
    trampoline = _function(drivers["trampoline"])
    for name, slot, fields in candidates:
        if slot:
            loop = _loops[position := next(_positions)]
            loop.original, loop.takes_context = slot.original, slot.takes_context
            for field, value in (common | fields).items():
                setattr(loop, field, drivers[value] if isinstance(value, str) else value)
            prepared.append(Replacement(name, slot, loop, trampoline(position)))
    return prepared
