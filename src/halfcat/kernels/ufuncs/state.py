"""The names and structs that Python shares with the compiled inner loops."""

import platform
from ctypes import POINTER, Structure, c_int64

from halfcat.core.table import words
from halfcat.runtime.state import Atomic

#: Inputs and outputs of one loop.
OPERANDS = 4
#: Loops that can be replaced, for both half types together.
MAX_LOOPS = 160

# The floating-point status flags of <fenv.h>, from which NumPy makes its warnings.
_FLAGS = {"x86_64": (1, 4, 8, 16), "aarch64": (1, 2, 4, 8), "arm64": (1, 2, 4, 8)}
FE_INVALID, FE_DIVBYZERO, FE_OVERFLOW, FE_UNDERFLOW = _FLAGS.get(platform.machine(), (0, 0, 0, 0))
FE_ERRORS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW

#: For these formulas the CPU raises the same flags as in NumPy's loop. FE_INVALID is the exception, since
#: LLVM's test for a NaN raises it on ARM.
ARITHMETIC = ("add", "subtract", "multiply", "divide", "square", "reciprocal", "sqrt")
_BY_TYPES = {
    "e->e": "square reciprocal sqrt ceil floor trunc rint absolute fabs negative sign lookup",
    "e->?": "isnan isinf isfinite signbit logical_not",
    "e->ee": "modf",
    "e->ei": "frexp",
    "ee->e": "add subtract multiply divide floor_divide remainder fmod maximum minimum fmax fmin copysign "
    "nextafter heaviside hypot power arctan2 logaddexp logaddexp2",
    "ee->?": "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor",
    "ee->ee": "divmod",
    "ei->e": "ldexp",
    "el->e": "ldexp",
    "eee->e": "clip",
}
#: Each formula's name and its types as in ``ufunc.types``, where "e" stands for either half type.
FORMULAS = tuple((name, types) for types, names in _BY_TYPES.items() for name in names.split())
WIDTHS = {"?": 1, "e": 2, "i": 4, "l": 8}


class HalfKernels(Structure):
    """The kernels of one half type. ``half_unit`` lists them in this order."""

    _fields_ = (*words("sum", "extreme", "dot", "widen", "narrow"), ("formulas", c_int64 * len(FORMULAS)))


class Loop(Structure):
    """One replaced function of NumPy's or ml_dtypes'."""

    _fields_ = (
        *words("entry"),  # takes the arguments of the replaced function
        *words("smallest"),  # a ufunc with fewer elements goes straight to the original
        *words("original"),
        *words("takes_context"),  # whether it is an ArrayMethod's loop, which has one more argument in front
        *words("run", "reduce"),  # drivers, which take a Call; `reduce` may be 0
        *words("task", "part", "grain"),  # see `calls.in_parallel`
        *words("formula", "raises"),  # a kernel, and those of its flags that count
        *words("inputs", "operands"),
        ("widths", c_int64 * OPERANDS),
        *words("kind"),
        ("kernels", POINTER(HalfKernels)),
        *words("least", "skips_nan"),  # which extreme is looked for
        *words("table", "looked_up"),  # the table's address, and the elements seen while there was none
        ("filling", Atomic),
        *words("float32", "float32_data"),  # NumPy's float32 matmul
        *words("counting", "elements"),
    )
