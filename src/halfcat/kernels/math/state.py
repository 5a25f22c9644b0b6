"""The flags and structs that Python and the compiled math code share."""

from ctypes import Structure, c_int64

from halfcat.core.table import words

# The flags of an operation. Each builtin reads only its own, so their bits may coincide.
#: ``pointwise``: a Python number counts at its float64 value, and is not rounded to the half type first.
EXACT_NUMBERS = 1
SCALED = 2  # the third argument is `alpha`, a number
BOUNDS = 4  # the second and third arguments may be None, for minus and plus infinity
BOOLEAN = 8  # of the result
SLOW = 16  # an element costs several additions, so threads pay sooner
PRODUCT = 32  # see `estimates.has_shortcut`; in ``merge``, multiply the two tensors
#: ``reduction``: divide by the number of terms.
AVERAGES = 1
#: ``indexed``: read from the indexed places, where other operations write to them.
GATHERS = 1
ACCUMULATES = 2
ON_SLICES = 4  # the index is a vector that names whole slices
TAKES_NUMBER = 8  # the source may be a Python number; on slices, it is one value
WRAPS = 16  # a negative index counts from the end
#: ``coordinates``: one of these.
CHECK, LOCATE, GROUP, MATCH = 1, 2, 4, 8

# An operation has a kernel for each half type and each variant.
VARIANTS, HALF_KINDS = 6, 2
#: ``pointwise``: which input is a float64 number (1, 2 or none), plus this for a shortcut.
SHORTCUT = 3
#: ``indexed``, and of these ``merge`` has the two that sort.
COPY_INPUT, MOVE, SORTED_ROWS, SORTED_COLUMN, DENSE_TOTALS, FEW_ENTRIES = range(VARIANTS)


class Kernel(Structure):
    """The functions of one unit, in the order that it lists them. ``main`` is 0 until it is loaded."""

    _fields_ = words("main", "second", "third")


class OperationInfo(Structure):
    """A kernel's slot is ``variant * HALF_KINDS + kind - FLOAT16``. A builtin asks for it with ``~slot``."""

    _fields_ = (*words("flags"), ("kernels", Kernel * (VARIANTS * HALF_KINDS)))


class BackendCalls(Structure):
    """A backend, for code that is compiled once for both."""

    _fields_ = (
        *words("blocked", "describe", "create", "finish"),  # as in `backends.natives.Natives`
        *words("int64", "bool"),  # dtype codes
        ("has_scalars", c_int64),  # a new result of rank 0 is returned as a scalar
    )
