"""Which of NumPy's functions are replaced, and by which driver and kernel."""

import ctypes
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.introspect import opt_func_info

from halfcat.core.table import FLOAT16, KIND_NAMES
from halfcat.jit import loader
from halfcat.jit.unit import Unit
from halfcat.kernels.ufuncs.state import ARITHMETIC, FORMULAS, MAX_LOOPS, WIDTHS, HalfKernels, Loop
from halfcat.runtime import control
from halfcat.ufuncs import slots

TABLES = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh"),
    *("arctanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "spacing"),
    *("deg2rad", "rad2deg", "degrees", "radians"),
)
PRODUCTS = ("matmul", "matvec", "vecmat", "vecdot")
#: Fewer elements than this go to NumPy's loop, which costs less to start.
SMALLEST = 16
#: The same for the functions that take NumPy about a nanosecond for each element, and for bfloat16.
SMALLEST_IF_CHEAP = 64

#: Elements, or multiplications, in about 5 µs of a simple kernel.
GRAIN = 1 << 16

_COSTLY = (
    *("floor_divide", "remainder", "fmod", "divmod"),
    "hypot",
    "power",
    "arctan2",
    "logaddexp",
    "logaddexp2",
)
_CHEAP = ("equal", "not_equal", "absolute", "negative", "copysign", "sign", "signbit")
_UNITS = "halfcat.kernels.ufuncs.units"
_loops, _positions = (Loop * MAX_LOOPS)(), count()


class Replacement(NamedTuple):
    name: str
    slot: slots.Slot
    loop: Loop
    trampoline: int


def _function(address: int) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)


@cache
def _drivers() -> dict[str, int]:
    control.start()
    loader.publish("halfcat_ufunc_loops", _loops)
    return loader.link(Unit(_UNITS, "drivers_unit"))


def _elementwise(name: str, types: str, kind: int) -> dict[str, Any]:
    """The fields of a Loop. A string stands for a driver's address."""
    chars = types.replace("->", "")
    cheap = kind != FLOAT16 or name in _CHEAP or name.startswith(("is", "logical"))
    fields: dict[str, Any] = {
        "entry": "enter_ufunc",
        "run": "run_table" if name in TABLES else "run_elementwise",
        "smallest": SMALLEST_IF_CHEAP if cheap else SMALLEST,
        "part": "elementwise_part",
        "grain": GRAIN // 8 if name in TABLES or name in _COSTLY else GRAIN,
        "raises": name in ARITHMETIC,
        "inputs": types.index("-"),
        "operands": len(chars),
        "widths": tuple(WIDTHS[char] for char in chars),
    }
    if name in ("maximum", "minimum", "fmax", "fmin"):
        fields |= {"reduce": "reduce_extreme", "least": "min" in name, "skips_nan": name.startswith("f")}
    elif name == "add" and kind == FLOAT16:
        fields["reduce"] = "reduce_sum"
    return fields


def _candidates(kind: int, kernels: HalfKernels) -> Iterator[tuple[str, slots.Slot | None, dict[str, Any]]]:
    find = slots.float16_slot if kind == FLOAT16 else slots.bfloat16_slot
    dispatched = opt_func_info(signature="float16") if kind == FLOAT16 else {}
    # NumPy has vector code for these on this CPU. Some releases list cos and yet do not use theirs.
    fast = {name for name, targets in dispatched.items() if "baseline" not in targets["ee"]["current"]}
    formulas = dict(zip(FORMULAS, kernels.formulas, strict=True))
    lookup = formulas.pop(("lookup", "e->e"))
    for (name, types), formula in (formulas | {(name, "e->e"): lookup for name in TABLES}).items():
        if name not in fast - {"cos"}:
            fields = _elementwise(name, types, kind) | {"formula": formula, "only_contiguous": name in fast}
            yield name, find(getattr(slots.umath, name), types), fields
    dots = {"part": "dots_part", "grain": 2 * GRAIN}
    float32, data = slots.builtin_loop(np.matmul, "ff->f")
    for name in PRODUCTS if kind == FLOAT16 else ():  # NumPy multiplies bfloat16 matrices as float32
        if hasattr(np, name):
            fields = {"entry": "enter_ufunc", "run": f"run_{name}", "float32": float32, "float32_data": data}
            yield name, find(getattr(np, name), "ee->e"), dots | fields
    for name in slots.ARRFUNCS:
        fields = {
            "entry": "enter_dot" if name == "dot" else "enter_arg",
            "least": name == "argmin",
            "smallest": SMALLEST if kind == FLOAT16 else SMALLEST_IF_CHEAP,
        }
        yield name, slots.dtype_slot(np.dtype(KIND_NAMES[kind]), name), dots | fields


@cache
def replacements(kind: int) -> list[Replacement]:
    """Load the code for a half type, and prepare a Loop for each function. NumPy is not changed yet."""
    drivers, kernels, prepared = _drivers(), loader.keep_forever(HalfKernels()), []
    _function(loader.link(Unit(_UNITS, "half_unit", (kind,)))["list_kernels"])(ctypes.addressof(kernels))
    for name, slot, fields in list(_candidates(kind, kernels)):
        if slot:
            position = next(_positions)
            _loops[position] = Loop(
                original=slot.original,
                takes_context=slot.takes_context,
                task=drivers["run_task"],
                kind=kind,
                kernels=ctypes.pointer(kernels),
                **{
                    field: drivers[value] if isinstance(value, str) else value
                    for field, value in fields.items()
                },
            )
            prepared.append(
                Replacement(name, slot, _loops[position], _function(drivers["trampoline"])(position))
            )
    return prepared
